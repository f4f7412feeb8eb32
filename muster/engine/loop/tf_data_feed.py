"""Feeds the splits that a source gives as functions of `tf.distribute.InputContext`.

Their elements go to the replicas as they are: through neither `Task.prepare` nor NumPy.
"""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from muster.contracts import ConfigError, DataError, Example, Task, tf
from muster.contracts.seeds import make_rng
from muster.data.loader import Arrays, ShardSpec
from muster.data.tf_dataset import TFDataFunction
from muster.engine.experiment import Experiment
from muster.engine.loop.feed import Feed, Feeds
from muster.engine.optim.weight_averaging import recalibration_batches
from muster.engine.task_bundle import TaskBundle
from muster.registry.parts import find_choice
from muster.registry.schema import REQUIRED

if TYPE_CHECKING:
    from muster.engine.loop.train_state import TrainState

log = logging.getLogger("muster")


class DatasetFeeder:
    """Builds a dataset on each host. A resume restarts it, with other seeds."""

    def __init__(self, experiment: Experiment, state: TrainState, first_step: int) -> None:
        _refuse_unusable_settings(experiment, state)
        self._source: Any = experiment.first_task.splits["train"]
        self._seed, self._first_step = experiment.config.seed, first_step
        self._devices, self._template = state.runtime.devices, state.train_step.template
        self._iterator: Any = None
        if first_step:
            log.warning(
                "The tf.data.Dataset starts again from its beginning, with other seeds. Only a "
                "`fingerprint` in its muster.Data can show whether its files have changed."
            )

    def next_feeds(self) -> Feeds:
        self._iterator = self._iterator or self.make_iterator()
        return tf.nest.pack_sequence_as(self._template, list(self._iterator.get_next()))  # type: ignore[no-any-return]

    def make_iterator(self) -> Any:
        return self._devices.make_iterator(self._make_dataset)

    def finish_loop(self, count: int, start: float) -> tuple[None, None]:
        return None, None

    def raise_error(self) -> None:
        """TensorFlow reports its own errors."""

    def close(self) -> None:
        self._iterator = None

    def _make_dataset(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        template = self._template["train"][None].batch
        accumulate, size = template["index"].shape[1:]

        def to_feed(number: tf.Tensor, fields: Example) -> tuple[tf.Tensor, ...]:
            batch = {name: tf.reshape(x, template[name].shape[1:]) for name, x in fields.items()}
            batch["index"] = tf.fill([accumulate, size], -1)
            seeds = draw_seeds(self._seed, context, number, accumulate)
            return tuple(tf.nest.flatten(Feed(batch, *seeds)))

        examples = self._source.build(context, self._seed, self._first_step).repeat()
        batches = examples.batch(accumulate * size, drop_remainder=True)
        replicas = context.num_replicas_in_sync // context.num_input_pipelines
        feeds = batches.enumerate(self._first_step * replicas).map(to_feed)
        return feeds.prefetch(tf.data.AUTOTUNE)


def draw_seeds(
    seed: int, context: tf.distribute.InputContext, number: tf.Tensor, accumulate: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the seeds of a host's `number`th `Feed`."""
    key = int(make_rng(seed, "tf.data", context.input_pipeline_id).integers(2**62))
    pair = tf.stack([tf.constant(key, tf.int64), number])
    seeds = tf.random.stateless_uniform([2, accumulate, 2], pair, 0, 2**30, tf.int32)
    return seeds[0], seeds[1]


def evaluation_batches(source: TFDataFunction, size: int, shard: ShardSpec) -> Generator[Arrays]:
    """Yields tensors laid out like `EvalBatches`. Each worker reads all, and keeps its rows."""
    positions = shard.select(np.arange(size, dtype=np.int32))

    def to_batch(number: tf.Tensor, fields: Example) -> Example:
        last = tf.shape(next(iter(fields.values())))[0] - 1
        rows = tf.minimum(positions, last)
        batch = {name: tf.gather(x, rows) for name, x in fields.items()}
        index = tf.cast(number, tf.int32) * size + rows
        return batch | {"index": tf.where(positions <= last, index, -1)}

    yield from source.dataset.batch(size).enumerate().map(to_batch).prefetch(2)
    raise DataError(f"The tf.data.Dataset had {len(source)} examples at first, and now has fewer.")


def _refuse_unusable_settings(experiment: Experiment, state: TrainState) -> None:
    trainer, source = experiment.trainer, "the training data is a tf.data function"
    if trainer.log_inputs:
        raise ConfigError(f"trainer.log_inputs: {source}, whose batches the host never sees.")
    if trainer.input_workers not in ("auto", 0):
        raise ConfigError(f"trainer.input_workers: {source}. Use its num_parallel_calls.")
    if (
        recalibration_batches(trainer)
        and state.models.batch_norms
        and not experiment.sizes["train"]
    ):
        raise ConfigError(
            f"trainer.average={trainer.average}: {source} of unknown size. Use trainer.average=ema."
        )
    for name in _find_prepare_settings(experiment.first_task):
        raise ConfigError(
            f"task.{name}: {source}, whose examples skip the task's `prepare`. Do this in the "
            "dataset's `map`."
        )
    if type(experiment.first_task.task).prepare is not Task.prepare:
        log.info("The tf.data examples skip the task's own preprocessing and augmentation.")


def _find_prepare_settings(bundle: TaskBundle) -> Iterator[str]:
    """Yields the task's changed settings that alter only what `prepare` would do to this data."""
    component, validation = bundle.config.task, bundle.splits["validation"]
    example, prepares_validation = dict(validation[0]), not isinstance(validation, TFDataFunction)

    def differs(other: Task, seed: int | None) -> bool:
        a, b = (
            task.prepare(example, bundle.spec, None if seed is None else make_rng(seed, "check"))
            for task in (bundle.task, other)
        )
        return a.keys() != b.keys() or not all(np.array_equal(a[name], b[name]) for name in a)

    for name, param in component.entry.params.items():
        if component.settings[name] == param.default or param.default is REQUIRED:
            continue
        choice = find_choice(param.hint)
        found = is_transform = bool(choice and choice.kind == "transform")
        with suppress(Exception):  # `prepare` need not accept examples that are ready.
            default = component.replace(**{name: param.default}).build()
            if differs(default, None):
                found = not prepares_validation
            else:
                found = is_transform or any(differs(default, seed) for seed in range(8))
        if found:
            yield name
