"""The parts that the transformers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from muster import keras, tf
from muster.models.blocks import lambda_layer


def attend(inputs: Sequence[tf.Tensor], heads: int, name: str) -> tf.Tensor:
    """Applies multi-head attention to queries, keys and values, each [image, token, channel].

    A fourth input, [image, key], is 1 for the keys that count and 0 for padding.
    """
    width = inputs[0].shape[-1]

    def attention(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        lengths = [x.shape[1] or tf.shape(x)[1] for x in tensors[:3]]
        queries, keys, values = (
            tf.transpose(tf.reshape(x, [-1, length, heads, width // heads]), [0, 2, 1, 3])
            for x, length in zip(tensors, lengths, strict=False)
        )
        logits = tf.matmul(queries * (width // heads) ** -0.5, keys, transpose_b=True)
        logits = tf.cast(logits, tf.float32)
        for mask in tensors[3:]:
            logits += (tf.cast(mask, tf.float32)[:, None, None] - 1) * 1e9
        mixed = tf.matmul(tf.cast(tf.nn.softmax(logits), values.dtype), values)
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, lengths[0], width])

    return lambda_layer(attention, name=name)(list(inputs))


def learned(
    function: Callable[..., tf.Tensor], name: str, initializer: Any, **shapes: Sequence[int]
) -> keras.layers.Layer:
    """Returns a layer that calls `function` with its input, and with a variable for each shape."""
    return _learned_class()(function, shapes, initializer, name=name)


@cache
def _learned_class() -> type:
    class Learned(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, function: Any, shapes: Any, initializer: Any, **options: Any) -> None:
            super().__init__(**options)
            self.function, self.shapes, self.initializer = function, shapes, initializer

        def build(self, _: tf.TensorShape) -> None:
            # One instance would give every variable the same random numbers.
            config = keras.initializers.serialize(keras.initializers.get(self.initializer))
            self.values = {
                name: self.add_weight(
                    name, tuple(shape), initializer=keras.initializers.get(config)
                )
                for name, shape in self.shapes.items()
            }

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def call(self, x: tf.Tensor, **_: object) -> tf.Tensor:
            return self.function(x, **{k: tf.convert_to_tensor(v) for k, v in self.values.items()})

    return Learned


def bicubic_matrix(cells: int, count: int) -> np.ndarray:
    """Returns [count, cells], which resizes one axis of position embeddings as PyTorch does."""
    import cv2

    identity = np.eye(cells, dtype=np.float32)
    return np.asarray(cv2.resize(identity, (cells, count), interpolation=cv2.INTER_CUBIC))
