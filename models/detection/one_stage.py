"""RetinaNet and EfficientDet, which have a classification head and a box regression head."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from muster import DataSpec, keras, register, tf
from muster.bounds import Natural
from muster.data.structures.masks import thing_classes
from muster.models.backbones.resnet import Pyramid
from muster.models.blocks import separable_conv
from muster.models.detection.base import (
    PRIOR_LOGIT,
    ClassAxes,
    Detector,
    Neck,
    apply_tower,
    head_conv,
)


@register.model(name="retinanet")
@dataclass(frozen=True, kw_only=True)
class RetinaNet(Detector):
    """RetinaNet, a one-stage detector. The defaults are small; the presets are pretrained.

    Args:
        head_depth: The number of hidden convolutions in each head.
    """

    activation: ClassVar[str] = "relu"

    head_depth: Natural = 1

    def build(self) -> keras.Model:
        images, pyramid = self.build_pyramid()
        scores = self._head(pyramid, len(thing_classes(self.spec)), PRIOR_LOGIT, "class_head")
        outputs = {"scores": scores, "boxes": self._head(pyramid, 4, 0.0, "box_head")}
        model = keras.Model(images, outputs, name=type(self).__name__.lower())
        return self.attach_anchors_and_weights(model)

    def name_class_outputs(self, spec: DataSpec) -> ClassAxes:
        anchors = range(self.anchor_octaves * len(self.anchor_ratios))
        outputs = list(product(anchors, thing_classes(spec)))
        return {r"^class_head/output/(pointwise_kernel|kernel|bias)$": (-1, outputs)}

    def _head(self, pyramid: Pyramid, values: int, bias: float, name: str) -> tf.Tensor:
        convs = [self._conv(self.channels, None, f"{name}/conv{i}") for i in range(self.head_depth)]
        maps = apply_tower(pyramid, convs, self.activation, name)
        return self.per_anchor_output(
            maps, values, lambda width: self._conv(width, bias, f"{name}/output"), name
        )

    def _conv(self, channels: int, bias: float | None, name: str) -> keras.layers.Layer:
        return head_conv(channels, bias, name)


@register.model(name="efficientdet", defaults={"trainer.steps": 1200})
@dataclass(frozen=True, kw_only=True)
class EfficientDet(RetinaNet):
    """EfficientDet, a one-stage detector with a BiFPN. The presets go from D0 to D7."""

    activation: ClassVar[str] = "swish"

    neck: Neck = "bifpn"

    def _conv(self, channels: int, bias: float | None, name: str) -> keras.layers.Layer:
        return separable_conv(channels, name, bias or 0.0)
