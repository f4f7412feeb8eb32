"""The data source for semantic segmentation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from muster import ConfigError, Data, DataError, DataSpec, Examples, register
from muster.bounds import Natural, PathOrUrl
from muster.data.discovery import paths
from muster.data.discovery.paths import PathSetting
from muster.data.formats.detection import coco
from muster.data.formats.detection.coco_panoptic import CocoPanoptic
from muster.data.formats.masks import dataset, from_objects
from muster.data.io.images import size_of
from muster.tasks.detection.sources import ImageSize, Side
from muster.tasks.instance.sources import instances
from muster.tasks.panoptic.sources import segments, stuff_scenes

Label = Natural | str
Classes = Sequence[str] | Mapping[str, Label | tuple[Natural, Natural, Natural]] | Path | None

_MAX_AUTO_SIZE = 512


@register.data
def masks(
    trained: DataSpec | None,
    /,
    *,
    path: PathOrUrl | None = None,
    annotations: PathSetting = None,
    images: PathSetting = None,
    mask_suffix: str | None = None,
    classes: Classes = None,
    ignore_label: Literal["auto"] | Label | Sequence[Label] | None = "auto",
    image_size: ImageSize = "auto",
    min_size: Side = 32,
) -> Data:
    """Images with semantic masks, as image files or in COCO's JSON. Without a path, digit scenes.

    Args:
        path: The data set's folder, a list of images with their masks, or a COCO file.
        annotations: The folder of masks or the COCO file, or one per split: {train:a,val:b}.
        images: The image folder, or one per split, if it is not beside the masks.
        mask_suffix: What ends the stem of each mask, as `_labelIds` does, if that is not clear.
        classes: The names in the order of their ids, a mapping of each name to its id or its
            colour, or a file with either. Null finds such a file, or else takes the masks' values.
        ignore_label: The ids, names or `#rrggbb` colours that are neither trained on nor scored.
            `auto` is a class named void or ignore, and 255 unless the only other value is 0.
        image_size: The model's input size, as one number or [height,width]. `auto` is the median
            image's, with at most 512 pixels on the longer side.
        min_size: The fewest pixels on the longer side of an `auto` size. Thin objects need more.
    """
    locations = paths.resolve_locations(path, annotations, images) if path or annotations else []
    if images and not locations:
        raise ConfigError("data.images: this needs data.annotations or data.path.")
    if locations and (mask_suffix or not _find_coco(locations[0])):
        data = dataset.read(locations, mask_suffix, classes, ignore_label, trained)
    elif classes or mask_suffix:
        raise ConfigError(
            f"data.{'classes' if classes else 'mask_suffix'}: this is for mask files."
        )
    else:
        source: Any = _find_coco(locations[0]) if locations else None
        objects = (
            source(None, path=path, annotations=annotations, images=images)
            if source
            else stuff_scenes(validation=50)
        )
        ignored = (
            [] if ignore_label in ("auto", None) else np.ravel(cast(Any, ignore_label)).tolist()
        )
        data = from_objects.convert(objects, ignored, trained)
    if image_size == "auto":
        size = (
            trained.input_shape[:2]
            if trained
            else _find_size(cast(Examples, next(iter(data.splits.values()))), min_size)
        )
        data = dataclasses.replace(data, guesses={**data.guesses, "data.image_size": list(size)})
    else:
        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        data = dataclasses.replace(
            data, guesses={k: x for k, x in data.guesses.items() if k != "data.image_size"}
        )
    return dataclasses.replace(data, spec=dataclasses.replace(data.spec, input_shape=(*size, 3)))


def _find_coco(location: paths.DataLocation) -> Any:
    """Returns the source that reads the location's COCO files, or None if it has none."""
    tree = location.tree.with_only(location.file) if location.file else location.tree
    with suppress(DataError):
        return CocoPanoptic().find(tree) and segments
    return instances if coco.find(tree) else None


def _find_size(examples: Examples, least: int) -> tuple[int, ...]:
    picks = range(0, len(examples), len(examples) // 64 + 1)
    size = np.median([size_of(examples[index]["image"]) for index in picks], axis=0)
    scale = max(min(size.max(), _MAX_AUTO_SIZE), least) / size.max()
    return tuple(32 * max(round(side * scale / 32), 1) for side in size)
