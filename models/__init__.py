"""The built-in models and backbones."""

from muster.models import resnet, retinanet

__all__ = ["resnet", "retinanet"]
