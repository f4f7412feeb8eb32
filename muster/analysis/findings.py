"""Computes the numbers that `muster analyze --json` prints, and that its page shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from muster.analysis import mistakes, thresholds
from muster.analysis.sources import Pool
from muster.contracts.facts import Facts
from muster.contracts.predictions import (
    ClassScores,
    DetectedObjects,
    PixelConfusions,
    PredictedValues,
    Predictions,
)
from muster.stats import curves, tide
from muster.stats.outcomes import Outcomes, find_best, list_outcomes

LOWEST_SHOWN = 0.05
"""Detections below this score would swamp the calibration and the pictures."""

_SIZES = {"small": 0, "medium": 32**2, "large": 96**2}  # COCO's lowest areas
_LISTED = 20
_CURVE_POINTS = 100


@dataclass(frozen=True)
class Analysis:
    """The errors in a pool of predictions.

    Attributes:
        validation: The predictions on which thresholds are chosen, if there are any to choose.
        setting: The user's `--threshold`.
    """

    pool: Pool
    validation: Pool | None
    setting: str | None

    @property
    def main(self) -> Predictions:
        return self.pool.kinds[0]

    @property
    def classes(self) -> Sequence[str]:
        return self.pool.spec.classes

    @property
    def kind(self) -> str:
        if isinstance(self.main, ClassScores):
            return "multi_label" if self.main.is_multi_label else "single_label"
        if isinstance(self.main, DetectedObjects):
            return self.main.compared
        return "pixels" if isinstance(self.main, PixelConfusions) else "values"

    @cached_property
    def cutoffs(self) -> list[float]:
        """The thresholds at which errors are counted. A top class or a pixel needs none."""
        if self.setting is not None:
            return thresholds.resolve(
                self.setting, self.classes, lambda: self.validation or self.pool
            )
        if self.kind in ("single_label", "pixels", "values"):
            return []
        best = self.suggestions[0]["overall"] if self.kind != "multi_label" else None
        return [best["threshold"] if best else 0.5] * len(self.classes)

    @cached_property
    def outcomes(self) -> Outcomes:
        return list_outcomes(self.main, () if self.kind == "single_label" else self.cutoffs).at(0)

    @cached_property
    def traced(self) -> thresholds.Curves | None:
        return curves.trace_curves(self._scores, len(self.classes)) if self._scores else None

    @cached_property
    def suggestions(self) -> list[dict[str, Any]]:
        chosen_on = self.validation and curves.trace_curves(
            self.validation.kinds[0], len(self.classes)
        )
        if not (chosen_on and self.traced):
            return []
        settings = [*thresholds.SUGGESTED, *filter(None, [self.setting])]
        return thresholds.suggest(settings, self.classes, chosen_on, self.traced)

    @cached_property
    def suspects(self) -> list[mistakes.Suspect]:
        return mistakes.rank_suspects(self.main, self.classes)

    @cached_property
    def worst(self) -> np.ndarray:
        """All examples, the worst first."""
        if isinstance(self.main, ClassScores | PredictedValues):
            return np.array([suspect.row for suspect in self.suspects])
        wrong = self.outcomes.take(self.outcomes.truths != self.outcomes.classes)
        errors = np.bincount(wrong.rows, wrong.weights, self.main.examples)
        return np.argsort(-errors, kind="stable")

    def to_dict(self) -> dict[str, Any]:
        pool = self.pool
        found: dict[str, Any] = {
            "runs": [str(part.request.folder.path) for part in pool.parts],
            "steps": [part.step for part in pool.parts],
            "split": pool.split,
            "examples": self.main.examples,
            "kind": self.kind,
            "metrics": {
                name: x
                for name, x in pool.metrics.items()
                if "/" not in name.removeprefix("unseen/")
            },
        }
        if isinstance(self.main, PredictedValues):
            found["residuals"] = _describe_residuals(self.main)
        else:
            found |= self._describe_classes()
        if isinstance(self.main, DetectedObjects):
            found |= self._describe_objects(self.main)
        likely = [suspect for suspect in self.suspects if suspect.is_likely]
        return found | {
            "worst": [pool.identify(row) for row in self.worst[:_LISTED].tolist()],
            "likely_mistakes": len(likely),
            "label_mistakes": [self.describe_suspect(x) for x in likely[:_LISTED]],
        }

    def describe_suspect(self, suspect: mistakes.Suspect) -> dict[str, Any]:
        labels = {"label": suspect.label, "suggested": suspect.suggested}
        box = dict(zip(("ymin", "xmin", "ymax", "xmax"), suspect.box, strict=False))
        return (
            self.pool.identify(suspect.row)
            | labels
            | {"suspicion": round(suspect.suspicion, 4)}
            | box
        )

    @property
    def _scores(self) -> ClassScores | DetectedObjects | None:
        if isinstance(self.main, PixelConfusions):
            return self.main.sample
        return self.main if isinstance(self.main, ClassScores | DetectedObjects) else None

    def _describe_classes(self) -> dict[str, Any]:
        matrix, rows = self.outcomes.to_matrix(len(self.classes)), []
        trained = Facts.of(self.pool.spec).class_counts or ()
        totals = (
            matrix.diagonal().tolist(),
            matrix.sum(axis=0).tolist(),
            matrix.sum(axis=1).tolist(),
        )
        for label, (name, hits, predicted, support) in enumerate(
            zip(self.classes, *totals, strict=False)
        ):
            if not (support or predicted):
                continue
            precision, recall, f1 = curves.compute_rates(hits, predicted, support)
            row = {
                "class": name,
                "support": support,
                "precision": precision,
                "recall": recall,
                "f1": f1,
            }
            if self.kind == "pixels":
                row["iou"] = hits / (support + predicted - hits)
            if label < len(trained):
                row["training_examples"] = trained[label]
            rows.append(row | (self._describe_curve(self.traced[1][label]) if self.traced else {}))
        names: list[str | None] = [*self.classes, None]
        operating_point = None
        if self.cutoffs and self.traced:
            by_class = {"thresholds": dict(zip(self.classes, self.cutoffs, strict=True))}
            operating_point = thresholds.measure(self.traced, self.cutoffs) | by_class
        return {
            "operating_point": operating_point,
            "classes": rows,
            "confusion": [
                {"truth": names[i], "predicted": names[j], "count": int(matrix[i, j])}
                for i, j in np.argwhere(matrix)
            ],
            "calibration": self._describe_calibration(),
            "thresholds": self.suggestions,
        }

    def _describe_curve(self, curve: curves.Curve) -> dict[str, Any]:
        """A detector's AP is COCO's AP50. A long curve is thinned out."""
        ap = curve.compute_ap()
        if isinstance(self.main, DetectedObjects) and curve.positives:
            ap = float(curve.interpolate().mean())
        scores, precision, recall = curve.points
        kept = np.arange(len(scores) if curve.positives else 0)
        if len(kept) > _CURVE_POINTS:
            kept = np.unique(np.searchsorted(recall, np.linspace(0, recall[-1], _CURVE_POINTS)))
        columns = {"threshold": scores, "precision": precision, "recall": recall}
        points = {name: x[kept].astype(float).round(6).tolist() for name, x in columns.items()}
        return {"ap": ap, "curve": points}

    def _describe_calibration(self) -> dict[str, Any] | None:
        if (x := self._scores) is None:
            return None
        if isinstance(x, DetectedObjects):
            kept, hits = np.flatnonzero(~x.ignored & (x.scores >= LOWEST_SHOWN)), x.matches >= 0
        else:
            every = np.arange(len(x.rows))
            kept, hits = every if x.is_multi_label else find_best(x.rows, x.scores), x.positives
        if not (bins := curves.bin_calibration(x.scores[kept], hits[kept])):
            return None
        gaps = (each.predictions * abs(each.confidence - each.accuracy) for each in bins)
        return {"error": sum(gaps) / len(kept), "bins": [each._asdict() for each in bins]}

    def _describe_objects(self, x: DetectedObjects) -> dict[str, Any]:
        is_kept = x.scores >= np.array(self.cutoffs, np.float32)[x.classes]
        is_found = np.isin(np.arange(len(x.object_rows)), x.matches[is_kept])
        bands = np.searchsorted(list(_SIZES.values()), x.object_areas, "right") - 1
        prefix, metrics = "mask_" if self.kind == "masks" else "", self.pool.metrics
        sizes = {
            name: {
                "objects": int((bands == band).sum()),
                "ap": metrics.get(f"{prefix}AP_{name}"),
                "recall": float(is_found[bands == band].mean()),
            }
            for band, name in enumerate(_SIZES)
            if (bands == band).any()
        }
        errors, by_class = tide.classify_errors(x), {}
        for label in np.unique(x.object_classes).tolist():
            own = x.object_classes == label
            kinds = errors.kinds[is_kept & ~x.ignored & (x.classes == label) & (errors.kinds >= 0)]
            counts = np.bincount(kinds, minlength=len(tide.KINDS))
            counts[tide.MISSED] = (own & ~is_found).sum()
            by_class[self.classes[label]] = {
                "errors": dict(zip(tide.KINDS, counts.tolist(), strict=True)),
                "median_side": float(np.sqrt(np.median(x.object_areas[own]))),
            }
        objects = (each for each in self.pool.kinds if isinstance(each, DetectedObjects))
        lost = {each.compared: tide.break_down(each, len(self.classes)) for each in objects}
        return {"lost_ap50": lost, "sizes": sizes, "objects": by_class}


def _describe_residuals(x: PredictedValues) -> list[dict[str, Any]]:
    """A residual is the prediction less the label. The thirds are by the prediction."""
    outputs = []
    for column, (labels, predictions) in enumerate(zip(x.labels.T, x.predictions.T, strict=True)):
        residuals = predictions - labels
        thirds = [part for part in np.array_split(residuals[predictions.argsort()], 3) if len(part)]
        outputs.append(
            {
                "output": x.names[column] if x.names else str(column),
                "mean": float(residuals.mean()),
                "mae": float(abs(residuals).mean()),
                "rmse": float(np.sqrt((residuals**2).mean())),
                "label_std": float(labels.std()),
                "interval_90": np.quantile(residuals, [0.05, 0.95]).tolist(),
                "mae_by_third": [float(abs(part).mean()) for part in thirds],
            }
        )
    return outputs
