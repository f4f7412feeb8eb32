"""Checks a data set's images and masks, and presents them as examples."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import Data, DataError, DataSpec, Example, Problem
from muster.contracts.errors import truncate_list
from muster.contracts.facts import Facts
from muster.data import image_checks
from muster.data.discovery import paths
from muster.data.formats.masks import class_lists, encoding, pairing, pixels
from muster.data.formats.masks.encoding import IGNORED, Encoding
from muster.data.formats.masks.pixels import Census
from muster.data.io.images import ImageFile
from muster.data.lazy_images import as_bad_example


@dataclass(frozen=True, eq=False)
class MaskFile:
    """`np.asarray` reads it as class indices, with -1 where a pixel is ignored."""

    path: Path
    encoding: Encoding
    is_noisy: bool

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with as_bad_example(self.path, "unreadable mask, left out"):
            values = pixels.read_values(self.path, self.encoding.kind)
        return np.asarray(self.encoding.to_labels(values, snap=self.is_noisy), dtype)


def read(
    locations: Sequence[paths.DataLocation],
    suffix: str | None,
    classes: Any,
    ignore: Any,
    trained: DataSpec | None,
) -> Data:
    """Returns the data, as yet without an input shape. The arguments are its settings."""
    problems, pairs = list[Problem](), pairing.Pairs()
    for location in locations:
        tree = location.tree
        if location.file:  # It is the one list of pairs to read.
            tree = tree.with_only(location.file)
        pairs |= location.select_splits(pairing.find_pairs(tree, suffix, problems))
    listed = [pair for split in pairs.values() for pair in split]
    files = image_checks.probe_all((photo for photo, _ in listed), problems)
    masks = pixels.take_census(list(dict.fromkeys(mask for _, mask in listed)), problems)
    if not masks:
        raise DataError(f"No mask can be read: {problems[-1].file}: {problems[-1].detail}.")
    entries = class_lists.find(classes, locations[0].tree)
    code = encoding.infer(
        masks.values(),
        entries or (encoding.list_trained(trained) if trained else []),
        ignore if entries or not trained else "auto",
    )
    code = _for_run(code, trained.classes) if trained else code
    masks = _drop_noisy(masks, code, problems)
    splits, digest = (
        dict[str, list[Example]](),
        hashlib.sha256(repr(list(code.classes)).encode()),
    )
    counts = np.zeros(len(code.classes))
    for split in (name for name in ("train", "validation", "test") if name in pairs):
        for photo, mask in pairs[split]:
            if (
                photo in files
                and mask in masks
                and (image := _orient(files[photo], mask, masks[mask], problems))
            ):
                areas = _count_pixels(mask, masks[mask], code, problems)
                counts += areas * (split == "train")
                lazy = MaskFile(mask, code, encoding.is_noisy(masks[mask]))
                splits.setdefault(split, []).append(
                    {"image": image, "mask": lazy, "labels": np.flatnonzero(areas)}
                )
                digest.update(f"{split} {image.sha256} {masks[mask].sha256}".encode())
                digest.update(areas.astype(np.int64).tobytes())  # They depend on the encoding.
        if split not in splits:
            last = problems[-1]
            raise DataError(
                f"The {split} split has no usable example. {last.file}: {last.kind}: {last.detail}."
            )
    problems += image_checks.find_leaked_images(
        {k: [x["image"] for x in v] for k, v in splits.items()}
    )
    facts = {encoding.FACT: code.to_fact(), **Facts(class_counts=counts.tolist()).to_dict()}
    is_guess = ignore == "auto" and any(
        code.labels.get(x) == IGNORED for m in masks.values() for x in m.read_as(code.kind)
    )
    void = [
        value if code.kind != "colour" else code.format_value(value)
        for value in facts[encoding.FACT]["ignored"]
    ]
    spec = DataSpec((), tuple(code.classes), facts=facts)
    guesses = {"data.ignore_label": void if void[1:] else void[0]} if is_guess else {}
    return Data(spec, splits, paths.describe(locations), digest.hexdigest(), problems, guesses)


def _for_run(code: Encoding, classes: Sequence[str]) -> Encoding:
    """Numbers the classes as a run does. Those that it lacks are stray values."""
    if not {*code.classes} & {*classes}:
        raise DataError(
            f"The data's classes ({truncate_list(code.classes)}) are none of the run's."
        )
    indices = {IGNORED: IGNORED} | {
        i: classes.index(x) for i, x in enumerate(code.classes) if x in classes
    }
    labels = {value: indices[label] for value, label in code.labels.items() if label in indices}
    return Encoding(
        code.kind, classes, labels, code.colours if list(code.classes) == list(classes) else ()
    )


def _drop_noisy(
    masks: dict[Path, Census], code: Encoding, problems: list[Problem]
) -> dict[Path, Census]:
    """Keeps a noisy mask only if the classes' values are far enough apart to be recovered."""
    noisy = {path: census for path, census in masks.items() if encoding.is_noisy(census)}
    if not noisy or (len(code.classes) > 1 and code.survives_noise):
        return masks
    if len(noisy) == len(masks):
        raise DataError(
            f"{min(noisy)} and the other masks have JPEG noise or smoothed edges: it has "
            f"{len(noisy[min(noisy)].values):,} values. Save masks as PNG, and resize them by "
            "nearest neighbours. Distinct colours can be recovered if data.classes gives them."
        )
    kind = "mask with JPEG noise or smoothed edges, left out"
    problems += [Problem(kind, str(path), f"{len(x.values):,} values") for path, x in noisy.items()]
    return {path: census for path, census in masks.items() if path not in noisy}


def _orient(
    image: ImageFile, mask: Path, census: Census, problems: list[Problem]
) -> ImageFile | None:
    """Returns the image as its mask has it, which may be without its EXIF orientation."""
    size = census.size[0], census.size[1]
    if size == image.size:
        return image
    if image.sideways and size == image.size[::-1]:
        return dataclasses.replace(image, size=size, upright=False)
    detail = f"{size[1]}x{size[0]}, and its image is {image.size[1]}x{image.size[0]}"
    problems.append(Problem("mask of the wrong size, left out", str(mask), detail))
    return None


def _count_pixels(
    mask: Path, census: Census, code: Encoding, problems: list[Problem]
) -> np.ndarray:
    """Returns each class's area, and reports what is of none."""
    values, snaps = np.array(census.read_as(code.kind)), encoding.is_noisy(census)
    if snaps:
        kind = "mask with JPEG noise or smoothed edges, rounded to the nearest class"
        problems.append(Problem(kind, str(mask), f"{len(values):,} values"))
    elif strays := [code.format_value(x) for x in values.tolist() if x not in code.labels]:
        kind = "mask with a stray value, ignored there. See data.classes and data.ignore_label"
        problems.append(Problem(kind, str(mask), truncate_list(strays)))
    labels = code.to_labels(values, snap=snaps)
    return np.bincount(labels + 1, census.counts, len(code.classes) + 1)[1:]
