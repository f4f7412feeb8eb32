"""The public functions: `main`, `train`, `run_sweep`, `load` and `list_runs`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from muster.contracts import ConfigError, MusterError
from muster.registry import plugins

if TYPE_CHECKING:
    import pandas

    from muster.api.model import Model


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the `muster` command with the components registered so far, and exits.

    Args:
        argv: The arguments. By default, the process's own.
    """
    if plugins.importing():
        return
    from muster.cli import console, machine_errors
    from muster.cli import main as commands

    try:
        with console.showing_log():
            status = commands.dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except MusterError as error:
        console.error(str(error))
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as under `| head`
        console.discard_output(sys.stdout)
        status = 141
    except Exception as error:
        if not (explanation := machine_errors.explain(error)):
            raise
        console.error(explanation)
        status = 1
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and print that error too.
        console.discard_output(sys.stdout)
    commands.exit_process(status)


def train(*arguments: str) -> dict[str, Any]:
    """Trains one run, as in `train("task=detection", "optimizer=adam")`.

    Args:
        *arguments: Overrides, and the command's flags for plug-ins and config folders.

    Returns:
        The content of the run's result.json, and its folder as `run_dir`. A run that diverged
        returns too, with that status. With `reuse=true`, an earlier run's result has `reused`.

    Raises:
        ConfigError: For a mistake in the settings.
        DataError: For a mistake in the data.
        KeyboardInterrupt: After Ctrl-C, once a checkpoint is written.
    """
    _refuse_during_import("train")
    from muster.cli import console
    from muster.cli.commands import train as train_command

    with console.showing_log():
        return train_command.from_python(list(arguments))


def run_sweep(*arguments: str) -> pandas.DataFrame:
    """Runs a grid, a search or a cross-validation, as in `run_sweep("optimizer=adam,sgd")`.

    Args:
        *arguments: As for `muster --multirun`, without that flag.

    Returns:
        A row for each trial, indexed by its number, with the columns of `list_runs` and with
        `final`, which marks a finalist's run on a fresh seed. A trial that failed is a row too.

    Raises:
        ConfigError: For a mistake in the settings.
        KeyboardInterrupt: After Ctrl-C, once the running trials have written checkpoints.
    """
    _refuse_during_import("run_sweep")
    from muster.cli import console
    from muster.cli.commands import train as train_command
    from muster.runs.query import columns, compare, index

    with console.showing_log():
        path = train_command.sweep_from_python(list(arguments))
    ranked = compare.rank_runs(index.find_runs([str(path)]))
    trials = sorted(((x.trial, x) for x in ranked if x.trial), key=lambda pair: pair[0].number)
    table = columns.to_dataframe([run for _, run in trials]).rename_axis("trial")
    return table.assign(final=[trial.final for trial, _ in trials])


def _refuse_during_import(function: str) -> None:
    if plugins.importing():
        raise ConfigError(
            f"A plug-in calls muster.{function} as it is imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )


def load(
    run: str | os.PathLike[str],
    *overrides: str,
    checkpoint: Literal["best", "last"] = "best",
    task: str | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    threshold: str | float | None = None,
) -> Model:
    """Loads a run's model, as in `load("runs/NAME").predict("photo.jpg")`.

    Args:
        run: A run folder, `best:SWEEP` or `tag:NAME`. Its training data need not exist any more.
        *overrides: As for `muster predict`, such as "task.score_threshold=0.3".
        checkpoint: Whether to load the weights of the best evaluation, or the last ones.
        task: Which task of a multitask run.
        plugins: Files or modules to import. A run that was made elsewhere imports no others.
        threshold: As `--threshold`, such as 0.4, "f1" or "precision:0.9".

    Raises:
        ConfigError: For a mistake in the arguments, or a task that cannot predict.
        DataError: If the run has no complete checkpoint.
    """
    from muster.api.model import Model
    from muster.cli import console, inference_arguments
    from muster.inference import loading
    from muster.inference.predictor import Predictor

    if not isinstance(run, str | os.PathLike):
        raise ConfigError('muster.load takes a run\'s folder, such as result["run_dir"].')
    if checkpoint not in ("best", "last"):
        raise ConfigError(f'checkpoint={checkpoint!r}: expected "best" or "last".')
    if invalid := [line for line in overrides if not isinstance(line, str) or "=" not in line]:
        raise ConfigError(f'muster.load takes overrides such as "threads=1", not {invalid[0]!r}.')
    several = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    with console.showing_log():
        folder = inference_arguments.open_run(os.fspath(run), [os.fspath(x) for x in several])
        return Model(
            Predictor(loading.configure(folder, overrides, checkpoint, task, threshold=threshold))
        )


def list_runs(*paths: str | os.PathLike[str]) -> pandas.DataFrame:
    """Returns a table of the runs under some folders, the best of each ranking first.

    Args:
        *paths: Runs, sweeps, or folders of them. By default, `runs` and `sweeps`.

    Returns:
        The columns of `muster runs`, with every setting, and each metric of the best checkpoint
        as `best.NAME` and of the last evaluation as `metrics.NAME`. Scores are comparable only
        where `ranking` is the same.

    Raises:
        ConfigError: If a path is no folder. A damaged run is a row with that status.
    """
    from muster.runs.query import columns, compare, index

    if invalid := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise ConfigError(f"muster.list_runs takes each path as one argument, not {invalid[0]!r}.")
    return columns.to_dataframe(
        compare.rank_runs(index.find_runs([os.fspath(path) for path in paths]))
    )
