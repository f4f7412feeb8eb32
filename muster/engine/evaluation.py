"""Scores a split: every example exactly once, whatever the batch size and replica count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.contracts import MusterError, Task, tf
from muster.contracts.seeds import seeded
from muster.data.pipeline import EvalBatches, prefetched
from muster.engine import tracing
from muster.engine.job import Job
from muster.engine.metrics import Figures, MetricSet
from muster.engine.network import Network, Part
from muster.engine.runtime import Runtime
from muster.engine.step import with_keys


class DivergedError(MusterError):
    """A loss, a gradient or a weight is no longer a finite number."""


@dataclass(frozen=True)
class Evaluation:
    """The figures of a split, and pictures of its first examples."""

    figures: Figures
    pictures: dict[str, np.ndarray]


class Evaluator:
    """Evaluates one split of each member, with the weights that the network has at the time."""

    def __init__(self, job: Job, split: str, network: Network, runtime: Runtime) -> None:
        self._members = [_OfMember(job, split, part, runtime) for part in network.parts.values()]

    def evaluate(
        self, on_batch: Callable[[int, int], None] = lambda *_: None, limit: int | None = None
    ) -> Evaluation:
        """Reads each split to its end, or for `limit` batches.

        Args:
            on_batch: Told a member's batches done, and their number. It may raise, to break off.
            limit: For a trial run, whose figures mean nothing.
        """
        parts = [member.evaluate(on_batch, limit) for member in self._members]
        return Evaluation(
            {name: value for part in parts for name, value in part.figures.items()},
            {name: picture for part in parts for name, picture in part.pictures.items()},
        )


class _OfMember:
    def __init__(self, job: Job, split: str, part: Part, runtime: Runtime) -> None:
        self._job, self._member, self._runtime = job, part.member, runtime
        self._task, self._model = part.task, part.model
        key, self._size = part.member.batch_size(job.trainer, training=False)
        runtime.devices.check_batch(key, self._size)
        examples = part.member.splits[split]
        self.batches = EvalBatches(examples, part.member.prepare, self._size, runtime.devices.share)
        self._metrics = MetricSet(part.task.metrics(training=False), part.member, split)
        draws = type(part.task).picture is not Task.picture
        self._pictures = job.trainer.pictures if draws else 0
        self._plus: dict[str, float] = {}
        self._step = tracing.graph(self._on_all_replicas, runtime)

    def evaluate(self, on_batch: Callable[[int, int], None], limit: int | None) -> Evaluation:
        self._metrics.reset()
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        pictures: dict[str, np.ndarray] = {}
        numbers = range(len(self.batches))[: limit or self._member.config.get("eval_batches")]
        threads = 1 if self.batches.in_order else self._runtime.threads
        with closing(prefetched(self.batches.__getitem__, numbers, threads)) as stream:
            for number, batch in enumerate(stream):
                real = self.batches.real(number)
                losses, counted, measures = self._run(batch, number, real)
                for name, values in losses.items():
                    sums[name] += values.sum(dtype=np.float64)
                    counts[name] += counted[name].sum(dtype=np.float64) if name in counted else real
                    if not math.isfinite(sums[name]) and limit is None:
                        raise DivergedError(
                            f"The loss {self._member.prefix + name!r} is {sums[name]} in "
                            "evaluation."
                        )
                self._metrics.update(measures)
                pictures |= self._draw(measures, number * self._size, real)
                on_batch(number + 1, len(numbers))
        if self._job.trainer.pictures:
            pictures |= self._metrics.pictures()
        start = self._member.prefix
        totals = {start + name: value for name, value in self._losses(sums, counts).items()}
        files = {start.replace("/", "-") + name: picture for name, picture in pictures.items()}
        return Evaluation(self._metrics.result() | totals, files)

    def _run(self, batch: Any, number: int, real: int) -> Any:
        share = self._runtime.devices.share
        feed = with_keys(batch, self._job.config["seed"], "evaluation", number, share)
        results = self._step(tf.nest.map_structure(tf.constant, feed))
        return tf.nest.map_structure(lambda rows: rows.numpy()[:real], results)

    def _losses(self, sums: Mapping[str, float], counts: Mapping[str, float]) -> Figures:
        """The losses as if the whole split were one batch."""
        divisors = {name: count + self._plus.get(name, 0.0) for name, count in counts.items()}
        means = {name: float(sums[name] / n) if n else 0.0 for name, n in divisors.items()}
        weights = self._task.loss_weights()
        total = sum(weights.get(name, 1.0) * mean for name, mean in means.items())
        return {"loss": float(total), **{f"loss/{name}": mean for name, mean in means.items()}}

    def _draw(self, measures: Any, first: int, real: int) -> dict[str, np.ndarray]:
        drawn = {}
        for row in range(min(real, self._pictures - first)):
            prediction = tf.nest.map_structure(lambda rows, row=row: rows[row], measures[1])
            example = self.batches.examples[first + row]
            drawn[f"{first + row:03d}"] = self._task.picture(example, prediction, self._member.spec)
        return {name: picture for name, picture in drawn.items() if picture is not None}

    def _on_all_replicas(self, feed: Mapping[str, Any]) -> Any:
        devices = self._runtime.devices
        return devices.gather(
            devices.run(lambda mine: tracing.compiled(self._on_replica, self._runtime)(mine), feed)
        )

    def _on_replica(self, feed: Mapping[str, Any]) -> Any:
        task, model = self._task, self._model
        with seeded(feed["keys"][0]):
            batch = tracing.call(task.targets, model, feed["batch"], training=False)
        with seeded(feed["keys"][1]):
            inputs = self._runtime.devices.partitioned(batch, training=False)
            outputs = tracing.forward(task, model, inputs, training=False)
            losses = tracing.checked_losses(tracing.call(task.losses, batch, outputs), batch, task)
            wanted = self._metrics or self._pictures
            measures = tracing.call(task.postprocess, model, batch, outputs) if wanted else ()
        tracing.check_rows(measures, batch)
        counts = tracing.call(task.counts, batch)
        self._plus = {name: count.plus for name, count in counts.items()}
        return losses, {n: tf.cast(c.per_example, tf.float32) for n, c in counts.items()}, measures
