"""Checks for a user's own tests, which hold a component to what the built-in ones meet."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from muster.contracts import ConfigError

if TYPE_CHECKING:
    from muster.config.run_config import RunConfig

__all__ = ["check"]

_VARIANTS = {"xla": ["trainer.xla=true"], "replicas": ["strategy=mirrored", "strategy.replicas=2"]}


def check(
    *arguments: str,
    skip: Collection[Literal["resume", "xla", "replicas"]] = (),
    steps: int = 4,
    tolerance: float = 1e-3,
) -> None:
    """Trains a few steps in several ways, as in `check("task=classification", "task.loss=mine")`.

    - `resume`: a run that is stopped halfway and resumed ends with the weights and the metrics of
      an unbroken one, bit for bit.
    - `xla`: the step compiles and trains with XLA, and the same weights get the same loss.
    - `replicas`: likewise on two replicas. The loss differs if it depends on the other examples
      in a batch.

    The whole validation split is scored several times, so choose little data. Call this before any
    other TensorFlow op of the process, since the replicas are virtual CPU devices.

    Args:
        *arguments: Overrides and flags, as for `muster.train`.
        skip: The checks to leave out.
        steps: The length of each run, which is at least 2.
        tolerance: How much those losses may differ: absolute up to 1, and relative above.

    Raises:
        AssertionError: With the name of the check that has failed.
        ConfigError: For a mistake in the arguments.
    """
    from muster.cli import arguments as cli
    from muster.engine.callbacks.base import LoopCallback
    from muster.engine.distribute import hardware
    from muster.engine.evaluate import evaluate
    from muster.runs.folder import RunFolder

    if steps < 2 or not set(skip) <= {"resume", *_VARIANTS}:
        raise ConfigError("check takes at least 2 steps, and skips only resume, xla or replicas.")
    args = cli.parse_run_arguments(arguments, "muster.testing.check")
    composer = cli.make_composer(args)
    fixed = [f"{key}={steps}" for key in ("trainer.steps", "schedule.total_steps")]
    fixed += [f"trainer.eval_every={steps // 2}", "trainer.log_every=1", "trainer.xla=false"]
    base = [*args.overrides, *fixed, "strategy=one_device"]
    cpu = [*base, "strategy.device=cpu"]
    plain = composer.compose(cpu).run
    if "replicas" not in skip and not hardware.visible_gpus()[1:]:
        hardware.virtual_cpus(2)
    with tempfile.TemporaryDirectory(prefix="muster-check-") as scratch:
        with _failing_as("training"):
            unbroken = _train(plain, Path(scratch, "unbroken"))
        if "resume" not in skip:
            with _failing_as("resume"):
                _check_resume(plain, Path(scratch, "resumed"), steps // 2, unbroken)
        for name in (name for name in _VARIANTS if name not in skip):
            with _failing_as(name):
                config = composer.compose([*(cpu if name == "xla" else base), *_VARIANTS[name]]).run
                _train(config, Path(scratch, name))
                folder = RunFolder.open(unbroken["run_dir"])
                outcome, _ = evaluate(folder, config, None, "last", LoopCallback())
                _compare_losses(outcome["metrics"], unbroken["metrics"], tolerance)


@contextmanager
def _failing_as(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"The check {name!r} has failed: {error}") from error


def _train(config: RunConfig, folder: Path) -> dict[str, Any]:
    from muster.engine.train import train

    result = train(replace(config, run_dir=str(folder)), {"command": [], "plugins": []})
    if result["status"] != "completed":
        raise AssertionError(f"the run has {result['status']}. {result.get('error', '')}")
    return result


def _check_resume(config: RunConfig, folder: Path, halfway: int, unbroken: dict[str, Any]) -> None:
    _train(replace(config, trainer=config.trainer.replace(steps=halfway)), folder)
    resumed = _train(config, folder)
    for key, what in (("weights_sha256", "weights"), ("metrics", "metrics")):
        if resumed[key] != unbroken[key]:
            raise AssertionError(
                f"a resumed run ends with other {what}. Draw random numbers only from `rng` or "
                "muster.next_seed(), and keep other state where a checkpoint has it."
            )


def _compare_losses(actual: dict[str, Any], expected: dict[str, Any], tolerance: float) -> None:
    for name, value in expected.items():
        if (
            "loss" in name.split("/")
            and name in actual
            and not np.isclose(actual[name], value, tolerance, tolerance)
        ):
            raise AssertionError(
                f"the same weights get {name} {actual[name]:g}, and not {value:g}."
            )
