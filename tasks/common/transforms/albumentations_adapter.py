"""Runs any transform of Albumentations on an example, with the example's seed."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from muster import ConfigError, Example, register, suggest
from muster.tasks.common.transforms.lists import traits
from muster.transforms import OBJECT_FIELDS, move_annotations

_Scalar = bool | int | float | str | None


@register.transform
@traits("image")
def albumentations(
    example: Example,
    rng: np.random.Generator | None,
    /,
    *,
    transform: str,
    arguments: Mapping[str, _Scalar | Sequence[_Scalar]] | None = None,
) -> Example:
    """Any transform of Albumentations. It needs the `albumentations` extra.

    Args:
        transform: The name of its class, such as `CLAHE`.
        arguments: That class's arguments, as in {p:1,clip_limit:2}.
    """
    package, count = _import_package(), len(example.get("boxes", ()))
    inputs, options = {"image": np.ascontiguousarray(example["image"])}, {}
    if "boxes" in example:
        boxes = np.reshape(example["boxes"], (-1, 4))[:, [1, 0, 3, 2]]
        inputs |= {"bboxes": boxes.astype(np.float32), "rows": np.arange(count)}
        options["bbox_params"] = package.BboxParams("pascal_voc", ["rows"], clip=True)
    if len(example.get("masks", ())):
        inputs["masks"] = np.asarray(example["masks"], np.uint8)
    if "mask" in example:  # Albumentations fills in 0, which must mean ignored.
        inputs["mask"] = (example["mask"] + 1).astype(np.uint16)
    if np.size(example.get("keypoints", ())):  # Albumentations counts from a pixel's centre.
        inputs["keypoints"] = np.reshape(example["keypoints"], (-1, 2)).astype(np.float32) - 0.5
        options["keypoint_params"] = package.KeypointParams("xy", remove_invisible=False)
    seed = 0 if rng is None else int(rng.integers(2**31))
    step = _build(package, transform, arguments or {})
    if rng is None and step.p < 1:
        raise ConfigError(f"In evaluation, {transform} needs the argument p:1, not {step.p}.")
    outputs = package.Compose([step], seed=seed, **options)(**inputs)

    size = outputs["image"].shape[:2]
    result = {**example, "image": outputs["image"].reshape(*size, -1)}
    if "masks" in example:
        result["masks"] = np.reshape(outputs.get("masks", ()), (-1, *size)) > 0
    if "mask" in example:
        result["mask"] = outputs["mask"].astype(np.int16) - 1
    if "keypoints" in inputs:
        if len(outputs["keypoints"]) != len(inputs["keypoints"]):
            raise ConfigError(f"{transform} adds or drops keypoints, so they lose their objects.")
        result["keypoints"] = np.reshape(outputs["keypoints"], np.shape(example["keypoints"])) + 0.5
    if "boxes" in example:
        rows = np.asarray(outputs["rows"], int)
        result |= {name: np.asarray(result[name])[rows] for name in OBJECT_FIELDS if name in result}
        result["boxes"] = np.reshape(outputs["bboxes"], (-1, 4))[:, [1, 0, 3, 2]]
    return move_annotations(result, np.eye(2, 3), size)  # This fits the boxes to their masks.


def _import_package() -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask PyPI for its latest version.
    try:
        import albumentations
    except ImportError:
        raise ConfigError(
            "The albumentations transform needs the extra: pip install '.[albumentations]' in "
            "Muster's checkout."
        ) from None
    return albumentations


def _build(package: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    kind = getattr(package, name, None)
    if not (inspect.isclass(kind) and issubclass(kind, package.BasicTransform)):
        classes = (other for other in dir(package) if other[0].isupper())
        raise ConfigError(f"Albumentations has no transform {name!r}.{suggest(name, classes)}")
    known = inspect.signature(kind).parameters
    if unknown := min(arguments.keys() - known.keys(), default=None):  # It would only warn.
        raise ConfigError(f"{name} has no argument {unknown!r}.{suggest(unknown, known)}")
    try:
        return kind(**arguments)
    except ValueError as error:
        raise ConfigError(f"Albumentations refuses the arguments of {name}: {error}") from None
