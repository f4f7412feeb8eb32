"""Evaluates a `FedTask`, which scores the model itself, as by playing episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import numpy as np

from muster.contracts import FedTask
from muster.data.splits import Subset
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluation.metrics import Evaluation, to_metric_value
from muster.engine.experiment import Experiment
from muster.engine.model.build import TaskModel
from muster.engine.model.forward import make_predict


class FedTaskEvaluator:
    def __init__(
        self, experiment: Experiment, split: str, task_model: TaskModel, runtime: Runtime
    ) -> None:
        self._bundle, self._task = task_model.bundle, cast(FedTask, task_model.task)
        self._predict = make_predict(task_model.task, task_model.model, runtime)

    def evaluate(
        self, split: str, after_batch: Callable[[int, int], None], max_batches: int | None
    ) -> Evaluation:
        examples = self._bundle.splits[split]
        examples = Subset(examples, np.arange(len(examples))[:max_batches])
        metrics = self._task.evaluate(self._predict, self._bundle.spec, examples)
        after_batch(1, 1)
        return Evaluation({name: to_metric_value(x) for name, x in metrics.items()}, {}, {})
