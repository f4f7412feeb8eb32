"""Chooses the examples for an analysis's page, and shows each as a small picture or as text."""

from __future__ import annotations

import base64
import io
import logging
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from muster.analysis.findings import Analysis
from muster.analysis.sources import Pool
from muster.contracts import DataError, DataSpec
from muster.contracts.facts import Facts
from muster.contracts.predictions import DetectedObjects, PixelConfusions, PredictedValues
from muster.data.io import drawing, images

_WRONG_TINT = (230, 30, 60)
_LISTED_FIRST = 60
_PER_CELL = 24
_MAX_TEXT = 2000

log = logging.getLogger("muster")


def order_examples(analysis: Analysis) -> list[int]:
    """The worst and the suspects come first, and then the matrix's cells take turns."""
    worst = analysis.worst.tolist()
    suspects = [x.row for x in analysis.suspects[:_LISTED_FIRST] if x.is_likely]
    cells: list[list[int]] = []
    if not isinstance(analysis.main, PredictedValues):
        x = analysis.outcomes
        x = x.take(np.lexsort((-x.highs, -x.weights, x.classes, x.truths)))
        starts = np.flatnonzero((np.diff(x.truths) != 0) | (np.diff(x.classes) != 0)) + 1
        groups = sorted(np.split(x.rows, starts), key=len, reverse=True)
        cells = [list(dict.fromkeys(rows.tolist()))[:_PER_CELL] for rows in groups]
    turns = (row for row in chain.from_iterable(zip_longest(*cells)) if row is not None)
    return list(dict.fromkeys([*worst[:_LISTED_FIRST], *suspects, *turns, *worst]))


def show_example(pool: Pool, row: int) -> dict[str, Any]:
    """Returns its `text`, or its `image` as a data URL and the original's `size`."""
    main = pool.kinds[0]
    side = 400 if isinstance(main, DetectedObjects) else 256
    photo, shown = None, dict[str, Any]()
    if (source := read_input(pool, row)) is not None:
        if isinstance(source, str):
            return {"text": source[:_MAX_TEXT]}
        try:
            height, width = shown["size"] = images.size_of(source)
            scale = min(side / max(height, width) * (2 if width > 3 * height else 1), 1)
            shape = max(round(width * scale), 1), max(round(height * scale), 1)
            photo = images.load(source, scale).resize(shape, Image.Resampling.BILINEAR)
        except (DataError, OSError) as error:
            log.warning("An example is not shown: %s", error)
    if isinstance(main, PixelConfusions) and row in main.mapped:
        maps = main.maps[main.mapped.tolist().index(row)].astype(int) - 1
        photo = photo or Image.new("RGB", maps.shape[:0:-1], "grey")
        photo = Image.fromarray(
            np.hstack([np.asarray(x) for x in _draw_maps(photo, *maps, spec=pool.spec)])
        )
        shown["mapped"] = True
    if photo:
        photo.save(content := io.BytesIO(), "JPEG", quality=75 if max(photo.size) > 96 else 95)
        shown["image"] = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    return shown


def read_input(pool: Pool, row: int) -> Any:
    """Returns a text, or what `images.load` takes, or None."""
    if not pool.has_data:
        return None
    bundle, index = pool.locate(row)
    try:
        example = bundle.splits[pool.split][index]
        if (depicted := bundle.task.depict(example, bundle.spec)) is not None:
            return depicted
    except DataError as error:
        log.warning("An example is not shown: %s", error)
        return None
    source = example.get("image", example.get("input") if Facts.of(pool.spec).pixels else None)
    if isinstance(source, np.ndarray) and source.dtype != np.uint8:
        return source.clip(0, 255).astype(np.uint8)
    return Path(source) if isinstance(source, str) else source


def _draw_maps(
    photo: Image.Image, truth: np.ndarray, predicted: np.ndarray, *, spec: DataSpec
) -> Iterator[Image.Image]:
    """Yields the truth, the prediction, and the photo with its wrong pixels in red."""
    yield from (drawing.draw_label_map(photo, mask, spec) for mask in (truth, predicted))
    wrong = Image.fromarray(((truth != predicted) & (truth >= 0)) * np.uint8(210))
    errors = photo.convert("L").convert("RGB")
    errors.paste(_WRONG_TINT, mask=wrong.resize(photo.size, Image.Resampling.NEAREST))
    yield errors
