"""The base class of the models on an image backbone."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from muster import ConfigError, keras, register, tf
from muster.bounds import Positive
from muster.models.backbones.features import extract
from muster.models.backbones.fine_tuning import FineTunedModel, Trunk
from muster.models.blocks import IMAGENET_MEAN, IMAGENET_STD, standardise_images
from muster.models.pretrained import Source, configs, conversion, hub
from muster.models.pretrained.conversion import Arrays

Name = Annotated[str, register.choice("backbone")]

log = logging.getLogger("muster")


@dataclass(frozen=True, kw_only=True)
class BackboneModel(FineTunedModel):
    """The settings of every model on a backbone.

    Args:
        backbone: The feature extractor. See `muster list backbone`.
        pretrained: Weights to start from: a name on the Hugging Face hub, or a safetensors file.
            With `hf://` before the name, its config also chooses the backbone and the
            preprocessing. For a `keras_*` backbone, `imagenet` or an .h5 file.
        pixel_mean: What is subtracted from each channel of 0 to 255. Null takes the backbone's.
        pixel_std: What each channel is then divided by. Null takes the backbone's.
        frozen_batch_norm: Freezes the backbone's batch norm layers, which suits small batches.
    """

    backbone: Name = "resnet10_slim"
    pretrained: Source | None = None
    pixel_mean: tuple[float, float, float] | None = None
    pixel_std: tuple[Positive, Positive, Positive] | None = None
    frozen_batch_norm: bool = False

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
        self.freeze(trunk)
        if self.frozen_batch_norm:
            layers = trunk.up_to().submodules
            if not (norms := [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]):
                message = "model.frozen_batch_norm=true: %s has no batch norm to freeze."
                log.warning(message, self.backbone)
            for layer in norms:
                layer.trainable = False
        return trunk

    @property
    def network_name(self) -> str:
        return self.backbone

    def finish(self, model: keras.Model, trunk: Trunk) -> keras.Model:
        is_for_keras = self.pretrained == "imagenet" or str(self.pretrained).endswith(".h5")
        if is_for_keras and not self._own_loader:
            raise ConfigError(
                f"model.pretrained={self.pretrained} is for the keras_* backbones, not "
                f"{self.backbone}."
            )
        return super().finish(model, trunk)

    def fit_heads(self, model: keras.Model, arrays: Arrays, source: str) -> Arrays:
        """Returns published weights, with those beyond the backbone adapted to the classes."""
        return arrays

    @property
    def _own_loader(self) -> Any:
        return register.part("backbone", self.backbone_name).options.get("load_weights")

    def load_weights(self, model: keras.Model, source: str, shapes: Mapping[str, Any]) -> Arrays:
        load = self._own_loader or (lambda source, _: conversion.timm_weights(source))
        arrays = dict(load(source, model))
        # A user's backbone may add layers of its own to a published network.
        if register.part("backbone", self.backbone_name).target.__module__.startswith("muster."):
            learned = {k: v for k, v in shapes.items() if "/normalization" not in k}
            conversion.check_complete(learned, arrays, source, f"model.backbone={self.backbone}")
        return self.fit_heads(model, arrays, source)
