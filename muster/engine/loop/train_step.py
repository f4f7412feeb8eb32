"""The training step, with the only gradient tape.

`TrainStep.function` and everything below it is traced.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from muster.compat.gc_pause import gc_paused
from muster.compat.tf_internals import skip_autograph
from muster.config.run_config import TaskName
from muster.contracts import Batch, ConfigError, Gradients, Losses, keras, tf
from muster.contracts.errors import suggest
from muster.contracts.seeds import seed_scope
from muster.engine import tracing
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluation.metrics import MetricSet, MetricValues
from muster.engine.experiment import Experiment
from muster.engine.loop.feed import Feeds, make_feeds, select_tasks
from muster.engine.loop.inputs import StepLoader
from muster.engine.loop.loss import Objective, TaskBatches
from muster.engine.model import batch_norm
from muster.engine.model.build import ModelSet
from muster.engine.model.forward import check_losses, forward
from muster.engine.optim.param_groups import ParamGroup
from muster.engine.optim.updater import Updater
from muster.engine.task_bundle import prefix

log = logging.getLogger("muster")

_T = TypeVar("_T")

Tasks = tuple[TaskName, ...]
"""The tasks that train in a step."""


class StepInput(NamedTuple):
    """The feeds by split and task, and the arrays of `Driver.given`."""

    feeds: Feeds
    driver_arrays: Batch


class StepOutput(NamedTuple, Generic[_T]):
    """The scalars of a step, by the names that they are logged under."""

    losses: dict[str, _T]
    gradient_norms: dict[str, _T]
    loss_scale: _T | None

    def flatten(self) -> list[_T]:
        """Returns the scalars in an order that does not depend on the order of the dicts."""
        return [x for x in tf.nest.flatten(self) if x is not None]

    def with_values(self, values: Sequence[float]) -> StepOutput[float]:
        """Undoes `flatten`."""
        rest = iter(values)
        losses, norms = (dict(zip(sorted(names), rest, strict=False)) for names in self[:2])
        return StepOutput(losses, norms, next(rest, None))


class TrainStep:
    """Runs `Trainer.step` on every replica. It is traced once for each set of tasks.

    Attributes:
        metrics: The training metrics of each task.
        function: Takes a `StepInput` and the learning rates. Returns a `StepOutput`, and the
            inputs of the host's metrics.
        traces: The concrete function for each set of tasks that `trace` has been called with.
        is_reproducible: Whether tracing has shown that the step keeps no hidden random state.
    """

    def __init__(
        self, experiment: Experiment, models: ModelSet, updater: Updater, runtime: Runtime
    ) -> None:
        self.experiment, self.models = experiment, models
        self.updater, self.runtime = updater, runtime
        self.metrics = {
            name: MetricSet(task_model.task.metrics(training=True), task_model.bundle, "train")
            for name, task_model in models.tasks.items()
        }
        self.function = tracing.to_graph(self._distributed_step, runtime)
        self.traces: dict[Tasks, Any] = {}
        self.is_reproducible = False

    @cached_property
    def template(self) -> Feeds:
        """Zeros with the shapes and types of all tasks' feeds."""
        shard = self.runtime.devices.shard
        loader = StepLoader(self.experiment, shard, self.experiment.trainer.accumulate)
        feeds = make_feeds(loader.load(dict.fromkeys(self.experiment.tasks, 0)), 0, 0, shard)
        return tf.nest.map_structure(lambda x: np.zeros(x.shape, x.dtype), feeds)  # type: ignore[no-any-return]

    def trace(
        self,
        tasks: Tasks,
        driver_arrays: Mapping[str, np.ndarray] | None = None,
        feeds: Feeds | None = None,
    ) -> Any:
        """Traces the step now, so that a mistake in a component shows before the run starts.

        Args:
            tasks: The tasks that train in it.
            driver_arrays: The result of `Driver.given`.
            feeds: Placed feeds, if they are unlike the template.

        Returns:
            The concrete function, or None if the run is eager.
        """
        if self.runtime.eager or tasks in self.traces:
            return self.traces.setdefault(tasks, None)
        feeds = feeds or self.runtime.devices.place(select_tasks(self.template, tasks))
        arguments = self._to_tensors(feeds, [0.0] * len(self.updater.rates), driver_arrays or {})
        with gc_paused():
            function = self.function.get_concrete_function(*arguments)
            ops = tracing.find_stateful_random_ops(function)
        self.is_reproducible = not ops and (not self.traces or self.is_reproducible)
        self.traces[tasks] = function
        if ops:
            self._warn_of_hidden_state(ops)
        return function

    def __call__(
        self, feeds: Feeds, rates: Sequence[float], driver_arrays: Mapping[str, np.ndarray]
    ) -> StepOutput[float]:
        """Takes one step on placed feeds, with a learning rate for each update."""
        with tracing.explain_unsupported_ops():
            output, for_host = self.function(*self._to_tensors(feeds, rates, driver_arrays))
        for task, metric_inputs in for_host.items():
            self.metrics[task].update_on_host(metric_inputs)
        return output.with_values(list(map(float, output.flatten())))  # type: ignore[no-any-return]

    def pop_metrics(self, tasks: Iterable[TaskName]) -> MetricValues:
        """Returns the tasks' training metrics since the last call, and resets them."""
        values: MetricValues = {}
        for task in tasks:
            values |= self.metrics[task].result()
            self.metrics[task].reset()
        return values

    def _warn_of_hidden_state(self, ops: Iterable[str]) -> None:
        log.warning(
            "The step draws random numbers with hidden state (%s), so a resumed run will "
            "differ. Use tf.random.stateless_* with seed=muster.next_seed().",
            ", ".join(sorted(ops)),
        )

    def _make_replica_step(self, record: StepRecord) -> ReplicaStep:
        return ReplicaStep(self, record, None)

    def _to_tensors(
        self, feeds: Feeds, rates: Sequence[float], driver_arrays: Mapping[str, np.ndarray]
    ) -> tuple[StepInput, list[tf.Tensor]]:
        devices = self.runtime.devices
        copies = {name: np.stack([x] * devices.shard.count) for name, x in driver_arrays.items()}
        # `tf.constant` would keep every distinct scalar in a cache.
        scalars = tf.unstack(np.array(rates, np.float32))
        return StepInput(feeds, devices.place(copies) if copies else {}), scalars

    def _distributed_step(self, inputs: StepInput, rates: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        devices = self.runtime.devices
        for variable, rate in zip(self.updater.rates.values(), rates, strict=True):
            variable.assign(rate)
        output, metric_inputs = devices.run(self._replica_step, inputs)
        gathered = devices.gather(metric_inputs).items()
        for_host = {task: self.metrics[task].update_in_graph(pair) for task, pair in gathered}
        return devices.first_replica(output), for_host

    def _replica_step(self, inputs: StepInput) -> tuple[StepOutput[tf.Tensor], Any]:
        record = StepRecord(inputs)
        tracing.call(self.experiment.trainer.step, self._make_replica_step(record))
        for name in self.updater.groups:
            if f"{prefix(name)}loss" not in record.losses or name not in record.applied:
                raise ConfigError(
                    "A trainer's step must call `gradients`, with update_stats, and `apply`"
                    + (f", on step.action({name!r}) too." if name else ".")
                )
        factor = None
        if loss_scale := self.updater.loss_scale:
            factor = tf.identity(loss_scale.factor)
            norms = tf.nest.flatten(list(record.applied.values()))
            loss_scale.update(tf.reduce_all(tf.math.is_finite(norms)))
        return StepOutput(record.losses, record.gradient_norms, factor), record.metric_inputs


@dataclass
class StepRecord:
    """Collects what the updates of a step compute on one replica: `Trainer.step` returns nothing.

    Attributes:
        objectives: By split, so that updates on one batch compute its targets only once.
        applied: By update, the global norm of each gradient that it has applied.
    """

    inputs: StepInput
    objectives: dict[str, Objective] = field(default_factory=dict)
    losses: dict[str, tf.Tensor] = field(default_factory=dict)
    gradient_norms: dict[str, tf.Tensor] = field(default_factory=dict)
    metric_inputs: dict[TaskName, Any] = field(default_factory=dict)
    applied: dict[str | None, list[tf.Tensor]] = field(default_factory=dict)


class ReplicaStep:
    """Implements `muster.Step` for one update on one replica.

    In a multitask run, a loss function gets a batch for each task in the step, by name, and returns
    losses that are named `task/loss`. A user's step is converted by AutoGraph, but these
    methods must not be.
    """

    def __init__(self, owner: TrainStep, record: StepRecord, action: str | None) -> None:
        self._owner, self._record, self._devices = owner, record, owner.runtime.devices
        self._group: ParamGroup = owner.updater.groups[action]
        self._update = self._group.update
        if (split := self._update.split) not in record.objectives:
            record.objectives[split] = Objective(
                owner.experiment.trainer, owner.models, owner.runtime, record.inputs.feeds[split]
            )
        self._objective = record.objectives[split]
        self._tasks = self._objective.tasks
        self._metric_inputs: dict[TaskName, Any] = {}
        trainable = owner.models.trainable_of(self._tasks).items()
        self.variables: Sequence[tf.Variable] = [v for n, v in trainable if n in self._group.names]
        self.model: keras.Model = next(iter(self._tasks.values())).model
        self.rate: tf.Tensor = tf.identity(owner.updater.rates[action])
        self.given = record.inputs.driver_arrays

    @skip_autograph
    def action(self, name: str) -> ReplicaStep:
        if name not in (actions := list(filter(None, self._owner.updater.groups))):
            raise ConfigError(f"The trainer's `actions` has no {name!r}.{suggest(name, actions)}")
        return ReplicaStep(self._owner, self._record, name)

    @skip_autograph
    def task_losses(self, batch: Any) -> Losses:
        losses: dict[str, tf.Tensor] = {}
        for name, task_model in self._tasks.items():
            task, model = task_model.task, task_model.model
            task_batch = batch[name] if name else batch
            outputs = forward(task, model, task_batch, training=True)
            if self._owner.metrics[name] and self._update.name is None:
                pair = tracing.call(task.postprocess, model, task_batch, outputs)
                self._metric_inputs[name] = pair
            checked = check_losses(tracing.call(task.losses, task_batch, outputs), task_batch, task)
            losses |= {prefix(name) + key: values for key, values in checked.items()}
        if unknown := self._update.only_losses - losses.keys():
            raise ConfigError(
                f"The action {self._update.name!r} minimises a loss {min(unknown)!r}, but the "
                f"task has only {list(losses)}."
            )
        return {name: values for name, values in losses.items() if self._update.minimises(name)}

    @skip_autograph
    def gradients(
        self,
        loss_fn: Callable[[Batch], Losses],
        variables: Sequence[tf.Variable] | None = None,
        update_stats: bool = True,
    ) -> Gradients:
        sources = list(self.variables if variables is None else variables)
        batch_stats = self._owner.models.batch_stats_of(self._tasks)
        updated = self._group.names if update_stats else frozenset()
        unchanged = [(v, tf.identity(v)) for name, v in batch_stats.items() if name not in updated]
        backward = self._trace_once(partial(self._backward, loss_fn, sources))

        sums: Any = None
        metric_inputs = []
        for micro_batch in zip(self._objective.micro_batches, self._objective.seeds, strict=True):
            # Micro-batches run one after another, or gradient accumulation would save no memory.
            with tf.control_dependencies(tf.nest.flatten(sums) if sums else []):
                *terms, pairs = backward(*tf.nest.map_structure(tf.identity, micro_batch))
            sums = terms if sums is None else tf.nest.map_structure(tf.add, sums, terms)
            metric_inputs.append(pairs)
        gradients, losses = self._devices.all_reduce_sum(sums)

        if update_stats:
            self._record.losses |= {prefix(self._update.name) + k: v for k, v in losses.items()}
            joined = tf.nest.map_structure(lambda *rows: tf.concat(rows, 0), *metric_inputs)
            self._record.metric_inputs |= joined
            moved = [variable for name, variable in batch_stats.items() if name in updated]
            batch_norm.average_over_replicas(moved, self._devices)
        for variable, value in unchanged:
            variable.assign(value)
        return [(gradient, sources[i]) for i, gradient in sorted(gradients.items())]

    @skip_autograph
    def apply(self, gradients: Gradients, active: tf.Tensor | None = None) -> None:
        name = self._update.name
        norm, variable_norms = self._owner.updater.apply(self._group, gradients, active)
        self._record.applied.setdefault(name, []).append(norm)
        self._record.gradient_norms[f"{prefix(name)}gradient_norm"] = norm
        self._record.gradient_norms |= {f"gradient_norm/{k}": v for k, v in variable_norms.items()}

    @skip_autograph
    @contextmanager
    def trial(self, gradients: Gradients) -> Iterator[None]:
        saved = self._owner.updater.apply_temporarily(self._group, gradients)
        yield
        for variable, value in saved:
            variable.assign(value)

    def _trace_once(self, function: Callable[..., Any]) -> Any:
        """Shares one trace among the micro-batches, unless replicas communicate inside it."""
        runtime, trainer = self._owner.runtime, self._owner.experiment.trainer
        if runtime.xla:
            return tracing.jit_compile(function, runtime)
        inline = trainer.accumulate == 1 or trainer.sync_batch_norm or self._devices.kind == "TPU"
        return function if inline else tracing.to_graph(function, runtime)

    def _backward(
        self,
        loss_fn: Callable[..., Losses],
        sources: list[tf.Variable],
        batches: TaskBatches,
        seed: tf.Tensor,
    ) -> tuple[dict[int, tf.Tensor], dict[str, tf.Tensor], Any]:
        """Returns a micro-batch's gradients by index, its losses and its metric inputs."""
        scale = self._owner.updater.loss_scale
        self._metric_inputs = {}  # `task_losses` fills it, since `loss_fn` returns only losses.
        with seed_scope(seed), tf.GradientTape() as tape:
            inputs = {k: self._devices.partition(b, training=True) for k, b in batches.items()}
            # A single task's loss function gets its batch, and a multitask one all by name.
            per_example = tracing.call(loss_fn, inputs.get(None, inputs))
            losses = self._objective.scale_losses(per_example, batches, self._group)
            total = losses["loss"] * scale.factor if scale else losses["loss"]
        gradients = enumerate(tape.gradient(total, sources))
        dense = {i: tf.convert_to_tensor(g) for i, g in gradients if g is not None}
        for i, gradient in dense.items():  # An embedding's loses its shape in a branch.
            gradient.set_shape(sources[i].shape)
        if not dense:
            owner = f" of the action {self._update.name!r}" if self._update.name else ""
            raise ConfigError(f"The loss does not depend on any trainable variable{owner}.")
        unscaled = {i: g / scale.factor for i, g in dense.items()} if scale else dense
        return unscaled, losses, self._metric_inputs
