"""Keeps the per-example results of the best evaluation, and a fold's predictions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from muster.contracts import CallbackRun
from muster.data.splits import Subset
from muster.engine.callbacks.base import LoopCallback, Row
from muster.engine.evaluation import scored_examples
from muster.engine.evaluation.evaluator import Evaluator
from muster.engine.experiment import Experiment
from muster.engine.loop.loop_state import LoopState
from muster.engine.task_bundle import TaskBundle
from muster.runs import per_example, storage
from muster.runs.folder import PREDICTIONS_FILE, RunFolder
from muster.runs.writers.background import BackgroundWriter


class ExampleWriter(LoopCallback):
    """Only the chief has one."""

    def __init__(
        self,
        experiment: Experiment,
        evaluator: Evaluator,
        progress: LoopState,
        folder: RunFolder,
        background: BackgroundWriter,
    ) -> None:
        self._experiment, self._evaluator, self._progress = experiment, evaluator, progress
        self._folder, self._background = folder, background
        self._examples = scored_examples.identify(experiment, "validation")
        has_predictions = experiment.is_fold and experiment.scores_examples
        folds = experiment.tasks.items() if has_predictions else ()
        self._sources = {name: list(_describe_sources(bundle)) for name, bundle in folds}

    def after_evaluation(self, run: CallbackRun, step: int, metrics: Row) -> None:
        if self._examples and self._progress.best_step == step:
            tasks = scored_examples.add_statistics(self._examples, self._evaluator)
            path = self._folder.path / per_example.FILE
            self._background.submit(partial(per_example.write, path, step, tasks))
            arguments = self._experiment, "validation", self._evaluator, metrics
            if predicted := scored_examples.add_predictions(*arguments):
                path = self._folder.path / per_example.PREDICTIONS_FILE
                self._background.submit(partial(per_example.write, path, step, predicted))
        if self._sources:
            lines = [
                source | prediction
                for name, sources in self._sources.items()
                for source, prediction in zip(
                    sources, self._evaluator.predictions(name), strict=False
                )
            ]
            path = self._folder.path / PREDICTIONS_FILE
            self._background.submit(
                partial(storage.write_chunks, path, map(storage.to_json, lines))
            )


def _describe_sources(bundle: TaskBundle) -> Iterator[dict[str, Any]]:
    """Yields each held-out example's fold, its position in the training data, and its file."""
    held = cast(Subset, bundle.splits["validation"])
    names, task = bundle.splitter.list_names(held), {"task": bundle.name} if bundle.name else {}
    for row, index in enumerate(held.indices.tolist()):
        file = {"file": names[row]} if names else {}
        yield {**task, "fold": bundle.holdout.fold, "index": index, **file}
