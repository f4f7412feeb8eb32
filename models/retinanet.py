"""RetinaNet: a backbone, a feature pyramid, and two heads that all levels share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from annotated_types import Ge, Le, MinLen

from muster.contracts import ConfigError, DataSpec, keras, tf
from muster.contracts.bounds import Natural, Positive, PositiveInt
from muster.models import backbones
from muster.models.anchors import anchor_boxes
from muster.models.blocks import batch_norm, standardised
from muster.models.fpn import fpn
from muster.models.pretrained import Source
from muster.models.resnet import Pyramid
from muster.registry import register


@register.model
def retinanet(
    spec: DataSpec,
    /,
    *,
    backbone: backbones.Name = "resnet10_slim",
    pretrained: Source | None = None,
    frozen_level: backbones.Level = 0,
    frozen_batch_norm: bool = False,
    channels: PositiveInt = 48,
    head_depth: Natural = 1,
    min_level: Annotated[int, Ge(2), Le(5)] = 3,
    max_level: Annotated[int, Ge(2), Le(9)] | Literal["auto"] = "auto",
    anchor_scale: Positive = 2.5,
    anchor_octaves: PositiveInt = 3,
    anchor_ratios: Annotated[Sequence[Positive], MinLen(1)] = (0.5, 1.0, 2.0),
) -> keras.Model:
    """A one-stage detector. These defaults are small; the presets are larger and pretrained.

    Args:
        backbone: See `muster list backbone`.
        pretrained: For a ResNet, timm's weights: a name on the Hugging Face hub, or a safetensors
            file. For a Keras application, `imagenet` or an .h5 file.
        frozen_level: Freezes the backbone up to this level: 1 is the stem, and 5 all of it.
        frozen_batch_norm: Freezes the backbone's batch norms, which small batches would spoil.
        channels: Width of the pyramid and the heads.
        head_depth: Convolutions in each head, before its output.
        min_level: The finest level, whose stride is 2 to this power.
        max_level: The coarsest. `auto` is the first whose anchors span the image, up to 7.
        anchor_scale: Side of a level's smallest anchor, in strides.
        anchor_octaves: Anchor sizes on each level.
        anchor_ratios: Anchor widths over heights.
    """
    if len(spec.input_shape) != 3 or not spec.classes:
        raise ConfigError(f"model=retinanet needs images and classes, but the data is {spec}.")
    size = spec.input_shape[:2]
    if max_level == "auto":
        largest = anchor_scale * 2 ** (1 - 1 / anchor_octaves)
        max_level = max(min(math.ceil(math.log2(max(size) / largest)), 7), min_level)
    if max_level < min_level:
        raise ConfigError(f"model.max_level={max_level} is below model.min_level={min_level}.")
    levels = range(min_level, max_level + 1)

    images = keras.Input(spec.input_shape, name="images")
    features = backbones.features(
        backbone, images, standardised(images), frozen_level, frozen_batch_norm
    )
    for level in range(min_level, min(max(features), max_level) + 1):
        expected = [math.ceil(side / 2**level) for side in size]
        if level not in features or features[level].shape[1:3] != expected:
            raise ConfigError(
                f"model.backbone={backbone} has no map of {expected} cells at level {level}. It "
                "may need an image size that divides by 32, or not pad as a detector needs."
            )
    pyramid = fpn(features, levels, channels)
    per_cell = anchor_octaves * len(anchor_ratios)
    outputs = {
        # Starting every score at 0.01 keeps the many background anchors from swamping step 1.
        "scores": _head(
            pyramid, head_depth, per_cell, len(spec.classes), -math.log(99), "class_head"
        ),
        "boxes": _head(pyramid, head_depth, per_cell, 4, 0.0, "box_head"),
    }
    model = keras.Model(images, outputs, name="retinanet")
    model.anchors = anchor_boxes(size, levels, anchor_scale, anchor_octaves, anchor_ratios)
    backbones.offer_weights(model, backbone, pretrained, spec.input_shape)
    return model


def _head(
    pyramid: Pyramid, depth: int, per_cell: int, values: int, bias: float, name: str
) -> tf.Tensor:
    """`values` numbers for each anchor. Levels share the convolutions, not the batch norms."""

    def conv(channels: int, label: str, bias: float | None) -> keras.layers.Layer:
        return keras.layers.Conv2D(
            channels,
            3,
            padding="same",
            use_bias=bias is not None,
            kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
            bias_initializer=keras.initializers.Constant(bias or 0.0),
            name=f"{name}/{label}",
        )

    channels = pyramid[min(pyramid)].shape[-1]
    hidden = [conv(channels, f"conv{number}", None) for number in range(depth)]
    output = conv(per_cell * values, "output", bias)
    flat = []
    for level, x in pyramid.items():
        for number, layer in enumerate(hidden):
            x = batch_norm(f"{name}/bn{number}.level{level}")(layer(x))
            x = keras.layers.ReLU(name=f"{name}/act{number}.level{level}")(x)
        anchors = x.shape[1] * x.shape[2] * per_cell
        flat.append(keras.layers.Reshape((anchors, values), name=f"{name}/flat{level}")(output(x)))
    return keras.layers.Concatenate(axis=1, name=f"{name}/all")(flat) if len(flat) > 1 else flat[0]
