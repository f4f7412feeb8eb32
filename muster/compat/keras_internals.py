"""The adapter for Keras 2's private names. A new Keras release can break only this file."""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from muster.compat.lazy import keras, tf


def flatten_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the model and every layer nested in it, in Keras's order."""
    return list(model._flatten_layers())


def direct_weights(layer: keras.layers.Layer, *, trainable: bool) -> list[tf.Variable]:
    """Returns the variables that the layer created itself, without those of its sublayers."""
    return list(layer._trainable_weights if trainable else layer._non_trainable_weights)


def direct_regularizers(layer: keras.layers.Layer) -> list[Callable[[], tf.Tensor | None]]:
    """Returns the functions that compute the layer's weight regularization losses."""
    return list(layer._callable_losses)


def use_stateless_seeds(layer: keras.layers.Layer, next_seed: Callable[[], tf.Tensor]) -> None:
    """Makes a dropout or noise layer take each seed from `next_seed`, not from hidden state."""
    from tf_keras.src.backend import RandomGenerator

    if hasattr(layer, "use_stateless_seeds"):  # the adapter of a Keras 3 layer
        layer.use_stateless_seeds(next_seed)
    if hasattr(layer, "_random_generator"):
        generator = RandomGenerator(seed=0, rng_type="stateless")
        generator.make_seed_for_stateless_op = next_seed
        object.__setattr__(layer, "_random_generator", generator)


def build_optimizer(optimizer: Any, variables: Sequence[tf.Variable]) -> None:
    """Creates a legacy or current optimizer's slots, so that tracing creates no variable."""
    if isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(variables)
        optimizer._built = True


def learning_rate_argument(optimizer: Any) -> Any:
    """Returns the schedule that the optimizer was given, which `learning_rate` would evaluate."""
    if isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        return optimizer._hyper.get("learning_rate")
    return optimizer._learning_rate


@contextmanager
def fresh_session(seed: int) -> Iterator[None]:
    """Within the block, layers are named and seeded as in a new process. Then all is as it was.

    Unlike `clear_session`, this leaves graphs, strategies and cached kernels alone. The caller
    restores Python's and NumPy's random state.
    """
    from tensorflow.python.eager import context
    from tf_keras.src import backend

    eager = context.context()
    fresh = [
        (backend, "PER_GRAPH_OBJECT_NAME_UIDS", WeakKeyDictionary()),
        (backend, "OBSERVED_NAMES", set()),
        (backend._SEED_GENERATOR, "generator", random.Random(seed)),
        (eager, "_seed", seed),
        (eager, "_rng", random.Random(seed)),
        (eager, "scope_name", ""),
    ]
    if keras3_state := sys.modules.get("keras.src.backend.common.global_state"):
        fresh.append((keras3_state.GLOBAL_STATE_TRACKER, "object_name_uids", defaultdict(int)))
    with ExitStack() as stack:
        for owner, name, value in fresh:
            stack.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        random.seed(seed)
        np.random.seed(seed)
        yield


def clear_session() -> None:
    """Frees earlier models, and numbers the layers of Keras 2 and of Keras 3 from 0 again."""
    keras.backend.clear_session()
    if keras3_state := sys.modules.get("keras.src.backend.common.global_state"):
        keras3_state.GLOBAL_STATE_TRACKER.object_name_uids = None


def per_example_values(metric: Any, labels: Any, predictions: Any) -> tf.Tensor | None:
    """Returns the value of each example, if the Keras metric is a plain mean of a function's."""
    from tf_keras.src.utils.losses_utils import squeeze_or_expand_dimensions

    is_plain = type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state
    if not is_plain or tf.nest.is_nested(labels) or tf.nest.is_nested(predictions):
        return None
    pair = squeeze_or_expand_dimensions(*(tf.cast(x, metric.dtype) for x in (predictions, labels)))
    autograph = tf.__internal__.autograph
    function = autograph.tf_convert(metric._fn, autograph.control_status_ctx())
    values = tf.cast(function(*reversed(pair), **metric._fn_kwargs), tf.float32)
    if values.shape.rank is None or values.shape[:1] != predictions.shape[:1]:
        return None
    return tf.reduce_mean(values, axis=list(range(1, values.shape.rank)))
