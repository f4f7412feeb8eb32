"""The feature pyramid network (FPN), and EfficientDet's bidirectional one (BiFPN)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal

from muster import keras, register, tf
from muster.bounds import PositiveInt
from muster.models.backbones.resnet import Pyramid
from muster.models.blocks import batch_norm, separable_conv, upsample_like


@register.neck
def fpn(features: Pyramid, levels: range, channels: int, /) -> Pyramid:
    """A feature pyramid network (FPN): a top-down path with lateral connections."""

    def conv(kernel: int, name: str, stride: int = 1) -> keras.layers.Layer:
        return keras.layers.Conv2D(channels, kernel, stride, padding="same", name=f"fpn/{name}")

    top = min(max(features), levels[-1])
    pyramid, merged = {}, None
    for level in range(top, levels[0] - 1, -1):
        lateral = conv(1, f"lateral{level}")(features[level])
        if merged is not None:
            above = upsample_like(merged, lateral, f"fpn/up{level}")
            lateral = keras.layers.Add(name=f"fpn/add{level}")([lateral, above])
        merged = lateral
        pyramid[level] = conv(3, f"output{level}")(merged)
    for level in range(top + 1, levels[-1] + 1):
        below = pyramid[level - 1]
        if level > top + 1:
            below = keras.layers.ReLU(name=f"fpn/act{level}")(below)
        pyramid[level] = conv(3, f"output{level}", stride=2)(below)
    return dict(sorted(pyramid.items()))


@register.neck
def bifpn(
    features: Pyramid,
    levels: range,
    channels: int,
    /,
    *,
    depth: PositiveInt | Literal["auto"] = "auto",
    fusion: Literal["fast", "sum"] = "fast",
) -> Pyramid:
    """EfficientDet's bidirectional FPN: repeated top-down and bottom-up passes.

    Args:
        depth: The number of BiFPN layers. `auto` is 2.
        fusion: How feature maps are merged: with learned weights (`fast`), or as a plain `sum`.
    """

    def project(x: tf.Tensor, name: str) -> tf.Tensor:
        if x.shape[-1] == channels:
            return x
        return batch_norm(f"{name}.bn")(keras.layers.Conv2D(channels, 1, name=f"{name}.conv")(x))

    def downsample(x: tf.Tensor, name: str) -> tf.Tensor:
        return keras.layers.MaxPool2D(3, 2, padding="same", name=f"{name}.halve")(x)

    def fuse(same_level: Sequence[tf.Tensor], neighbour: tf.Tensor, name: str) -> tf.Tensor:
        maps = [project(x, f"{name}.own{i}") for i, x in enumerate(same_level)]
        neighbour = project(neighbour, f"{name}.neighbour")
        if ".down" in name:
            maps.append(upsample_like(neighbour, maps[0], f"{name}.double"))
        else:
            maps.append(downsample(neighbour, name))
        merge = fast_fusion() if fusion == "fast" else keras.layers.Add
        x = keras.layers.Activation("swish", name=f"{name}.act")(merge(name=f"{name}.fuse")(maps))
        return batch_norm(f"{name}.bn")(separable_conv(channels, f"{name}.conv")(x))

    pyramid = {level: features[level] for level in levels if level in features}
    for level in levels[len(pyramid) :]:
        name = f"bifpn/input{level}"
        pyramid[level] = downsample(project(pyramid[level - 1], name), name)
    for layer in range(2 if depth == "auto" else depth):
        inputs = dict(pyramid)
        for level in reversed(levels[:-1]):
            pyramid[level] = fuse([inputs[level]], pyramid[level + 1], f"bifpn/{layer}.down{level}")
        for level in levels[1:]:
            maps = [inputs[level]] if level == levels[-1] else [inputs[level], pyramid[level]]
            pyramid[level] = fuse(maps, pyramid[level - 1], f"bifpn/{layer}.up{level}")
    return pyramid


@cache
def fast_fusion() -> type:
    """Returns the layer class of fast normalised fusion: a sum with learned, normalised weights."""

    class FastFusion(keras.layers.Layer):  # type: ignore[misc]
        def build(self, shapes: Sequence[tf.TensorShape]) -> None:
            self.shares = self.add_weight("shares", [len(shapes)], initializer="ones")

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def call(self, maps: Sequence[tf.Tensor], **_: object) -> tf.Tensor:
            weights = tf.nn.relu(self.shares)
            weights = tf.unstack(weights / (tf.reduce_sum(weights) + 1e-4))
            first, *rest = (weight * x for weight, x in zip(weights, maps, strict=True))
            return sum(rest, first)

    return FastFusion
