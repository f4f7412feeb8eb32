"""Builds a backbone, freezes its layers, and attaches its pretrained weights to a model."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from muster import ConfigError, Features, from_keras3, keras, register, tf
from muster.models.blocks import IMAGENET_MEAN, IMAGENET_STD, resize_features, standardise_images
from muster.models.pretrained import describe_origin, timm_weights
from muster.models.resnet import Pyramid

Name = Annotated[str, register.choice("backbone")]
Level = Annotated[int, Ge(0), Le(5)]

_TOP_LEVEL = 5  # A neck makes the coarser ones itself.

log = logging.getLogger("muster")


def standardise_for(name: str, pixels: tf.Tensor) -> tf.Tensor:
    """Normalises pixels from 0 to 255 as the backbone expects."""
    options = register.part("backbone", name).options
    mean, std = options.get("mean", IMAGENET_MEAN), options.get("std", IMAGENET_STD)
    return standardise_images(pixels, *(np.broadcast_to(x, 3).tolist() for x in (mean, std)))


def build_backbone(
    name: str,
    inputs: tf.Tensor,
    images: tf.Tensor,
    frozen_level: int,
    frozen_batch_norm: bool,
    levels: range = range(0),
) -> Pyramid:
    """Returns the backbone's feature pyramid for standardised `images`, derived from `inputs`.

    If it gives its maps by stride, they are resampled to the `levels` that a neck needs.
    """
    features = register.lookup("backbone", name)(images)
    if not isinstance(features, Mapping | Features):
        features = _call_keras3(name, features, images)
    pyramid: Pyramid = dict(features) if isinstance(features, Mapping) else {}
    if isinstance(features, Features):
        for stride, x in features.by_stride.items():
            if x.shape.rank != 4 or abs(x.shape[1] - images.shape[1] / stride) > 2.5:
                raise ConfigError(
                    f"model.backbone={name}: a map of the shape {x.shape} does not have the stride "
                    f"{stride} in images of {images.shape}."
                )
        pyramid = {round(math.log2(s)): x for s, x in sorted(features.by_stride.items())}
    if frozen_level:
        if (level := min(frozen_level, max(pyramid))) not in pyramid:
            raise ConfigError(f"model.frozen_level={frozen_level}: {name} has no such level.")
        keras.Model(inputs, pyramid[level]).trainable = False
    if frozen_batch_norm:
        layers = keras.Model(inputs, pyramid[max(pyramid)]).submodules
        if not (norms := [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]):
            log.warning("model.frozen_batch_norm=true: %s has no batch norm to freeze.", name)
        for layer in norms:
            layer.trainable = False
    if isinstance(features, Mapping) or not levels:
        return pyramid
    resampled = {}
    for level in range(levels[0], min(levels[-1], _TOP_LEVEL) + 1):
        nearest = min(pyramid, key=lambda other: (abs(other - level), -other))
        size = [math.ceil(side / 2**level) for side in images.shape[1:3]]
        resampled[level] = resize_features(pyramid[nearest], size, f"backbone/level{level}")
    return resampled


def attach_pretrained_weights(model: keras.Model, name: str, source: str | None) -> None:
    """Gives the model `pretrained_weights`, so that a new run starts from `source`."""
    if source is None:
        return
    model.pretrained_origin = partial(describe_origin, source)
    if load_weights := register.part("backbone", name).options.get("load_weights"):
        model.pretrained_weights = partial(load_weights, source, model)
    elif source == "imagenet" or source.endswith(".h5"):
        raise ConfigError(f"model.pretrained={source} is for the keras_* backbones, not {name}.")
    else:
        model.pretrained_weights = partial(timm_weights, source)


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
