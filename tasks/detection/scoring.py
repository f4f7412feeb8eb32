"""COCO's twelve figures, and AP for each class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from muster.contracts import DataSpec, Examples, HostMetric
from muster.tasks.detection.examples import Truth

FIGURES = (
    "AP",
    "AP50",
    "AP75",
    "AP_small",
    "AP_medium",
    "AP_large",
    "AR1",
    "AR10",
    "AR100",
    "AR_small",
    "AR_medium",
    "AR_large",
)

# COCO's scoring ignores an object outside its area ranges, and the detections that match it.
# That is just how Pascal VOC treats a difficult object.
_IGNORED_AREA = 1e12


class BoxAP(HostMetric):
    """Scores detections against the examples' own boxes, in the original images' pixels.

    Args:
        limit: The most detections that an image can have. Above COCO's 100, all of them count.
    """

    def __init__(self, limit: int = 100) -> None:
        self._limits = sorted({1, 10, 100, max(limit, 100)})

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._classes, self._examples = spec.classes, examples
        self._truths: dict[int, Truth] = {}
        self._found: list[np.ndarray] = [np.zeros((0, 7))]

    def update(self, labels: np.ndarray, predictions: Mapping[str, np.ndarray]) -> None:
        """`labels` are the examples' indices, and `predictions` as `nms.suppress` gives them."""
        for row, index in enumerate(labels.tolist()):
            self._truths[index] = Truth.of(self._examples[index])
            count = predictions["count"][row]
            boxes, scores, classes = (
                predictions[k][row, :count] for k in ("boxes", "scores", "labels")
            )
            columns = [np.full(count, index + 1), _as_coco(boxes), scores, classes + 1]
            self._found.append(np.column_stack(columns))

    def result(self) -> dict[str, float | None]:
        precision, recall = self._curves()  # IoU, (recall level), class, area, limit
        sizes = list(enumerate(("small", "medium", "large"), 1))
        overall = precision[..., 0, -1]
        parts = {"AP": overall, "AP50": overall[0], "AP75": overall[5]}
        parts |= {f"AP_{name}": precision[..., area, -1] for area, name in sizes}
        parts |= {f"AR{limit}": recall[..., 0, i] for i, limit in enumerate(self._limits)}
        parts |= {f"AR_{name}": recall[..., area, -1] for area, name in sizes}
        parts |= {f"AP/{name}": overall[..., label] for label, name in enumerate(self._classes)}
        # -1 marks a class or a size without objects.
        return {k: float(v[v >= 0].mean()) if (v >= 0).any() else None for k, v in parts.items()}

    def _curves(self) -> tuple[np.ndarray, np.ndarray]:
        import hotcoco

        def joined(field: str) -> Any:
            return np.concatenate([getattr(truth, field) for truth in self._truths.values()])

        image_ids = np.array(list(self._truths)) + 1
        truth = hotcoco.COCO.from_arrays(
            [{"id": int(number), "height": 0, "width": 0} for number in image_ids],
            [{"id": label, "name": name} for label, name in enumerate(self._classes, 1)],
            np.repeat(image_ids, [len(truth.labels) for truth in self._truths.values()]),
            joined("labels") + 1,
            _as_coco(joined("boxes")),
            area=np.where(joined("difficult"), _IGNORED_AREA, joined("area")),
            iscrowd=joined("crowd"),
        )
        scorer = hotcoco.COCOeval(truth, truth.load_res(np.concatenate(self._found)), "bbox")
        scorer.params.max_dets = self._limits
        scorer.evaluate()
        scorer.accumulate()
        curves: Any = scorer.eval
        return np.asarray(curves["precision"]), np.asarray(curves["recall"])


def _as_coco(boxes: np.ndarray) -> np.ndarray:
    """As x, y, width and height."""
    top, left, bottom, right = boxes.astype(np.float64).T
    return np.column_stack([left, top, right - left, bottom - top])
