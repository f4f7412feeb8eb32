"""Panoptic quality (PQ) and mean IoU, accumulated image by image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from muster import DataSpec, Example, Examples
from muster.data.structures.masks import SEMANTIC_OFFSET, VOID, stuff_classes, thing_classes
from muster.per_example import Ratio, Statistic
from muster.tasks.common.label_maps import count_pairs
from muster.tasks.detection.metrics import Detections, mean_or_none
from muster.tasks.instance.masks import MaskAP
from muster.tasks.panoptic.segments import PanopticMap, ground_truth_map

PQ_METRICS = tuple(f"{q}{part}" for part in ("", "_things", "_stuff") for q in ("PQ", "SQ", "RQ"))


class PanopticQuality:
    """PQ, segmentation quality (SQ) and recognition quality (RQ), by COCO's rules."""

    def __init__(self, classes: Sequence[str], num_things: int) -> None:
        self._classes, is_thing = classes, np.arange(len(classes)) < num_things
        self._subsets = {"": np.ones_like(is_thing), "_things": is_thing, "_stuff": ~is_thing}
        # Per image and class: the summed IoU of the true positives, their number, and FP + FN.
        self._images: list[np.ndarray] = []

    def add_image(self, truth: PanopticMap, predicted: PanopticMap) -> None:
        shape = len(truth.labels) + 1, len(predicted.labels) + 1
        table = count_pairs(truth.ids, predicted.ids, shape)
        intersection, on_void = table[1:, 1:], table[0, 1:]
        true_areas, areas = table[1:].sum(axis=1), table[:, 1:].sum(axis=0)
        same_class, crowd = truth.labels[:, None] == predicted.labels, truth.crowd[:, None]
        iou = intersection / np.maximum(true_areas[:, None] + areas - intersection - on_void, 1)
        tp = same_class & (iou > 0.5) & ~crowd
        self._images.append(sums := np.zeros((3, len(self._classes))))
        np.add.at(sums[0], truth.labels, (iou * tp).sum(axis=1))
        np.add.at(sums[1], truth.labels, tp.sum(axis=1))
        np.add.at(sums[2], truth.labels, ~tp.any(axis=1) & ~truth.crowd & (true_areas > 0))
        # A prediction that lies mostly on void, or on crowds of its class, is no false positive.
        ignored = on_void + (intersection * (same_class & crowd)).sum(axis=0) > areas / 2
        np.add.at(sums[2], predicted.labels, ~tp.any(axis=0) & ~ignored & (areas > 0))

    def result(self) -> dict[str, float | None]:
        """Returns the means over the classes that were present or predicted, and per-class PQ."""
        iou, tp, errors = sum(self._images, np.zeros((3, len(self._classes))))
        total = tp + errors / 2
        sq, rq = iou / np.maximum(tp, 1), tp / np.maximum(total, 0.5)
        metrics = {
            name + suffix: mean_or_none(values[subset & (total > 0)])
            for suffix, subset in self._subsets.items()
            for name, values in (("PQ", sq * rq), ("SQ", sq), ("RQ", rq))
        }
        for i, name in enumerate(self._classes):
            metrics[f"PQ/{name}"] = float(sq[i] * rq[i]) if total[i] else None
        return metrics

    def to_statistics(self) -> list[Statistic]:
        iou, tp, errors = np.stack(self._images, axis=1)
        total = tp + errors / 2
        # A class that is only in error has an SQ of 0, so its denominator must not be 0.
        tables = {"PQ": (iou, total), "SQ": (iou, tp + 1e-9 * errors), "RQ": (tp, total)}
        metrics = {
            name: {name + x: np.flatnonzero(own).tolist() for x, own in self._subsets.items()}
            for name in tables
        }
        metrics["PQ"] |= {f"PQ/{name}": [label] for label, name in enumerate(self._classes)}
        return [Ratio.of_tables(metrics[name], *table) for name, table in tables.items()]


class PanopticMetrics(MaskAP):
    """PQ and the semantic head's mean IoU, beside box and mask mAP."""

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        super().reset(spec, examples)
        self._num_things = len(thing_classes(spec))
        self._quality = PanopticQuality(spec.classes, self._num_things)
        self._semantic_classes = SEMANTIC_OFFSET + len(stuff_classes(spec))
        self._overlaps: list[tuple[np.ndarray, np.ndarray]] = []  # intersections and unions

    def add_image(self, index: int, example: Example, detections: Detections) -> None:
        super().add_image(index, example, detections)
        truth = ground_truth_map(example, self._num_things)
        self._quality.add_image(truth, detections["panoptic"])
        if "semantic" not in detections:  # as in an export
            return
        labels = truth.semantic(self._num_things)
        confusion = count_pairs(labels, detections["semantic"], (self._semantic_classes,) * 2)
        labelled = np.delete(confusion, VOID, axis=0)
        without_void = np.delete(labelled, VOID, axis=1)
        both = np.diag(without_void).copy()
        self._overlaps.append((both, labelled.sum(axis=1) + without_void.sum(axis=0) - both))

    def result(self) -> dict[str, float | None]:
        intersection, union = np.sum(self._overlaps or [(np.zeros(1), np.zeros(1))], axis=0)
        mean_iou = mean_or_none(intersection[union > 0] / union[union > 0])
        return self._quality.result() | {"mean_iou": mean_iou} | super().result()

    def per_example_statistics(self) -> list[Statistic]:
        intersections, unions = np.stack(self._overlaps, axis=1)
        mean_iou = Ratio.of_tables({"mean_iou": range(unions.shape[1])}, intersections, unions)
        return [*self._quality.to_statistics(), mean_iou, *super().per_example_statistics()]
