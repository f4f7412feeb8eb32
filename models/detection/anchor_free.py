"""A one-stage detector that predicts, in each cell, the distances to an object's four sides."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from muster import DataSpec, keras, register, tf
from muster.bounds import Natural, NonNegative, PositiveInt
from muster.data.structures.masks import thing_classes
from muster.models.backbones.resnet import Pyramid
from muster.models.builder import register_preset
from muster.models.detection import base
from muster.tasks.detection.objectives.task_aligned import DISTANCES, TaskAlignedObjective


@register.model(defaults={"task.nms.iou": 0.6, "task.score_threshold": 0.01})
@dataclass(frozen=True, kw_only=True)
class AnchorFree(base.PyramidDetector):
    """An anchor-free detector, with TOOD's task-aligned assignment and GFL's losses.

    Args:
        head_depth: The number of hidden convolutions in each head.
        top_k: The most cells that are assigned to one object.
        box_weight: Weight of the GIoU loss.
        distribution_weight: Weight of the distribution focal loss (DFL).
    """

    head_depth: Natural = 1
    top_k: PositiveInt = 10
    box_weight: NonNegative = 2.0
    distribution_weight: NonNegative = 0.25

    @property
    def reach(self) -> float:
        return float(DISTANCES[-1])

    def build(self) -> keras.Model:
        images, pyramid = self.build_pyramid()
        classes = len(thing_classes(self.spec))
        # Boxes start a few strides wide, so that each object first draws the level of its size.
        sides = np.tile(-abs(DISTANCES - 2), 4).tolist()
        outputs = {
            "scores": self._head(pyramid, classes, base.PRIOR_LOGIT, "class_head"),
            "boxes": self._head(pyramid, len(sides), sides, "box_head"),
        }
        model = keras.Model(images, outputs, name="anchor_free")
        cells = base.anchor_boxes(self.spec.input_shape[:2], self.levels, 1, 1, [1])
        weights = {"box": self.box_weight, "distribution": self.distribution_weight}
        model.objective = TaskAlignedObjective(cells, self.top_k, weights)
        return self.finish(model, self.trunk)

    def name_class_outputs(self, spec: DataSpec) -> base.ClassAxes:
        return {r"^class_head/output/(kernel|bias)$": (-1, thing_classes(spec))}

    def _head(self, pyramid: Pyramid, values: int, bias: object, name: str) -> tf.Tensor:
        names = (f"{name}/conv{i}" for i in range(self.head_depth))
        convs = [base.head_conv(self.channels, None, conv) for conv in names]
        maps = base.apply_tower(pyramid, convs, "relu", name)
        output = base.head_conv(values, bias, f"{name}/output")
        return base.flatten_levels(maps, output, values, name)


register_preset(
    AnchorFree,
    "anchor_free_r18",
    "The anchor-free detector on ResNet-18, to fine-tune from ImageNet weights.",
    {
        "model.backbone": "resnet18",
        "model.pretrained": "timm/resnet18.a1_in1k",
        "model.frozen_level": 3,
        "model.frozen_batch_norm": True,
        "model.channels": 64,
        "model.head_depth": 2,
    },
)
