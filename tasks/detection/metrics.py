"""COCO's twelve detection metrics (mAP and average recall), and the AP of each class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from muster import DataSpec, Example, Examples, HostMetric
from muster.data.structures.boxes import GroundTruth
from muster.data.structures.masks import area, thing_classes
from muster.per_example import DetectedObjects, Predictions, Statistic
from muster.tasks.detection import matching

_SIZES = ("small", "medium", "large")
_AP_METRICS = ("AP", "AP50", "AP75", *(f"AP_{size}" for size in _SIZES))
COCO_METRICS = (*_AP_METRICS, "AR1", "AR10", "AR100", *(f"AR_{size}" for size in _SIZES))

# COCO evaluation ignores an object outside its area ranges, and the detections that match it.
# That is exactly how Pascal VOC treats a difficult object.
_IGNORED_AREA = 1e12

FINAL = "final"
"""The key of an image's `Detections` among the predictions, if an export has made them."""

Detections = Mapping[str, Any]
"""One image's `boxes`, `scores` and `labels`, sorted by score, and optionally `masks` as RLE."""


def strip_padding(prediction: Mapping[str, np.ndarray]) -> Detections:
    """Returns the valid detections in one image's row of `nms.multiclass_nms`."""
    return {name: prediction[name][: prediction["count"]] for name in ("boxes", "scores", "labels")}


class BoxAP(HostMetric):
    """Box mAP, in the coordinates of the original images.

    Args:
        max_detections: Per image. If this is above COCO's 100, all of them count.
        finalize: Converts one image's row of predictions to detections.
    """

    def __init__(
        self, max_detections: int = 100, finalize: Callable[[Any], Detections] = strip_padding
    ) -> None:
        self._max_detections, self._finalize = max_detections, finalize

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._examples = examples
        self._boxes = CocoEvaluator(thing_classes(spec), self._max_detections, "bbox")

    def update(self, labels: np.ndarray, predictions: Mapping[str, np.ndarray]) -> None:
        for row, index in enumerate(labels.tolist()):  # The labels are the examples' indices.
            own: Any = {name: rows[row] for name, rows in predictions.items()}
            detections = own[FINAL] if FINAL in own else self._finalize(own)
            self.add_image(index, self._examples[index], detections)

    def add_image(self, index: int, example: Example, detections: Detections) -> None:
        self._boxes.add_image(index, GroundTruth.of(example), detections)

    def result(self) -> dict[str, float | None]:
        return self._boxes.result()

    def per_example_statistics(self) -> list[Statistic]:
        return self._boxes.to_statistics()

    def per_example_predictions(self) -> list[Predictions]:
        return self._boxes.to_predictions()


class CocoEvaluator:
    """Matches each image as it arrives, by box IoU (`bbox`) or mask IoU (`segm`)."""

    def __init__(self, classes: Sequence[str], max_detections: int, iou_type: str) -> None:
        import hotcoco

        self._classes, self._max_dets = classes, sorted({1, 10, 100, max(max_detections, 100)})
        params = hotcoco.Params(iou_type)
        params.max_dets = self._max_dets
        categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
        self._stream = hotcoco.StreamingEval(categories, iou_type, params=params)
        self._result: dict[str, float | None] | None = None
        self._images: list[matching.Image] = []
        self._overlaps: list[DetectedObjects] = []

    def add_image(
        self,
        index: int,
        truth: GroundTruth,
        detections: Detections,
        true_masks: Sequence[Any] | None = None,
        size: tuple[int, int] = (0, 0),
    ) -> None:
        """Matches one image. Only `segm` needs `true_masks` and the image's `size`."""
        areas = np.where(truth.difficult, _IGNORED_AREA, truth.area)
        boxes = to_xywh(truth.boxes).tolist()
        annotations: list[dict[str, Any]] = [
            {"bbox": boxes[i], "area": float(areas[i]), "iscrowd": int(truth.crowd[i])}
            | {"id": i + 1, "image_id": index + 1, "category_id": int(truth.labels[i]) + 1}
            | ({} if true_masks is None else {"segmentation": true_masks[i]})
            for i in np.flatnonzero(truth.labels < len(self._classes)).tolist()
        ]
        # COCO takes a detection's area from its box if it has one, so `segm` must pass no box.
        key = "bbox" if true_masks is None else "segmentation"
        shapes = to_xywh(detections["boxes"]).tolist() if key == "bbox" else detections["masks"]
        rows = zip(detections["labels"], detections["scores"], shapes, strict=True)
        results = [
            {"image_id": index + 1, "category_id": int(label) + 1, "score": float(score), key: x}
            for label, score, x in rows
        ]
        image = {"id": index + 1, "height": size[0], "width": size[1]}
        self._stream.update([image], annotations, results)
        pairs, ious = _find_overlaps(annotations, key, shapes, detections)
        self._images.append(pairs)
        both = detections["boxes"], truth.boxes[truth.labels < len(self._classes)]
        compared = "boxes" if key == "bbox" else "masks"
        self._overlaps.append(matching.describe_overlaps(pairs, ious, *both, compared))

    def to_predictions(self) -> list[Predictions]:
        is_empty = not (self._classes and self._images)
        return [] if is_empty else [matching.to_predictions(self._images, self._overlaps)]

    def to_statistics(self, prefix: str = "") -> list[Statistic]:
        if not (self._classes and self._images):
            return []
        return matching.to_statistics(self._images, self._classes, self._max_dets, prefix)

    def result(self) -> dict[str, float | None]:
        """Returns the metrics by name. No image can be added afterwards."""
        if self._result is None:
            self._result = self._summarize() if self._classes else dict.fromkeys(COCO_METRICS)
        return self._result

    def _summarize(self) -> dict[str, float | None]:
        evaluation = self._stream.finalize()
        evaluation.accumulate()
        curves: Any = evaluation.eval  # [IoU threshold, (recall level), class, area, max_dets]
        precision, recall = np.asarray(curves["precision"]), np.asarray(curves["recall"])
        overall = precision[..., 0, -1]
        slices = {"AP": overall, "AP50": overall[0], "AP75": overall[5]}
        slices |= {f"AP_{name}": precision[..., area, -1] for area, name in enumerate(_SIZES, 1)}
        slices |= {f"AR{count}": recall[..., 0, i] for i, count in enumerate(self._max_dets)}
        slices |= {f"AR_{name}": recall[..., area, -1] for area, name in enumerate(_SIZES, 1)}
        slices |= {f"AP/{name}": overall[..., label] for label, name in enumerate(self._classes)}
        # -1 marks a class or a size without ground truth.
        return {name: mean_or_none(values[values >= 0]) for name, values in slices.items()}


def _find_overlaps(
    annotations: Sequence[Mapping[str, Any]], key: str, shapes: Any, detections: Detections
) -> tuple[matching.Image, np.ndarray]:
    import hotcoco

    labels = np.asarray(detections["labels"], np.int64)
    object_labels = np.array([x["category_id"] - 1 for x in annotations], np.int64)
    crowd = [bool(x["iscrowd"]) for x in annotations]
    ious = np.zeros((len(labels), len(crowd)))
    if ious.size:
        overlap = hotcoco.primitives.bbox_iou if key == "bbox" else hotcoco.primitives.mask_iou
        ious = overlap(list(shapes), [x[key] for x in annotations], crowd)
    areas = [x[2] * x[3] for x in shapes] if key == "bbox" else list(map(area, shapes))
    image = matching.Image(
        *(labels, np.asarray(detections["scores"]), np.array(areas, float)),
        *(object_labels, np.array([x["area"] for x in annotations]), np.array(crowd, bool)),
        *matching.find_pairs(ious, labels, object_labels),
    )
    return image, ious


def mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    top, left, bottom, right = boxes.astype(np.float64).T
    return np.column_stack([left, top, right - left, bottom - top])
