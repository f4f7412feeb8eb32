"""Prepares the report's learning curves, scatter plots and prediction images."""

from __future__ import annotations

import base64
import io
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from muster.compat import remote
from muster.contracts import DataError
from muster.report.text import format_setting
from muster.runs import storage
from muster.runs.folder import CAPTIONS_FILE
from muster.runs.query import compare
from muster.runs.query.summary import RunSummary, is_number

_MAX_POINTS = 200
_MAX_HELD = 2000
_MAX_IMAGES = 9
_MAX_IMAGE_SIDE = 1024
_MAX_SCATTER_KEYS = 12

log = logging.getLogger("muster")


def read_curves(run: RunSummary) -> dict[str, list[tuple[int, float]]]:
    """Returns each logged metric, named `SPLIT/NAME`, as subsampled (step, value) points."""
    curves: dict[tuple[Any, str], _Curve] = defaultdict(_Curve)
    try:
        for row in filter(None, run.folder.iter_metrics()):
            step, split = row.pop("step"), str(row.pop("split"))
            for name, value in row.items():
                if is_number(value):
                    curves[split, name].add(step, value)
    except OSError as error:
        log.warning("Cannot read %s: %s.", error.filename, error.strerror)
        return {}
    return {f"{split}/{name}": curve.subsample() for (split, name), curve in curves.items()}


def merge_curves(runs: Sequence[Mapping[str, Sequence[tuple[int, float]]]]) -> dict[str, Any]:
    """Returns (step, mean, standard deviation) points over the steps that all the runs cover."""
    merged = {}
    for name in (name for name in runs[0] if all(name in curves for curves in runs)):
        curves = [np.array(each[name]).T for each in runs]
        first, last = max(x[0, 0] for x in curves), min(x[0, -1] for x in curves)
        steps = np.unique([*(x for x in curves[0][0] if first <= x <= last), last])
        values = np.array([np.interp(steps, *curve) for curve in curves])
        spread = values.std(axis=0, ddof=1) if runs[1:] else np.zeros(len(steps))
        points = zip(steps, values.mean(axis=0), spread, strict=True)
        merged[name] = [(int(x), float(f"{y:.6g}"), float(f"{s:.3g}")) for x, y, s in points]
    return merged


class _Curve:
    """Keeps every so many points of a series, so that its memory does not grow with the log."""

    def __init__(self) -> None:
        self._points: list[tuple[int, float]] = []
        self._count, self._stride, self._last = 0, 1, (0, 0.0)

    def add(self, step: int, value: float) -> None:
        if self._count % self._stride == 0:
            if len(self._points) == _MAX_HELD:
                self._points, self._stride = self._points[::2], 2 * self._stride
            self._points.append((step, value))
        self._count, self._last = self._count + 1, (step, value)

    def subsample(self) -> list[tuple[int, float]]:
        points = self._points[:-1] if self._points[-1] == self._last else self._points
        chosen = [*points[:: math.ceil((len(points) + 1) / _MAX_POINTS)], self._last]
        return [(step, float(f"{value:.6g}")) for step, value in chosen]


def make_scatters(runs: Sequence[RunSummary]) -> list[dict[str, Any]]:
    """Plots each score against each swept setting, or else against each setting that differs.

    A point is [the run's index, x, y]. The runs must belong to one ranking.
    """
    sweeps = compare.list_sweeps(runs)
    keys = [key for sweep in sweeps for key in sweep.swept]
    if len(sweeps) != 1 or not all(run.sweep for run in runs):
        keys += compare.differing_keys(runs)[:_MAX_SCATTER_KEYS]
    settings = {key: [_setting_value(run, key) for run in runs] for key in keys}
    scores = objective_scores(runs) or {str(runs[0].metric): [run.score for run in runs]}
    axes = [(x, y) for y in scores.items() for x in settings.items()]
    if len(scores) == 2:
        first, second = scores.items()
        axes.insert(0, (first, second))
    charts = []
    for (x_name, xs), (y_name, ys) in axes:
        points = [[index, xs[index], ys[index]] for index, run in enumerate(runs) if run.ranking]
        if points := [point for point in points if None not in point]:
            charts.append({"x": x_name, "y": y_name, "points": points})
    return charts


def objective_scores(runs: Sequence[RunSummary]) -> dict[str, list[float | None]]:
    """Returns every run's score for each objective of the multi-objective sweeps, if any."""
    scores: dict[str, list[float | None]] = {}
    for index, run in enumerate(runs):
        if run.sweep:
            for position, (metric, goal) in enumerate(run.sweep.objectives):
                column = scores.setdefault(f"{metric} ({goal})", [None] * len(runs))
                if run.trial and run.trial.scores and position < len(run.trial.scores):
                    column[index] = run.trial.scores[position]
    return scores


def read_images(run: RunSummary) -> tuple[int, list[tuple[str, str]]] | None:
    """Returns the best evaluation's step, or else the last's, and its data URLs and captions."""
    try:
        folders = run.folder.image_folders()
        if not folders:
            return None
        step = run.best_step if run.best_step in folders else max(folders)
        names = storage.list_names(folder := folders[step])
        captions = storage.read_json(folder / CAPTIONS_FILE) if CAPTIONS_FILE in names else {}
        drawn = [name[:-4] for name in names if name.endswith(".png")][:_MAX_IMAGES]
        urls = storage.map_concurrently(_to_data_url, [folder / f"{x}.png" for x in drawn])
        by_name = dict(zip(drawn, urls, strict=True))
        shown = list(dict.fromkeys([*drawn, *captions]))[:_MAX_IMAGES]
        return (step, [(by_name.get(x, ""), captions.get(x, "")) for x in shown]) if shown else None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, DataError) as error:
        log.warning("Leaving out the images in %s/images: %s", run.path, error)
        return None


def _setting_value(run: RunSummary, key: str) -> Any:
    """Prefers a trial's swept value, which may name a preset that the config no longer shows."""
    for values in (run.trial.params if run.trial else {}, run.settings):
        if key in values:
            return values[key] if is_number(values[key]) else format_setting(values[key])
    return None


def _to_data_url(png_path: storage.AnyPath) -> str:
    with Image.open(io.BytesIO(remote.read_bytes(png_path)), formats=["PNG"]) as png:
        image = png.convert("RGB")
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
