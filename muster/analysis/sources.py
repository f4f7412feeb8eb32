"""Finds a run's stored predictions on a split, and evaluates it if there are none."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from muster.config.run_config import RunConfig, TaskName
from muster.contracts import ConfigError, DataError, MusterError
from muster.contracts.predictions import Predictions
from muster.engine.callbacks.base import LoopCallback
from muster.engine.evaluate import evaluate, load_split
from muster.engine.task_bundle import TaskBundle, prefix
from muster.runs import per_example, storage
from muster.runs.folder import RunFolder
from muster.runs.per_example import PredictedExamples
from muster.runs.query import evaluations, index
from muster.runs.query.summary import RunSummary

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Request:
    """Which predictions of a run are wanted.

    Attributes:
        compose: Returns the config to evaluate with. It is called only if that, or data, is needed.
        is_overridden: Whether that config differs from the run's, so that nothing stored fits.
    """

    folder: RunFolder
    task: TaskName
    checkpoint: str
    compose: Callable[[], RunConfig]
    is_overridden: bool = False


@dataclass(frozen=True)
class Scored:
    """One run's predictions on one split, of the data with this `fingerprint`."""

    request: Request
    split: str
    step: int
    stored: PredictedExamples
    fingerprint: str | None

    @cached_property
    def bundle(self) -> TaskBundle:
        """The task with the split's examples. Raises DataError if they are no longer the same."""
        request = self.request
        config = request.compose().tasks[request.task]
        bundle, _ = load_split(request.folder, request.task, config, self.split, reports=False)
        if self.fingerprint is not None and bundle.data.fingerprint != self.fingerprint:
            raise DataError("it has changed since it was scored")
        return bundle


class Pool:
    """The predictions of one run or of all folds of a config, numbered through.

    Attributes:
        kinds: The first is the main one. A model with masks has its boxes as a second.
    """

    def __init__(self, parts: Sequence[Scored]) -> None:
        self.parts, first = parts, parts[0]
        self.split, self.spec = first.split, first.request.folder.data(first.request.task).spec
        self.kinds: list[Predictions] = [
            same[0].concatenate(same)
            for same in zip(*(part.stored.predictions for part in parts), strict=True)
        ]
        self.positions = np.concatenate([part.stored.positions for part in parts])
        self._files = [x for part in parts for x in part.stored.names or ()]
        self._owners = [(part, int(x)) for part in parts for x in part.stored.indices]

    @property
    def metrics(self) -> dict[str, float | None]:
        """Of several folds, the means."""
        means = {}
        for name in self.parts[0].stored.metrics:
            values = [x for part in self.parts if (x := part.stored.metrics.get(name)) is not None]
            means[name] = float(np.mean(values)) if values else None
        return means

    def identify(self, row: int) -> dict[str, str | int]:
        file = {"file": self._files[row]} if len(self._files) == len(self._owners) else {}
        return {**file, "index": int(self.positions[row])}

    def locate(self, row: int) -> tuple[TaskBundle, int]:
        part, position = self._owners[row]
        return part.bundle, position

    @cached_property
    def has_data(self) -> bool:
        try:
            return all(part.bundle for part in self.parts)
        except (MusterError, OSError) as error:
            reason = str(error).splitlines()[0].rstrip(".")
            log.warning("The examples are shown by name alone, for want of the data: %s.", reason)
            return False


def find_predictions(request: Request, split: str | None, callback: LoopCallback) -> Scored:
    """`split` is by default the validation split. `callback` is told of an evaluation."""
    folder, own = request.folder, prefix(request.task)
    if request.checkpoint == "best" and not request.is_overridden:
        for path, best_step in _list_files(folder, split or "validation"):
            step, tasks = per_example.read(path)
            if step == best_step and (stored := [x for x in tasks if x.prefix == own]):
                fingerprint = folder.data(request.task).fingerprint
                return Scored(request, split or "validation", step, stored[0], fingerprint)
    log.info("Evaluating %s, since it has stored no such predictions.", folder.path)
    config = request.compose()
    result, tasks = evaluate(folder, config, split, request.checkpoint, callback)
    if not (stored := [x for x in tasks if x.prefix == own]):
        raise ConfigError(
            f"{config.tasks[request.task].task} keeps no predictions of classes, objects, pixels "
            "or values. A metric of your own can, with `per_example_predictions`."
        )
    return Scored(request, result["split"], result["step"], stored[0], None)


def _list_files(folder: RunFolder, split: str) -> list[tuple[storage.AnyPath, int | None]]:
    run: RunSummary = index.find_runs([str(folder.path)])[0]
    saved = [x.folder for x in evaluations.list_matching(run, split) if x.is_on_own_data]
    places = [folder.path, *saved] if split == "validation" else saved
    paths = (place / per_example.PREDICTIONS_FILE for place in places)
    return [(path, run.best_step) for path in paths if storage.exists(path)]
