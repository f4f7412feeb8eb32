"""Object detectors: RetinaNet, EfficientDet, an anchor-free one, DETR, and the two-stage ones."""

from muster.models.detection import anchor_free, detr, one_stage, two_stage

__all__ = ["anchor_free", "detr", "one_stage", "two_stage"]
