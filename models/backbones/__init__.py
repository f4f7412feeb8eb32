"""The built-in backbones, and the base class of the models that are built on one."""

from muster.models.backbones import applications, keras_hub, resnet, timm, vit

__all__ = ["applications", "keras_hub", "resnet", "timm", "vit"]
