"""Data sources for detection."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge

from muster.contracts import Data, DataError, DataSpec, Example
from muster.contracts.bounds import PositiveInt
from muster.contracts.errors import some
from muster.data import boxes as box_data
from muster.data import coco as coco_format
from muster.data import digits
from muster.data import voc as voc_format
from muster.data.tree import Tree
from muster.registry import register

Side = Annotated[int, Ge(32)]
ImageSize = Side | tuple[Side, Side] | Literal["auto"]

FORMATS: dict[str, box_data.Format] = {"Pascal VOC": voc_format, "COCO": coco_format}
_AUTO_SIDE = 384


@register.data
def boxes(
    trained: DataSpec | None, /, *, path: Path | None = None, image_size: ImageSize = "auto"
) -> Data:
    """Images with boxes, in whichever format `path` holds. Without one, the digit scenes.

    Args:
        path: A data set's folder, or one COCO file.
        image_size: The model's input: a square's side, or [height,width]. `auto` takes the
            shape of the images, at most 384 pixels long.
    """
    if path is None:
        return scenes(image_size=image_size)
    return read_boxes(path, FORMATS, image_size, trained)


@register.data
def voc(trained: DataSpec | None, /, *, path: Path, image_size: ImageSize = "auto") -> Data:
    """Pascal VOC: one XML file for each image.

    Args:
        path: The data set's folder.
        image_size: As for `data=boxes`.
    """
    return read_boxes(path, {"Pascal VOC": voc_format}, image_size, trained)


@register.data
def coco(trained: DataSpec | None, /, *, path: Path, image_size: ImageSize = "auto") -> Data:
    """COCO JSON: one file for each split.

    Args:
        path: The data set's folder, or one of its JSON files.
        image_size: As for `data=boxes`.
    """
    return read_boxes(path, {"COCO": coco_format}, image_size, trained)


@register.data
def scenes(
    *, train: PositiveInt = 20000, validation: PositiveInt = 200, image_size: ImageSize = "auto"
) -> Data:
    """The built-in sample: scenes of handwritten digits. Validation has digits of its own.

    Args:
        train: Number of training scenes.
        validation: Number of validation scenes.
        image_size: The model's input. `auto` is the scenes' own 128 pixels.
    """
    canvas = _explicit(digits.SIDE if image_size == "auto" else image_size)
    facts = {"max_objects": digits.MOST_DIGITS, "mirrors": False}
    return Data(
        DataSpec((*canvas, 3), digits.CLASSES, facts=facts),
        {
            "train": digits.Scenes("train", train),
            "validation": digits.Scenes("validation", validation),
        },
        "digit scenes",
        fingerprint=f"digit-scenes-1-{train}-{validation}",
    )


def read_boxes(
    path: Path,
    formats: Mapping[str, box_data.Format],
    image_size: ImageSize,
    trained: DataSpec | None,
) -> Data:
    """The data at `path`, which must be in exactly one of some formats."""
    if path.is_dir():
        tree = Tree(path)
        found = {name: files for name, module in formats.items() if (files := module.find(tree))}
    elif "COCO" in formats and path.suffix.lower() == ".json":
        beside_images = path.parent.name.lower() != "annotations"
        tree, found = Tree(path.parent if beside_images else path.parent.parent), {"COCO": [path]}
    else:
        raise DataError(f"data.path={path}: give the data set's folder, or a COCO .json file.")
    if not found:
        kinds = Counter(file.suffix.lower() or "other" for file in tree.files).most_common()
        held = some(f"{count} {suffix}" for suffix, count in kinds) or "no"
        raise DataError(
            f"data.path={path}: found no {' or '.join(formats)} annotations. It holds {held} files."
        )
    if len(found) > 1:
        both = " and ".join(f"{name} ({tree.name(files[0])})" for name, files in found.items())
        raise DataError(f"data.path={path} holds {both}. Choose with data=voc or data=coco.")
    ((name, files),) = found.items()
    index = box_data.index(formats[name].read(tree, files), trained)

    if image_size != "auto":
        canvas = _explicit(image_size)
    elif trained:
        canvas = _explicit((trained.input_shape[0], trained.input_shape[1]))
    else:
        canvas = _fitting([example for split in index.splits.values() for example in split])
    spec = DataSpec((*canvas, 3), tuple(index.class_ids), tuple(index.class_ids.values()))
    return Data(spec, index.splits, f"{path.name} ({name})", index.fingerprint, index.problems)


def _explicit(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _fitting(examples: Sequence[Example]) -> tuple[int, int]:
    """A canvas that nine in ten of the images fill along their longer side."""
    sizes = np.array([example["image"].size for example in examples], float)
    longer = sizes.max(axis=1, keepdims=True)
    shape = np.quantile(sizes / longer, 0.9, axis=0) * min(np.median(longer), _AUTO_SIDE)
    height, width = (32 * math.ceil(side / 32 - 1e-6) for side in shape)
    return height, width
