"""Calls a backbone, and brings whatever it returns to the levels of a feature pyramid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from muster import ConfigError, Features, from_keras3, keras, register, tf
from muster.models.backbones.resnet import Pyramid
from muster.models.blocks import lambda_layer, resize_features

TOP_LEVEL = 5  # A neck makes the coarser ones itself.


class Extracted(NamedTuple):
    """A backbone's outputs.

    Attributes:
        pyramid: Its maps, each at the level that is nearest to its stride.
        pooled: Its own vector for a classifier, if it has one.
        blocks: The outputs of its stem and of each block or stage, in order.
        is_exact: Whether it has promised that its maps are those of their levels.
    """

    pyramid: Pyramid
    pooled: tf.Tensor | None
    blocks: Sequence[tf.Tensor]
    is_exact: bool

    @property
    def ends(self) -> list[tf.Tensor]:
        return [*self.pyramid.values(), *([] if self.pooled is None else [self.pooled])]


def extract(name: str, images: tf.Tensor) -> Extracted:
    features = register.lookup("backbone", name)(images)
    if isinstance(features, Mapping):
        pyramid = dict(sorted(features.items()))
        return Extracted(pyramid, None, list(pyramid.values()), is_exact=True)
    if not isinstance(features, Features):
        features = _call_keras3(name, features, images)
    for stride, x in features.by_stride.items():
        if x.shape.rank != 4 or abs(x.shape[1] - images.shape[1] / stride) > 2.5:
            raise ConfigError(
                f"model.backbone={name}: a map of the shape {x.shape} does not have the stride "
                f"{stride} in images of {images.shape}."
            )
    pyramid = {round(math.log2(s)): x for s, x in sorted(features.by_stride.items())}
    blocks = list(features.blocks or pyramid.values())
    return Extracted(pyramid, features.pooled, blocks, is_exact=False)


def to_levels(features: Extracted, size: Sequence[int], levels: range) -> Pyramid:
    """Resamples the maps to the levels that a neck needs, in an image of this size.

    A plain transformer's only map is upsampled by learned layers, as in ViTDet's simple pyramid.
    """
    if features.is_exact:
        return features.pyramid
    pyramid, resampled = dict(features.pyramid), {}
    for level in range(min(pyramid) - 1, levels[0] - 1, -1) if len(pyramid) == 1 else ():
        pyramid[level] = _upsample(pyramid[level + 1], f"pyramid/up{level}")
    for level in range(levels[0], min(levels[-1], TOP_LEVEL) + 1):
        nearest = min(pyramid, key=lambda other: (abs(other - level), -other))
        cells = [math.ceil(side / 2**level) for side in size]
        resampled[level] = resize_features(pyramid[nearest], cells, f"backbone/level{level}")
    return resampled


def _upsample(x: tf.Tensor, name: str) -> tf.Tensor:
    """A 2x2 transposed convolution with stride 2, which halves the channels."""
    (_, rows, columns, _), channels = x.shape, -(-x.shape[-1] // 2)

    def unfold(x: tf.Tensor) -> tf.Tensor:
        x = tf.transpose(tf.reshape(x, [-1, columns, 2, 2 * channels]), [0, 2, 1, 3])
        return tf.reshape(x, [-1, 2 * rows, 2 * columns, channels])

    x = keras.layers.Conv2D(4 * channels, 1, name=f"{name}.conv")(x)
    x = keras.layers.LayerNormalization(name=f"{name}.norm")(lambda_layer(unfold, name=name)(x))
    return keras.layers.Activation("gelu", name=f"{name}.act")(x)


def _call_keras3(name: str, network: Any, images: tf.Tensor) -> Features:
    """Applies a backbone that is a Keras 3 model. Each output's size tells its stride."""
    if not any(base.__module__.startswith("keras.") for base in type(network).__mro__):
        raise ConfigError(
            f"model.backbone={name} returned a {type(network).__name__}. It must return feature "
            "maps by level, muster.Features, or a Keras 3 model."
        )
    maps = tf.nest.flatten(from_keras3(network, "backbone")(images))
    if any(x.shape.rank != 4 or None in x.shape[1:] for x in maps):
        shapes = [x.shape.as_list() for x in maps]
        raise ConfigError(f"model.backbone={name} gives {shapes}, not [image, y, x, channel].")
    return Features({round(images.shape[1] / x.shape[1]): x for x in maps})
