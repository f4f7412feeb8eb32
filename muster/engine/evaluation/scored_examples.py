"""Collects an evaluation's per-example results, with what identifies each example."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from muster.contracts import ConfigError
from muster.data.holdout.identity import hash_all
from muster.data.splits import Subset
from muster.engine.evaluation.evaluator import Evaluator
from muster.engine.evaluation.predictions import describe_truth
from muster.engine.experiment import Experiment
from muster.engine.task_bundle import TaskBundle
from muster.runs import storage
from muster.runs.per_example import KINDS, PredictedExamples, ScoredExamples


def identify(experiment: Experiment, split: str) -> list[ScoredExamples]:
    """Returns each task's examples, as yet without statistics."""
    found = []
    for bundle in experiment.tasks.values() if experiment.scores_examples else ():
        splitter, count = bundle.splitter, bundle.evaluated_size(split, experiment.trainer)
        ids = splitter.identify(bundle.splits[split]).contents
        names = bundle.names_by_split[split] = splitter.list_names(bundle.splits[split])
        if ids is None and names:
            ids = hash_all(names)
        groups = splitter.find_held_groups(bundle.holdout) if split == "validation" else None
        ids, groups = (None if x is None else x[:count] for x in (ids, groups))
        labels = None if ids is None else _hash_labels(bundle, split, ids)
        found.append(ScoredExamples(bundle.prefix, count, ids, groups, labels=labels))
    return found


def _hash_labels(bundle: TaskBundle, split: str, ids: np.ndarray) -> str | None:
    lines = []
    for index, content in enumerate(ids.tolist()):
        if not (truth := describe_truth(bundle.splits[split][index], bundle.spec)):
            return None
        lines.append(f"{content} {truth}")
    return storage.hash_json(sorted(lines))


def add_statistics(tasks: list[ScoredExamples], evaluator: Evaluator) -> list[ScoredExamples]:
    """Leaves out a statistic whose rows are not the examples, as when they are pixels."""
    filled = []
    for task in tasks:
        statistics = evaluator.per_example_statistics(task.prefix.removesuffix("/") or None)
        if wrong := [type(x).__name__ for x in statistics if type(x) not in KINDS.values()]:
            raise ConfigError(
                f"A metric's per_example_statistics returned a {wrong[0]}. It must return a list "
                f"of {', '.join(KINDS)} from muster.per_example."
            )
        whole = [statistic for statistic in statistics if statistic.examples == task.count]
        filled.append(dataclasses.replace(task, statistics=whole))
    return filled


def add_predictions(
    experiment: Experiment, split: str, evaluator: Evaluator, metrics: Mapping[str, Any]
) -> list[PredictedExamples]:
    """Returns those of the tasks whose metrics keep any. It follows `identify`."""
    tasks = []
    for bundle in experiment.tasks.values() if experiment.scores_examples else ():
        indices, predictions = evaluator.per_example_predictions(bundle.name)
        examples, prefix = bundle.splits[split], bundle.prefix
        if predictions:
            positions = examples.indices[indices] if isinstance(examples, Subset) else indices
            names = bundle.names_by_split[split]
            names = names and [names[index] for index in indices.tolist()]
            own = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
            tasks.append(PredictedExamples(prefix, own, indices, positions, names, predictions))
    return tasks
