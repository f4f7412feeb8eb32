"""Semantic segmentation on any backbone: an FPN's head, U-Net and DeepLabV3+."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from muster import ConfigError, keras, register, tf
from muster.bounds import Decay, PositiveInt
from muster.models.backbones.base import BackboneModel
from muster.models.backbones.features import to_levels
from muster.models.backbones.resnet import Pyramid
from muster.models.blocks import batch_norm, lambda_layer, resize_features, upsample_like
from muster.models.classifiers import image_input
from muster.models.detection.base import MinLevel, PyramidDetector


def check_groups(channels: int, groups: int) -> None:
    if channels % groups:
        raise ConfigError(
            f"model.semantic_groups={groups} does not divide model.semantic_channels={channels}."
        )


def sum_levels(pyramid: Pyramid, channels: int, groups: int) -> tf.Tensor:
    """The semantic head of Panoptic FPN: it upsamples every level to the finest, and sums them."""
    finest, maps = min(pyramid), []
    for level, x in pyramid.items():
        for below in range(level - 1, finest - 1, -1) or [finest]:
            name = f"semantic/level{level}.to{below}"
            x = keras.layers.Conv2D(
                channels, 3, padding="same", kernel_initializer="he_normal", name=f"{name}.conv"
            )(x)
            x = keras.layers.GroupNormalization(
                groups, epsilon=1e-5, dtype="float32", name=f"{name}.norm"
            )(x)
            x = keras.layers.ReLU(name=f"{name}.act")(x)
            if level > finest:
                x = upsample_like(x, pyramid[below], f"{name}.double")
        maps.append(x)
    return keras.layers.Add(name="semantic/sum")(maps)


@register.model(name="semantic_fpn")
@dataclass(frozen=True, kw_only=True)
class SemanticFPN(PyramidDetector):
    """A feature pyramid with Panoptic FPN's semantic head.

    Args:
        semantic_channels: The number of channels in that head.
        semantic_groups: The number of groups in its group normalisation.
    """

    min_level: MinLevel = 2
    max_level: Annotated[int, Ge(2), Le(9)] | Literal["auto"] = 5
    semantic_channels: PositiveInt = 32
    semantic_groups: PositiveInt = 4

    @property
    def reach(self) -> float:
        return 8.0

    def build(self) -> keras.Model:
        check_groups(self.semantic_channels, self.semantic_groups)
        images, pyramid = self.build_pyramid()
        features = sum_levels(pyramid, self.semantic_channels, self.semantic_groups)
        model = keras.Model(images, _classify(features, len(self.spec.classes)))
        return BackboneModel.finish(self, model, self.trunk)


@dataclass(frozen=True, kw_only=True)
class _EncoderDecoder(BackboneModel):
    def build(self) -> keras.Model:
        inputs, images = image_input(self.spec, type(self).__name__.lower(), self.standardise)
        trunk = self.build_trunk(inputs, images)
        own = trunk.features.pyramid
        levels = range(min(max(min(own), 1), 2), max(own) + 1)
        features = self.decode(to_levels(trunk.features, self.spec.input_shape[:2], levels))
        return self.finish(keras.Model(inputs, _classify(features, len(self.spec.classes))), trunk)

    @abc.abstractmethod
    def decode(self, pyramid: Pyramid) -> tf.Tensor:
        """Returns the features from which each pixel is classified."""


@register.model(name="unet")
@dataclass(frozen=True, kw_only=True)
class UNet(_EncoderDecoder):
    """U-Net: a decoder that doubles the size level by level, with skip connections.

    Args:
        channels: The decoder's channels at a stride of 4. They double with each coarser level.
        min_level: The level of the logits, if the backbone has it. Level n has a stride of 2^n.
    """

    channels: Annotated[int, Ge(2)] = 32
    min_level: Annotated[int, Ge(1), Le(4)] = 1

    def decode(self, pyramid: Pyramid) -> tf.Tensor:
        *skips, top = sorted(
            level for level in pyramid if level >= min(self.min_level, max(pyramid))
        )
        x = pyramid[top]
        for level in reversed(skips):
            name, channels = f"decoder/level{level}", self.channels * 2**level // 4
            # Narrowing both first keeps the cost low on a wide backbone.
            x = _conv(x, channels, 1, f"{name}.below")
            x = resize_features(x, pyramid[level].shape[1:3], f"{name}.up")
            x = keras.layers.Concatenate(name=f"{name}.join")(
                [x, _conv(pyramid[level], channels, 1, f"{name}.skip")]
            )
            x = _conv(_conv(x, channels, 3, f"{name}.0"), channels, 3, f"{name}.1")
        return x


@register.model(name="deeplabv3plus")
@dataclass(frozen=True, kw_only=True)
class DeepLabV3Plus(_EncoderDecoder):
    """DeepLabV3+: atrous spatial pyramid pooling (ASPP), and a decoder at a stride of 4.

    The backbone keeps its own strides, and is not dilated.

    Args:
        channels: The number of channels in the ASPP and the decoder.
        rates: The ASPP's dilation rates at a stride of 16. They are halved at a stride of 32.
        dropout: Dropout rate after the ASPP.
    """

    channels: PositiveInt = 128
    rates: tuple[PositiveInt, ...] = (6, 12, 18)
    dropout: Decay = 0.1

    def decode(self, pyramid: Pyramid) -> tf.Tensor:
        top, fine = (
            pyramid[max(pyramid)],
            pyramid[min(x for x in pyramid if x >= min(2, max(pyramid)))],
        )
        branches = [_conv(top, self.channels, 1, "aspp/plain")]
        for index, rate in enumerate(self.rates):
            branches.append(
                _separable(
                    top,
                    self.channels,
                    f"aspp/atrous{index}",
                    max(rate * 16 // 2 ** max(pyramid), 1),
                )
            )
        pooled = keras.layers.GlobalAveragePooling2D(keepdims=True, name="aspp/pool")(top)
        # It has no batch norm, which would need more than one image on each replica.
        pooled = keras.layers.Conv2D(self.channels, 1, activation="relu", name="aspp/pool.conv")(
            pooled
        )
        spread = lambda_layer(lambda x: x[0] + tf.zeros_like(x[1]), name="aspp/pool.spread")
        x = keras.layers.Concatenate(name="aspp/join")([*branches, spread([pooled, branches[0]])])
        x = keras.layers.Dropout(self.dropout, name="aspp/dropout")(
            _conv(x, self.channels, 1, "aspp/merge")
        )
        x = resize_features(x, fine.shape[1:3], "decoder/up")
        x = keras.layers.Concatenate(name="decoder/join")([x, _conv(fine, 48, 1, "decoder/skip")])
        return _separable(_separable(x, self.channels, "decoder/0"), self.channels, "decoder/1")


def _conv(x: tf.Tensor, channels: int, kernel: int, name: str) -> tf.Tensor:
    x = keras.layers.Conv2D(channels, kernel, padding="same", use_bias=False, name=f"{name}.conv")(
        x
    )
    return keras.layers.ReLU(name=f"{name}.act")(batch_norm(f"{name}.bn")(x))


def _separable(x: tf.Tensor, channels: int, name: str, rate: int = 1) -> tf.Tensor:
    x = keras.layers.DepthwiseConv2D(
        3, padding="same", dilation_rate=rate, use_bias=False, name=f"{name}.depthwise"
    )(x)
    return _conv(x, channels, 1, name)


def _classify(features: tf.Tensor, classes: int) -> tf.Tensor:
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    return keras.layers.Conv2D(classes, 1, kernel_initializer=initializer, name="pixel_classifier")(
        features
    )
