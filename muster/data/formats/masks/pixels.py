"""Decodes a mask file to values, and takes stock of those in many files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import ImageOps

from muster.contracts import Problem
from muster.contracts.data import BadExampleError
from muster.data import image_checks, index_cache
from muster.data.io import embedded, images
from muster.data.lazy_images import as_bad_example

Kind = Literal["grey", "palette", "colour"]
"""Whether a mask's value is a grey level, an index into its palette, or a colour as 0xRRGGBB."""

GREY = 0x010101

_MAX_VALUES = 4096


class Census(NamedTuple):
    """What is in one mask.

    Attributes:
        values: Its commonest values, with their `counts`.
        colours: For a palette, the colour of each value.
    """

    size: Sequence[int]
    sha256: str
    is_jpeg: bool
    kind: Kind
    values: Sequence[int]
    counts: Sequence[int]
    colours: Sequence[int]

    def read_as(self, kind: Kind) -> list[int]:
        own = self.values if self.kind != "palette" or kind == "palette" else self.colours
        return list(
            convert(np.array(own), "colour" if own is self.colours else self.kind, kind).tolist()
        )


def decode(path: Path) -> tuple[np.ndarray, Kind, np.ndarray, bool]:
    """Returns the values, their kind, the palette's colours, and whether the file is a JPEG."""
    with embedded.open_source(path) as file, images.open_header(file, path) as opened:
        is_jpeg, image = opened.format == "JPEG", ImageOps.exif_transpose(opened)
    palette = np.zeros(0, np.int32)
    if image.mode == "P":
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        return np.asarray(image), "palette", np.pad(pack(colours), (0, 256 - len(colours))), False
    if image.mode[0] in "IF":
        if ((values := np.asarray(image)) % 1).any() or values.min() < 0:
            raise ValueError("its values are not class ids")
        return values.astype(np.int32), "grey", palette, False
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), "grey", palette, is_jpeg
    pixels = np.asarray(image.convert("RGBA"))
    values = pack(pixels[..., :3]) * (pixels[..., 3] > 127)  # What is transparent is black.
    is_grey = not (values % GREY).any()
    return (
        (values // GREY, "grey", palette, is_jpeg)
        if is_grey
        else (values, "colour", palette, is_jpeg)
    )


def convert(values: np.ndarray, own: Kind, kind: Kind) -> np.ndarray:
    """Converts between grey levels and colours, since a data set may have files of both kinds."""
    if own == kind:
        return values
    return values.astype(np.int32) * GREY if own == "grey" else values // GREY


def read_values(path: Path, kind: Kind) -> np.ndarray:
    values, own, palette, _ = decode(path)
    if own == "palette" != kind:
        values, own = palette[values], "colour"
    return convert(values, own, kind)


def pack(colours: np.ndarray) -> np.ndarray:
    return np.asarray(np.asarray(colours, np.int32) @ np.array([2**16, 2**8, 1], np.int32))


def unpack(colour: int) -> list[int]:
    return list(colour.to_bytes(3, "big"))


def take_census(paths: Sequence[Path], problems: list[Problem]) -> dict[Path, Census]:
    """Reads each mask that has changed since an earlier launch, and reports the unreadable ones."""
    cache = index_cache.PerFileCache("masks", paths)

    def count(path: Path) -> Census | Problem:
        if cached := cache.get(path):
            return Census(*cached)
        try:
            with as_bad_example(path, "unreadable mask, left out"):
                (pixels, kind, palette, is_jpeg), sha256 = decode(path), images.digest(path).hex()
        except BadExampleError as error:
            return error.problem
        flat = pixels.ravel()  # Runs are far fewer than pixels, and so quicker to sort.
        starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        values, runs = np.unique(flat[starts], return_inverse=True)
        counts = np.bincount(runs, np.diff(starts, append=len(flat))).astype(int)
        kept = np.sort(np.argsort(-counts, kind="stable")[:_MAX_VALUES])
        colours = palette[values[kept]].tolist() if kind == "palette" else []
        return Census(
            list(pixels.shape),
            sha256,
            is_jpeg,
            kind,
            values[kept].tolist(),
            counts[kept].tolist(),
            colours,
        )

    found = {}
    with image_checks.probing_pool(cache, paths) as pool:
        for path, census in zip(paths, pool.map(count, paths), strict=True):
            if isinstance(census, Problem):
                problems.append(census)
            else:
                found[path] = census
                cache.put(path, list(census))
    return found
