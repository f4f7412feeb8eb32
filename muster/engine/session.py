"""The variables and traced functions of a training run, and their state as arrays."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from muster.contracts import tf
from muster.contracts.seeds import seeded
from muster.data.pipeline import Arrays, EvalBatches, Share, TrainBatches
from muster.engine import tracing, variables
from muster.engine.evaluation import DivergedError, Evaluator
from muster.engine.job import Job
from muster.engine.metrics import MetricSet
from muster.engine.network import Network
from muster.engine.runtime import Runtime
from muster.engine.step import TrainStep, with_keys
from muster.engine.update import Updater

log = logging.getLogger("muster")


def build_network(job: Job, split: str, runtime: Runtime) -> Network:
    """The model, called once on an example of the split if it needs that to be built."""
    key = "trainer.eval_batch_size" if job.trainer.eval_batch_size else "trainer.batch_size"
    runtime.devices.check_batch(key, job.eval_batch_size)
    example = EvalBatches(job.splits[split], job.prepare, 1, Share())[0]
    sample = {name: tf.constant(rows[0]) for name, rows in example.items()}
    return Network(job.config, job.task, job.trainer, job.spec, runtime, sample)


class Session:
    """Takes steps. It knows nothing of the run folder, the schedule or the step count.

    Attributes:
        traced: Whether `trace` has been called.
        repeatable: Whether it has shown that a snapshot holds all of the step's state.
    """

    def __init__(self, job: Job, runtime: Runtime) -> None:
        trainer, self._seed = job.trainer, job.config["seed"]
        self._job, self.runtime = job, runtime
        runtime.devices.check_batch("trainer.batch_size", trainer.batch_size)
        self.network = build_network(job, "train", runtime)
        self.updater = Updater(job.config, trainer, self.network, runtime)
        self.metrics = MetricSet(job.task.metrics(training=True), job.spec, job.splits["train"])
        self.evaluator = Evaluator(job, "validation", self.network, runtime)
        self.batches = self._stream(trainer.accumulate)
        step = TrainStep(job.task, trainer, self.network, self.updater, runtime, bool(self.metrics))
        self._step = tracing.graph(step.__call__, runtime)
        self._measure = tracing.graph(lambda f: runtime.devices.run(self._forward_only, f), runtime)
        self._averaged: Arrays | None = None
        self.traced = self.repeatable = False

    def trace(self) -> None:
        """Traces the step now, so that a mistake in a component shows before the run starts."""
        self.traced = True
        if self.runtime.eager:
            return
        function = self._step.get_concrete_function(
            self._feed(self.batches[0], 0), tf.constant(0.0)
        )
        ops = tracing.stateful_random_ops(function)
        self.repeatable = not ops
        if ops:
            log.warning(
                "The step draws random numbers with hidden state (%s), so a resumed run will "
                "differ. Use tf.random.stateless_* with seed=muster.next_seed().",
                ", ".join(sorted(ops)),
            )

    def step(self, batch: Arrays, number: int, rate: float) -> dict[str, float]:
        """Makes one update, and returns its losses and other figures."""
        self._averaged = None
        figures, measures = self._step(self._feed(batch, number), tf.constant(rate, tf.float32))
        if self.metrics:
            self.metrics.update(tf.nest.map_structure(np.asarray, measures))
        return {name: float(value) for name, value in figures.items()}

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Within the block the model has its averaged weights, if it keeps any."""
        means = self.updater.averages.means
        live = {name: self.network.weights[name] for name in means}
        raw = variables.read(live)
        try:
            variables.write(live, self._averaged or variables.read(means))
            if self._averaged is None and self._job.trainer.average == "swa":
                self._measure_statistics()
            self._averaged = variables.read(live)
            yield
        finally:
            variables.write(live, raw)

    def raw_snapshot(self) -> tuple[Arrays, Arrays]:
        """The weights as they are trained, and all other state."""
        return variables.read(self.network.weights), variables.read(self._state())

    def snapshot(self) -> tuple[Arrays, Arrays]:
        """The weights as they are evaluated, and all other state."""
        weights, state = self.raw_snapshot()
        with self.for_evaluation():
            weights |= self._averaged or {}
        for name, array in (weights | state).items():
            if name.split("/")[0] != "metric" and not np.isfinite(array).all():
                raise DivergedError(f"The variable {name} is no longer finite.")
        return weights, state

    def restore(self, weights: Mapping[str, np.ndarray], state: Mapping[str, np.ndarray]) -> None:
        """Goes back to a snapshot."""
        self._averaged = None
        self.metrics.reset()
        variables.write(self.network.weights, weights)
        variables.write(self._state(), state)

    def _state(self) -> variables.Named:
        raw = {f"raw/{name}": self.network.weights[name] for name in self.updater.averages.means}
        return raw | self.updater.state() | self.metrics.state()

    def _stream(self, accumulate: int) -> TrainBatches:
        job, share = self._job, self.runtime.devices.share
        size = job.trainer.batch_size
        return TrainBatches(job.splits["train"], job.prepare, self._seed, size, accumulate, share)

    def _feed(self, batch: Arrays, number: int) -> Any:
        feed = with_keys(batch, self._seed, "model", number, self.runtime.devices.share)
        return tf.nest.map_structure(tf.constant, feed)

    def _measure_statistics(self) -> None:
        """Sets batch norm's statistics to their mean over the run's first batches.

        Snapshots far apart average to weights that none of their statistics suit.
        """
        layers, statistics = self.network.batch_norms, self.network.statistics
        if not layers:
            return
        momenta = [layer.momentum for layer in layers]
        batches, seen = self._stream(accumulate=1), []
        try:
            for layer in layers:
                layer.momentum = 0.0  # Each pass then leaves exactly its own batch's statistics.
            for number in range(self._job.trainer.swa_batches):
                totals = self.runtime.devices.first(
                    self._measure(self._feed(batches[number], number))
                )
                seen.append({name: total.numpy() for name, total in totals.items()})
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.momentum = momentum
        replicas = self.runtime.devices.replicas
        means = {name: np.mean([one[name] for one in seen], 0) / replicas for name in statistics}
        variables.write(statistics, means)

    def _forward_only(self, feed: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        task, model = self._job.task, self.network.model
        with seeded(feed["keys"][0, 1]):
            given = {k: v[0] for k, v in feed["batch"].items()}
            batch = tracing.call(task.targets, model, given, training=True)
            tracing.forward(task, model, batch, training=True)
        statistics = {name: tf.identity(v) for name, v in self.network.statistics.items()}
        return dict(self.runtime.devices.total(statistics))
