"""Builds an external task's datasets with the run's seeds, and names their errors."""

from __future__ import annotations

from typing import Any

from muster.compat import keras_internals
from muster.contracts import DataError, tf
from muster.contracts.external import ExternalSteps
from muster.contracts.seeds import preserve_global_rngs


def make_dataset(
    steps: ExternalSteps,
    context: tf.distribute.InputContext,
    seed: int,
    *,
    training: bool,
) -> tf.data.Dataset:
    """All hosts must get the same seed, since they shuffle the files before each takes its own."""
    with preserve_global_rngs(), keras_internals.fresh_session(seed):
        return steps.make_dataset(context, training=training)


def copy_structure(batch: Any) -> Any:
    """A step may pop from its batch, which a `tf.function` forbids for its arguments."""
    return tf.nest.map_structure(lambda leaf: leaf, batch)


def raise_if_unreadable(error: BaseException | None, split: str) -> None:
    """Raises DataError if the error has come from the split's pipeline."""
    if isinstance(error, tf.errors.OpError) and "IteratorGetNext" in error.message:
        reason = error.message.partition("[[")[0].strip().splitlines()[-1].strip()
        raise DataError(f"The {split} data cannot be read: {reason}") from None
