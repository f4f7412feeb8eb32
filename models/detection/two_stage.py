"""Mask R-CNN and Panoptic FPN. The task samples RoIs between stages, so each is a sub-model."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

from muster import DataSpec, Facts, keras, register, tf
from muster.bounds import Natural, Positive, PositiveInt
from muster.data.structures.masks import SEMANTIC_OFFSET, stuff_classes, thing_classes
from muster.models.backbones.resnet import Pyramid
from muster.models.detection.base import ClassAxes, Detector, HasAnchors, MinLevel
from muster.models.semantic import check_groups, sum_levels

log = logging.getLogger("muster")


class TwoStageModel(HasAnchors, Protocol):
    """What the instance and panoptic tasks use of a Keras model."""

    dense: keras.Model  # from images to the feature `pyramid` and the RPN's `scores` and `boxes`
    box_head: keras.Model  # from RoI features to `scores` and `boxes`
    mask_head: keras.Model  # from RoI features and a one-hot class to logits, if `task.masks`
    blueprint: MaskRCNN  # the model's settings


@register.model(name="mask_rcnn")
@dataclass(frozen=True, kw_only=True)
class MaskRCNN(Detector):
    """Mask R-CNN, a two-stage detector. The defaults are small; the presets are pretrained.

    Args:
        proposals: Proposals per image that the region proposal network (RPN) keeps after NMS.
        proposal_candidates: The RPN's pre-NMS top-k per pyramid level, in training.
        eval_proposal_candidates: The RPN's pre-NMS top-k per pyramid level, in evaluation.
        rois: Regions of interest (RoIs) sampled per image to train the box and mask heads.
        box_crop: RoIAlign's output size for the box head.
        box_units: The number of units in each of the box head's two dense layers.
        mask_crop: RoIAlign's output size for the mask head, whose masks are twice as large.
        mask_depth: The number of convolutions in the mask head.
        mask_channels: The number of channels in the mask head.
    """

    min_level: MinLevel = 2
    anchor_scale: Positive = 6.0
    anchor_octaves: PositiveInt = 1
    proposals: PositiveInt = 64
    proposal_candidates: PositiveInt = 256
    eval_proposal_candidates: PositiveInt = 256
    rois: PositiveInt = 48
    box_crop: PositiveInt = 7
    box_units: PositiveInt = 256
    mask_crop: PositiveInt = 14
    mask_depth: Natural = 2
    mask_channels: PositiveInt = 24

    def build(self) -> keras.Model:
        images, pyramid = self.build_pyramid()
        classes = max(len(thing_classes(self.spec)), 1)
        stages = {"dense": (images, self._dense(pyramid)), "box_head": self._box_head(classes)}
        if Facts.of(self.spec).masks is not False:
            stages["mask_head"] = self._mask_head(classes)
        else:  # Only a warning, since the presets set these too.
            for name in ("mask_crop", "mask_depth", "mask_channels"):
                if getattr(self, name) != getattr(MaskRCNN, name):
                    log.warning("model.%s has no effect with task.masks=false.", name)
        inputs, outputs = (tf.nest.flatten(ends) for ends in zip(*stages.values(), strict=True))
        model = keras.Model(inputs, outputs, name="mask_rcnn")
        for name, ends in stages.items():  # These are the attributes of `TwoStageModel`.
            setattr(model, name, keras.Model(*ends, name=name))
        model.blueprint = self
        return self.attach_anchors_and_weights(model)

    def name_class_outputs(self, spec: DataSpec) -> ClassAxes:
        things = thing_classes(spec) or ("",)
        return {
            "^box_head/scores/": (-1, [None, *things]),
            "^box_head/boxes/": (-1, list(product(things, range(4)))),
            "^mask_head/class_": (0, things),
            "^semantic/output/": (-1, [*range(SEMANTIC_OFFSET), *stuff_classes(spec)]),
        }

    def _dense(self, pyramid: Pyramid) -> dict[str, Any]:
        conv = _conv(self.channels, 3, "rpn/conv", "relu")
        maps = {level: conv(x) for level, x in pyramid.items()}

        def rpn(values: int, name: str) -> tf.Tensor:
            return self.per_anchor_output(maps, values, lambda width: _conv(width, 1, name), name)

        return {"pyramid": pyramid, "scores": rpn(1, "rpn/scores"), "boxes": rpn(4, "rpn/boxes")}

    def _box_head(self, classes: int) -> tuple[Any, Any]:
        """The first logit is the background's. Box deltas are predicted for each class."""
        crops = keras.Input((self.box_crop, self.box_crop, self.channels), name="box_crops")
        x = keras.layers.Flatten(name="box_head/flat")(crops)
        for number in range(2):
            x = keras.layers.Dense(self.box_units, "relu", name=f"box_head/dense{number}")(x)
        boxes = keras.layers.Reshape((classes, 4), name="box_head/per_class")
        return crops, {
            "scores": _linear(classes + 1, 0.01, "box_head/scores")(x),
            "boxes": boxes(_linear(4 * classes, 0.001, "box_head/boxes")(x)),
        }

    def _mask_head(self, classes: int) -> tuple[Any, Any]:
        """Predicts the mask of only one class, which is a one-hot input."""
        x = crops = keras.Input((self.mask_crop, self.mask_crop, self.channels), name="mask_crops")
        label = keras.Input((classes,), name="mask_class")
        for number in range(self.mask_depth):
            x = _conv(self.mask_channels, 3, f"mask_head/conv{number}", "relu")(x)
        x = keras.layers.Conv2DTranspose(
            self.mask_channels, 2, 2, activation="relu", name="mask_head/double"
        )(x)
        kernel = _linear(self.mask_channels, 0.01, "mask_head/class_kernel", bias=False)(label)
        bias = _linear(1, 0.01, "mask_head/class_offset", bias=False)(label)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def logits(parts: list[tf.Tensor]) -> tf.Tensor:
            return tf.einsum("nhwc,nc->nhw", parts[0], parts[1]) + parts[2][..., None]

        output = keras.layers.Lambda(logits, name="mask_head/logits")
        return [crops, label], output([x, kernel, bias])


@register.model(name="panoptic_fpn")
@dataclass(frozen=True, kw_only=True)
class PanopticFPN(MaskRCNN):
    """Panoptic FPN: Mask R-CNN with a semantic head. The presets are larger and pretrained.

    Args:
        semantic_channels: The number of channels in the semantic head.
        semantic_groups: The number of groups in its group normalisation.
    """

    semantic_channels: PositiveInt = 24
    semantic_groups: PositiveInt = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_groups(self.semantic_channels, self.semantic_groups)

    def _dense(self, pyramid: Pyramid) -> dict[str, Any]:
        total = sum_levels(pyramid, self.semantic_channels, self.semantic_groups)
        output = _conv(SEMANTIC_OFFSET + len(stuff_classes(self.spec)), 1, "semantic/output")
        return super()._dense(pyramid) | {"semantic": output(total)}


def _conv(filters: int, kernel: int, name: str, activation: str | None = None) -> Any:
    """A layer without an activation is an output, and its weights start near zero."""
    init = "he_normal" if activation else keras.initializers.RandomNormal(stddev=0.01)
    return keras.layers.Conv2D(
        filters, kernel, padding="same", activation=activation, kernel_initializer=init, name=name
    )


def _linear(units: int, stddev: float, name: str, bias: bool = True) -> keras.layers.Layer:
    init = keras.initializers.RandomNormal(stddev=stddev)
    return keras.layers.Dense(units, use_bias=bias, kernel_initializer=init, name=name)
