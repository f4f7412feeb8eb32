"""Losses and metrics by name: the registered ones, then Keras's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from muster.contracts import ConfigError, keras, tf
from muster.contracts.errors import suggest
from muster.registry import entries, register
from muster.tasks.supervised.compiled import unreduced


@register.loss
def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Softmax cross-entropy of logits, for class indices or for one number per class."""
    if labels.shape == logits.shape:
        return tf.nn.softmax_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits)
    indices = tf.cast(tf.reshape(labels, tf.shape(logits)[:-1]), tf.int32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(indices, logits)


@register.loss
def l1(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """The mean absolute error. The squared one is Keras's `mse`."""
    return unreduced(keras.losses.MeanAbsoluteError(), labels, outputs)


def loss(name: str) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """A function of labels and outputs, whose result keeps at least the batch axis."""
    found = _find("loss", name, keras.losses)
    if inspect.isclass(found):
        found = found()
    elif name not in entries.of_kind("loss"):
        found = _wrapped(found)
    function: Callable[..., Any] = found
    return functools.partial(unreduced, found) if isinstance(found, keras.losses.Loss) else function


def metric(name: str) -> Any:
    """What Keras's `compile` takes as a metric, or a HostMetric."""
    if name in ("accuracy", "acc") and name not in entries.of_kind("metric"):
        return name  # Keras picks the kind by the shapes.
    found = _find("metric", name, keras.metrics)
    takes_nothing = inspect.isclass(found) or not inspect.signature(found).parameters
    return found() if takes_nothing else found


def _wrapped(function: Callable[..., Any]) -> Any:
    from tf_keras.src.losses import LossFunctionWrapper

    return LossFunctionWrapper(function)


def _find(kind: str, name: str, module: Any) -> Any:
    if name in (registered := entries.of_kind(kind)):
        return registered[name].target
    tools = {"get", "serialize", "deserialize", "Loss", "Metric", "Reduction"}
    known = [
        n for n in dir(module) if n[0] != "_" and n not in tools and callable(getattr(module, n))
    ]
    if name not in known:
        raise ConfigError(
            f"task.{kind}={name}: neither Muster nor Keras has such a {kind}."
            f"{suggest(name, [*registered, *known])}"
        )
    return getattr(module, name)
