"""Draws a contact sheet of the model's inputs, without and with augmentation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from muster.contracts import DataSpec, Example, Examples, Task
from muster.contracts.facts import Facts
from muster.contracts.hooks import MixesBatches
from muster.contracts.seeds import make_rng
from muster.contracts.stream import POSITION, StreamPosition
from muster.data.io import images
from muster.data.io.drawing import draw_label_map, draw_targets
from muster.data.structures.keypoints import layout
from muster.inspection.statistics import get_input, source_file

_ROWS, _AUGMENTED = 8, 3
_TILE_SIZE, _CAPTION, _GAP, _FRAMES = 320, 18, 6, 4


def draw_sheet(task: Task, spec: DataSpec, examples: Examples, seed: int) -> np.ndarray | None:
    """Returns an image with a row for each sampled example, or None if they cannot be drawn."""
    rows, captions = [], []
    for index in sorted(make_rng(seed, "sheet").permutation(len(examples))[:_ROWS].tolist()):
        example = examples[index]
        rngs = [make_rng(seed, "sheet", index * _AUGMENTED + n + 1) for n in range(_AUGMENTED)]
        prepared = [task.prepare(example, spec, None)]
        prepared += [_augment(task, spec, examples, index, rng) for rng in rngs]
        tiles = [_draw_tile(each, spec) for each in prepared]
        if not all(tiles):
            return None
        rows.append(list(filter(None, tiles)))
        captions.append(_caption(example, index, spec))
    width, height = (max(tile.size[axis] for row in rows for tile in row) for axis in (0, 1))
    step_x, step_y = width + _GAP, height + _CAPTION + _GAP
    size = (1 + _AUGMENTED) * step_x - _GAP, _CAPTION + len(rows) * step_y
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for column, title in enumerate(["evaluation", *["training (augmented)"] * _AUGMENTED]):
        draw.text((column * step_x + 2, 1), title, "grey", font)
    for number, (row, caption) in enumerate(zip(rows, captions, strict=True)):
        draw.text((2, _CAPTION + number * step_y + 1), caption, "black", font)
        for column, tile in enumerate(row):
            sheet.paste(tile, (column * step_x, 2 * _CAPTION + number * step_y))
    return np.asarray(sheet)


def _augment(
    task: Task, spec: DataSpec, examples: Examples, index: int, rng: np.random.Generator
) -> Example:
    """Prepares an example as at the start of training, and mixes it as a batch would."""

    def sample(rng: np.random.Generator) -> Example:
        return examples[int(rng.integers(len(examples)))]

    token = POSITION.set(StreamPosition(0.0, sample))
    try:
        prepared = task.prepare(examples[index], spec, rng)
        if not isinstance(task, MixesBatches) or "mix" not in prepared:
            return prepared
        mixed = task.preview_mix(prepared, task.prepare(sample(rng), spec, rng))
        return {**prepared, "input": mixed}
    finally:
        POSITION.reset(token)


def _caption(example: Example, index: int, spec: DataSpec) -> str:
    file, labels = source_file(get_input(example)), np.ravel(example.get("label", []))
    if len(labels) == len(spec.classes) > 1:
        labels = np.flatnonzero(labels)
    names = [spec.classes[int(label)] for label in labels[:8] if 0 <= label < len(spec.classes)]
    return ": ".join(filter(None, [file.name if file else f"example {index}", ", ".join(names)]))


def _draw_tile(prepared: Example, spec: DataSpec) -> Image.Image | None:
    values = np.asarray(prepared.get("input", ()))
    if values.dtype.kind not in "biuf":
        return None
    if values.ndim == 2 and (joints := Facts.of(spec).joints):
        return _draw_poses(values, joints)
    if values.ndim != 2 and not (values.ndim in (3, 4, 5) and values.shape[-1] in (1, 3)):
        return None
    pixels = values[0] if values.ndim == 5 else values  # the first view of a video
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(float))
        pixels = np.asarray(255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1), np.uint8)
    if pixels.ndim == 4:
        frames = pixels[np.linspace(0, len(pixels) - 1, _FRAMES).round().astype(int)]
        pixels = np.vstack([np.hstack(frames[:2]), np.hstack(frames[2:])])
    image = images.load(pixels)
    scale = _TILE_SIZE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    # Small inputs are enlarged without smoothing, so that their pixels show.
    tile = image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR)
    if values.ndim == 3 and prepared.keys() >= {"boxes", "labels"}:
        draw_targets(tile, prepared, spec)
    elif (
        values.ndim == 3 and np.shape(prepared.get("mask", ())) == values.shape[:2] and spec.classes
    ):
        return draw_label_map(tile, prepared["mask"], spec)
    return tile


def _draw_poses(frames: np.ndarray, joints: Sequence[str]) -> Image.Image:
    """A frame holds each joint's x and y, then its visibility, and ends with 1 unless padding."""
    count, cell = len(joints), _TILE_SIZE // _FRAMES
    frames = frames[: max(np.count_nonzero(frames[:, -1]), 1)]
    tile = Image.new("RGB", (_TILE_SIZE, 2 * cell), (244, 244, 244))
    draw = ImageDraw.Draw(tile)
    for column, frame in enumerate(frames[np.linspace(0, len(frames) - 1, _FRAMES).astype(int)]):
        points = frame[: 2 * count].reshape(count, 2) * 0.6 * cell + ((column + 0.5) * cell, cell)
        visible = frame[2 * count : 3 * count] > 0
        for a, b in layout(tuple(joints)).bones:
            if visible[a] and visible[b]:
                draw.line([*points[a], *points[b]], (20, 70, 160), 2)
        for x, y in points[visible]:
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), (230, 120, 0))
    return tile
