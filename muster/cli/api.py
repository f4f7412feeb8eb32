"""The two ways in: the command line, and a call from Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from muster.contracts import MusterError
from muster.registry import plugins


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
    from muster.cli import terminal, training

    with terminal.showing_log():
        return training.from_python(list(arguments))
