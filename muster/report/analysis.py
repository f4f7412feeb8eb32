"""Renders the page of `muster analyze`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from muster.analysis import examples, sentences
from muster.analysis.findings import LOWEST_SHOWN, Analysis
from muster.contracts.predictions import DetectedObjects, PredictedValues
from muster.data.io.drawing import list_class_colours
from muster.report.page import render_page
from muster.stats.outcomes import Outcomes, list_outcomes

_STEPS = (np.arange(101) / 100).astype(np.float32)  # the slider's
_MAX_EXAMPLES = 600
_MAX_EXAMPLE_BYTES = 14_000_000
_MAX_SCATTERED = 2000
_MAX_OUTPUTS = 6


def render(analysis: Analysis, found: Mapping[str, Any], title: str) -> str:
    """`found` is what `--json` prints."""
    main, classes = analysis.main, analysis.classes
    data: dict[str, Any] = {"kind": analysis.kind, "classes": classes}
    outcomes = None
    if isinstance(main, PredictedValues):
        rows = np.unique(np.linspace(0, main.examples - 1, _MAX_SCATTERED).astype(int))
        pairs = np.stack([main.labels[rows].T, main.predictions[rows].T], axis=-1)
        outputs = zip(found["residuals"][:_MAX_OUTPUTS], pairs.tolist(), strict=False)
        data["scatters"] = [{"name": x["output"], "points": points} for x, points in outputs]
    else:
        lowest = {"single_label": 0, "pixels": 0, "multi_label": 0.01}.get(
            analysis.kind, LOWEST_SHOWN
        )
        start = np.median(analysis.cutoffs) if lowest else 0
        lowest = min(lowest, max(start, 0.01))
        outcomes = list_outcomes(main)
        outcomes = outcomes.take(outcomes.highs >= np.float32(lowest))
        cells, entries = np.unique(_to_steps(outcomes), axis=0, return_inverse=True)
        counts = np.bincount(entries.ravel(), outcomes.weights, len(cells)).astype(int)
        data |= {
            "lowest": round(100 * lowest),
            "start": round(100 * start),
            "cells": np.column_stack([cells, counts]).tolist(),
            "calibration": found["calibration"],
            "curves": {
                classes.index(x["class"]): _pack_curve(x)
                for x in found["classes"]
                if x.get("ap") is not None
            },
        }
    data["examples"] = _collect_examples(analysis, outcomes)
    colours = list_class_colours(analysis.pool.spec) if analysis.kind == "pixels" else []
    return render_page(
        "analysis",
        title=title,
        found=found,
        data=data,
        finds_objects=isinstance(main, DetectedObjects),
        error_names=sentences.ERROR_NAMES,
        colours=[
            (name, bytes(map(int, rgb)).hex()) for name, rgb in zip(classes, colours, strict=False)
        ],
    )


def _pack_curve(row: Mapping[str, Any]) -> dict[str, Any]:
    columns = [row["curve"][name] for name in ("recall", "precision", "threshold")]
    return {"ap": row["ap"], "points": np.transpose(columns).round(3).tolist()}


def _to_steps(outcomes: Outcomes) -> np.ndarray:
    """Returns rows of a truth, a prediction, and the first and last slider position of each."""
    first, end = (np.searchsorted(_STEPS, x, "right") for x in (outcomes.lows, outcomes.highs))
    return np.column_stack([outcomes.truths, outcomes.classes, first, end - 1])


def _collect_examples(analysis: Analysis, outcomes: Outcomes | None) -> list[dict[str, Any]]:
    """Returns as many as fit, the worst first."""
    suspects = {x.row: x for x in reversed(analysis.suspects)}
    ranks, shown, size = np.argsort(analysis.worst), {}, 0
    for row in examples.order_examples(analysis)[:_MAX_EXAMPLES]:
        entry = examples.show_example(analysis.pool, row)
        entry["name"] = sentences.name_example(analysis.pool.identify(row))
        if (suspect := suspects.get(row)) and suspect.is_likely:
            entry["suspicion"] = round(suspect.suspicion, 3)
        if outcomes is None:
            entry["note"] = (
                f"label {suspects[row].label:.6g}, predicted {suspects[row].suggested:.6g}"
            )
        else:
            own = outcomes.take(outcomes.rows == row)
            scores = np.where(own.classes < 0, 0, own.highs.clip(0, 1)).astype(float).round(2)
            rows = zip(_to_steps(own).tolist(), own.weights.tolist(), scores.tolist(), strict=True)
            boxes = (
                own.boxes[:, : 4 * isinstance(analysis.main, DetectedObjects)].round().astype(int)
            )
            entry["outcomes"] = [
                [*x, *rest, *box] for (x, *rest), box in zip(rows, boxes.tolist(), strict=True)
            ]
        if (size := size + len(json.dumps(entry))) > _MAX_EXAMPLE_BYTES:
            break
        shown[ranks[row]] = entry
    return [shown[rank] for rank in sorted(shown)]
