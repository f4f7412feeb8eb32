"""The data source for instance segmentation."""

from __future__ import annotations

from pathlib import Path

from muster.contracts import Data, DataSpec
from muster.data import outlines
from muster.registry import register
from muster.tasks.detection.sources import FORMATS, ImageSize, read_boxes, scenes


@register.data
def instances(
    trained: DataSpec | None, /, *, path: Path | None = None, image_size: ImageSize = "auto"
) -> Data:
    """As `boxes`, with the masks that COCO JSON holds. Without a path, the digit scenes.

    Args:
        path: A data set's folder, or one COCO file.
        image_size: As for `data=boxes`.
    """
    if path is None:
        return scenes(image_size=image_size)
    formats = {**FORMATS, "COCO": outlines.CocoWithMasks()}
    return outlines.checked(read_boxes(path, formats, image_size, trained))
