"""The base class of the models on a backbone: its weights, and the ways to fine-tune it."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Gt, Le

from muster import ConfigError, keras, register, tf
from muster.bounds import Positive, PositiveInt
from muster.models.backbones import lora
from muster.models.backbones.features import TOP_LEVEL, Extracted, extract
from muster.models.blocks import IMAGENET_MEAN, IMAGENET_STD, standardise_images
from muster.models.builder import ModelBuilder
from muster.models.pretrained import Source, configs, conversion, describe_origin, hub
from muster.models.pretrained.conversion import Arrays

Name = Annotated[str, register.choice("backbone")]
Level = Annotated[int, Ge(0), Le(TOP_LEVEL)]

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Trunk:
    """A backbone within a model that is being built."""

    inputs: tf.Tensor
    features: Extracted

    def up_to(self, outputs: Any = None) -> keras.Model:
        """Returns the part that computes these outputs, by default all of it."""
        return keras.Model(self.inputs, self.features.ends if outputs is None else outputs)


@dataclass(frozen=True, kw_only=True)
class BackboneModel(ModelBuilder):
    """The settings of every model on a backbone.

    Args:
        backbone: The feature extractor. See `muster list backbone`.
        pretrained: Weights to start from: a name on the Hugging Face hub, or a safetensors file.
            With `hf://` before the name, its config also chooses the backbone and the
            preprocessing. For a `keras_*` backbone, `imagenet` or an .h5 file.
        pixel_mean: What is subtracted from each channel of 0 to 255. Null takes the backbone's.
        pixel_std: What each channel is then divided by. Null takes the backbone's.
        frozen_level: Freezes the backbone up to this level: 1 is the stem, and 5 is all of it.
            In a transformer, each level after the first is a quarter of the blocks.
        frozen_batch_norm: Freezes the backbone's batch norm layers, which suits small batches.
        backbone_lr_scale: Learning rate multiplier for the backbone's own weights.
        layer_decay: Layer-wise learning rate decay: each block or stage of the backbone learns at
            this fraction of the next one's rate.
        lora_rank: LoRA: freezes the backbone, and trains adapters of this rank on its dense layers
            above `frozen_level`. An export has them merged in.
    """

    backbone: Name = "resnet10_slim"
    pretrained: Source | None = None
    pixel_mean: tuple[float, float, float] | None = None
    pixel_std: tuple[Positive, Positive, Positive] | None = None
    frozen_level: Level = 0
    frozen_batch_norm: bool = False
    backbone_lr_scale: Positive = 1.0
    layer_decay: Annotated[float, Gt(0), Le(1)] = 1.0
    lora_rank: PositiveInt | None = None

    @classmethod
    def imply_settings(cls, given: dict[str, Any]) -> configs.Settings:
        """Returns the settings that an `hf://` name among the given ones stands for."""
        if str(given.get("model.backbone")).startswith(hub.SCHEME):
            source = given.pop("model.backbone")
        elif not (source := str(given.get("model.pretrained"))).startswith(hub.SCHEME):
            return {}
        return {"model.pretrained": source, **cls.describe_source(source)}

    @classmethod
    def describe_source(cls, source: str) -> configs.Settings:
        return configs.describe_network(source)

    @property
    def backbone_name(self) -> str:
        """An EfficientNet needs PyTorch's padding for timm's weights."""
        is_keras = self.pretrained in (None, "imagenet") or str(self.pretrained).endswith(".h5")
        is_trunk = re.fullmatch(r"efficientnet_b\d", self.backbone)
        return f"timm_{self.backbone}" if is_trunk and not is_keras else self.backbone

    def standardise(self, pixels: tf.Tensor) -> tf.Tensor:
        """Normalises pixels from 0 to 255 as the backbone expects."""
        options = register.part("backbone", self.backbone_name).options
        mean = self.pixel_mean or options.get("mean", IMAGENET_MEAN)
        std = self.pixel_std or options.get("std", IMAGENET_STD)
        return standardise_images(pixels, *(np.broadcast_to(x, 3).tolist() for x in (mean, std)))

    def build_trunk(self, inputs: tf.Tensor, images: tf.Tensor) -> Trunk:
        """Applies the backbone to standardised `images`, derived from `inputs`, and freezes it."""
        trunk = Trunk(inputs, extract(self.backbone_name, images))
        if self.frozen_level:
            trunk.up_to(self._find_frozen_end(trunk.features)).trainable = False
        if self.frozen_batch_norm:
            layers = trunk.up_to().submodules
            if not (norms := [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]):
                message = "model.frozen_batch_norm=true: %s has no batch norm to freeze."
                log.warning(message, self.backbone)
            for layer in norms:
                layer.trainable = False
        return trunk

    def finish(self, model: keras.Model, trunk: Trunk) -> keras.Model:
        """Gives the model its adapters, its learning rate multipliers and its starting weights."""
        backbone, used = trunk.up_to(), set(map(id, model.weights))
        if self.lora_rank:
            layers = [x for x in backbone.submodules if _is_linear(x) and id(x.kernel) in used]
            if not (layers := [layer for layer in layers if layer.trainable]):
                raise ConfigError(
                    f"model.lora_rank={self.lora_rank}: {self.backbone} has no dense layer that is "
                    "not frozen. LoRA suits a transformer or a ConvNeXt."
                )
            backbone.trainable = False
            lora.add_adapters(model, layers, self.lora_rank)
        if self.layer_decay < 1 and not backbone.trainable_weights:
            raise ConfigError(f"model.layer_decay={self.layer_decay}: the backbone is frozen.")
        scales = self._list_lr_scales(trunk, backbone)
        model.lr_scale = lambda: scales
        if self.pretrained:
            shapes = {_name(x): x.shape for x in backbone.weights if id(x) in used}
            model.pretrained_origin = partial(describe_origin, self.pretrained)
            model.pretrained_weights = partial(self._load, model, self.pretrained, shapes)
            if not self._load_weights and (
                self.pretrained == "imagenet" or self.pretrained.endswith(".h5")
            ):
                raise ConfigError(
                    f"model.pretrained={self.pretrained} is for the keras_* backbones, not "
                    f"{self.backbone}."
                )
        return model

    def fit_heads(self, model: keras.Model, arrays: Arrays, source: str) -> Arrays:
        """Returns published weights, with those beyond the backbone adapted to the classes."""
        return arrays

    @property
    def _load_weights(self) -> Any:
        return register.part("backbone", self.backbone_name).options.get("load_weights")

    def _load(self, model: keras.Model, source: str, shapes: Mapping[str, Any]) -> Arrays:
        load = self._load_weights or (lambda source, _: conversion.timm_weights(source))
        arrays = dict(load(source, model))
        # A user's backbone may add layers of its own to a published network.
        if register.part("backbone", self.backbone_name).target.__module__.startswith("muster."):
            learned = {k: v for k, v in shapes.items() if "/normalization" not in k}
            conversion.check_complete(learned, arrays, source, f"model.backbone={self.backbone}")
        return self.fit_heads(model, arrays, source)

    def _find_frozen_end(self, features: Extracted) -> Any:
        if self.frozen_level == TOP_LEVEL:
            return features.ends
        if len(features.pyramid) == 1 and features.blocks[1:]:
            share = (self.frozen_level - 1) / (TOP_LEVEL - 1)
            return features.blocks[int(share * (len(features.blocks) - 1))]
        if (level := min(self.frozen_level, max(features.pyramid))) not in features.pyramid:
            raise ConfigError(
                f"model.frozen_level={self.frozen_level}: {self.backbone} has no such level."
            )
        return features.pyramid[level]

    def _list_lr_scales(self, trunk: Trunk, backbone: keras.Model) -> dict[str, float]:
        """The first pattern that matches a variable counts."""
        blocks = trunk.features.blocks if self.layer_decay < 1 else ()
        parts = [*(trunk.up_to(block).weights for block in blocks), backbone.weights]
        scales: dict[str, float] = {}
        for index, weights in enumerate(parts):
            scale = self.backbone_lr_scale * self.layer_decay ** (len(blocks) - index)
            if scale != 1:
                scales.setdefault(_match_exactly(weights), scale)
        return scales


def _name(variable: tf.Variable) -> str:
    return str(variable.name.rpartition(":")[0])


def _match_exactly(variables: Sequence[tf.Variable]) -> str:
    return f"^({'|'.join(re.escape(_name(variable)) for variable in variables)})$"


def _is_linear(layer: keras.layers.Layer) -> bool:
    return isinstance(layer, keras.layers.Dense) and layer.activation is keras.activations.linear
