"""The two ways in: the command line, and calls from Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from muster.contracts import ConfigError, MusterError
from muster.registry import plugins

if TYPE_CHECKING:
    import pandas


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the `muster` command with the components registered so far, and exits.

    Args:
        argv: The arguments. By default, the process's own.
    """
    if plugins.importing():
        return
    from muster.cli import commands, terminal

    try:
        with terminal.showing_log():
            status = commands.dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except MusterError as error:
        terminal.error(str(error))
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    commands.leave(status)


def train(*arguments: str) -> dict[str, Any]:
    """Trains one run, as in `train("task=detection", "optimizer=adam")`.

    Args:
        *arguments: Overrides, and the command's flags for plug-ins and config folders.

    Returns:
        The content of the run's result.json, and its folder as `run_dir`. A run that diverged
        returns too, with that status.

    Raises:
        ConfigError: For a mistake in the settings.
        DataError: For a mistake in the data.
        KeyboardInterrupt: After Ctrl-C, once a checkpoint is written.
    """
    if plugins.importing():
        raise ConfigError(
            "A plug-in calls muster.train as it is imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )
    from muster.cli import terminal, training

    with terminal.showing_log():
        return training.from_python(list(arguments))


def list_runs(*paths: str | os.PathLike[str]) -> pandas.DataFrame:
    """The runs under some folders, one to a row, the best of each ranking first.

    Args:
        *paths: Runs, sweeps, or folders of them. By default, `runs` and `sweeps`.

    Returns:
        The columns of `muster runs`, with every setting and `metrics.NAME` for each figure of
        the last evaluation. Scores are comparable only where `ranking` is the same.

    Raises:
        ConfigError: If a path is no folder. A damaged run is a row with that status.
    """
    from muster.cli import columns
    from muster.runs import compare, index

    if odd := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise ConfigError(f"muster.list_runs takes each path as one argument, not {odd[0]!r}.")
    return columns.frame(compare.ranked(index.find([os.fspath(path) for path in paths])))
