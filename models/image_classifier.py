"""A classifier on any backbone, and its presets with published weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from muster import ConfigError, Facts, keras, register
from muster.bounds import Decay
from muster.models.backbones.base import BackboneModel
from muster.models.builder import register_preset
from muster.models.classifiers import build_head, image_input
from muster.models.pretrained import configs, conversion
from muster.models.pretrained.conversion import Arrays

_MIN_SIDE = 32  # A backbone halves its input five times.


@register.model(defaults={"trainer.steps": 300, "trainer.batch_size": 16, "trainer.log_every": 25})
@dataclass(frozen=True, kw_only=True)
class ImageClassifier(BackboneModel):
    """Any backbone, its pooled features and a dense layer. The presets are pretrained.

    Args:
        dropout: Dropout rate before the output layer.
        linear_probe: Trains only the output layer, without the default augmentation. Unless you
            ask for some, each image's features are computed once.
    """

    dropout: Decay = 0.0
    linear_probe: bool = False

    @classmethod
    def imply_settings(cls, given: dict[str, Any]) -> configs.Settings:
        is_probe = given.get("model.linear_probe") is True
        return super().imply_settings(given) | ({"task.augment": False} if is_probe else {})

    @classmethod
    def describe_source(cls, source: str) -> configs.Settings:
        return super().describe_source(source) | configs.describe_evaluation(source)

    def build(self) -> keras.Model:
        spec = self.spec
        inputs, x = image_input(spec, "image_classifier", self.standardise)
        for name in ("pretrained", "pixel_mean", "pixel_std"):
            if getattr(self, name) and Facts.of(spec).pixels is False:
                raise ConfigError(f"model.{name}: this needs 8-bit images, and the data has none.")
        if (short := min(spec.input_shape[:2])) < _MIN_SIDE:
            height, width = (math.ceil(side * _MIN_SIDE / short) for side in spec.input_shape[:2])
            x = keras.layers.Resizing(height, width, name="enlarge")(x)
        trunk = self.build_trunk(inputs, x)
        if (pooled := trunk.features.pooled) is None:
            pooled = keras.layers.GlobalAveragePooling2D(name="pool")(trunk.features.ends[-1])
        head = build_head(len(spec.classes), self.dropout)
        model = keras.Model(inputs, head(pooled))
        if self.linear_probe:
            (extractor := trunk.up_to(pooled)).trainable = False
            model.apply_head = head
            model.extract_features = lambda images: extractor(images, training=False)
        return self.finish(model, trunk)

    def fit_heads(self, model: keras.Model, arrays: Arrays, source: str) -> Arrays:
        return conversion.fit_classifier(arrays, self.spec, source)


def _register(name: str, source: str, summary: str, crop: float = 0.875, **model: Any) -> None:
    """The preprocessing is that of the source's config, which is not read unless it is needed."""
    settings = {"backbone": name, "pretrained": source, **model}
    defaults = {f"model.{key}": value for key, value in settings.items()}
    defaults |= {"task.eval_crop": crop, "task.eval_interpolation": "bicubic"}
    register_preset(ImageClassifier, name, summary, defaults | {"data.image_size": 224})


_register(
    "vit_small",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "ViT-S/16, to fine-tune from ImageNet weights as a classifier.",
    crop=0.9,
    backbone_lr_scale=0.03,
)
_register(
    "dinov2_small",
    "facebook/dinov2-small",
    "DINOv2's ViT-S/14, to fine-tune or to probe as a classifier.",
    backbone_lr_scale=0.01,
)
_register(
    "convnext_tiny",
    "timm/convnext_tiny.fb_in22k_ft_in1k",
    "ConvNeXt-Tiny, to fine-tune from ImageNet weights as a classifier.",
    backbone_lr_scale=0.05,
)
_register(
    "efficientnet_b0",
    "timm/efficientnet_b0.ra_in1k",
    "EfficientNet-B0, to fine-tune from ImageNet weights as a classifier.",
    backbone="timm_efficientnet_b0",
    backbone_lr_scale=0.2,
)
_register(
    "mobilenetv3_large",
    "timm/mobilenetv3_large_100.ra_in1k",
    "MobileNetV3-Large, to fine-tune from ImageNet weights as a classifier.",
    backbone_lr_scale=0.2,
)
