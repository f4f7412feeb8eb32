"""The operations that an edge can carry.

Each takes the number of channels, the stride, and whether this is a search, in which batch norm
has no scale or offset that could stand in for the edge's weight.
"""

from __future__ import annotations

from typing import Any

from muster.contracts import keras, tf
from muster.models.blocks import batch_norm
from muster.registry import register


@register.operation
def none(channels: int, stride: int, searching: bool) -> None:
    """No connection. It takes its share of an edge's weight, and is in no genotype."""


@register.operation
def skip(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """The input itself, or at stride 2 two strided 1x1 convolutions one pixel apart."""
    return chain() if stride == 1 else halving(channels, searching)


@register.operation
def max_pool_3x3(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """Max pooling, and in a search batch norm."""
    return chain(lambda x: tf.nn.max_pool2d(x, 3, stride, "SAME"), *[_norm(True)] * searching)


@register.operation
def average_pool_3x3(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """Average pooling, and in a search batch norm."""
    return chain(lambda x: tf.nn.avg_pool2d(x, 3, stride, "SAME"), *[_norm(True)] * searching)


@register.operation
def separable_3x3(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """Twice ReLU, a 3x3 depthwise convolution, a 1x1 convolution and batch norm."""
    return _separable(3, channels, stride, searching)


@register.operation
def separable_5x5(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """Twice ReLU, a 5x5 depthwise convolution, a 1x1 convolution and batch norm."""
    return _separable(5, channels, stride, searching)


@register.operation
def dilated_3x3(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """ReLU, a 3x3 depthwise convolution with gaps, a 1x1 convolution and batch norm."""
    return _dilated(3, channels, stride, searching)


@register.operation
def dilated_5x5(channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    """ReLU, a 5x5 depthwise convolution with gaps, a 1x1 convolution and batch norm."""
    return _dilated(5, channels, stride, searching)


def chain(*steps: Any, name: str | None = None) -> keras.layers.Layer:
    """Layers and plain functions, one after another."""
    from muster.models.cells.layers import Chain

    return Chain(steps, name=name)


def projection(channels: int, searching: bool) -> keras.layers.Layer:
    """ReLU, a 1x1 convolution and batch norm."""
    return chain(tf.nn.relu, _pointwise(channels), _norm(searching))


def halving(channels: int, searching: bool) -> keras.layers.Layer:
    """Halves the size and loses less than one stride would: half the channels look one pixel on."""
    from muster.models.cells.layers import Joined

    def shifted(x: tf.Tensor) -> tf.Tensor:
        return tf.pad(x[:, 1:, 1:], [[0, 0], [0, 1], [0, 1], [0, 0]])[:, ::2, ::2]

    even = chain(lambda x: x[:, ::2, ::2], _pointwise(channels - channels // 2), name="even")
    odd = chain(shifted, _pointwise(channels // 2), name="odd")
    return chain(tf.nn.relu, Joined([even, odd], name="halves"), _norm(searching))


def _separable(size: int, channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    steps = []
    for n, own in enumerate((stride, 1)):
        depthwise = keras.layers.DepthwiseConv2D(
            size, own, "same", use_bias=False, name=f"depthwise{n}"
        )
        steps += [tf.nn.relu, depthwise, _pointwise(channels, n), _norm(searching, n)]
    return chain(*steps)


def _dilated(size: int, channels: int, stride: int, searching: bool) -> keras.layers.Layer:
    def subsampled(x: tf.Tensor) -> tf.Tensor:
        # Keras refuses a stride with a dilation. These are the pixels that a stride centres on.
        top, left = ((side - 1) % 2 for side in x.shape[1:3])
        return x[:, top::2, left::2]

    depthwise = keras.layers.DepthwiseConv2D(
        size, padding="same", dilation_rate=2, use_bias=False, name="depthwise0"
    )
    rest = [_pointwise(channels), _norm(searching)]
    return chain(tf.nn.relu, depthwise, *[subsampled] * (stride == 2), *rest)


def _pointwise(channels: int, number: int = 0) -> keras.layers.Layer:
    return keras.layers.Conv2D(channels, 1, use_bias=False, name=f"pointwise{number}")


def _norm(searching: bool, number: int = 0) -> keras.layers.Layer:
    return batch_norm(f"norm{number}", center=not searching, scale=not searching)
