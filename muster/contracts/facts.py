"""A typed view of the keys in `DataSpec.facts` that the built-in components read and write."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from muster.contracts.data import DataSpec

LabelKind = Literal["single", "soft", "multi"]
_FLAGS = {"pixels", "photos", "mirrors", "masks", "one_path"}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The field names are the keys in a run's data.json. None means that a key is absent.

    Attributes:
        monitor: The metric that selects the best checkpoint, where that depends on the data.
        pixels: Whether the inputs are images with values from 0 to 255.
        photos: Whether those images are photos, which get stronger default augmentation.
        labels: Whether a label is a class index (the default), probabilities, or multi-label.
        label_shape: The shape of one label.
        class_counts: The number of training examples of each class.
        fields: The dtype and shape of each field of a `task=supervised` example.
        max_objects: The largest number of objects in one image.
        max_short_side: The most pixels that an image's shorter side has in the input.
        mirrors: Whether a horizontal flip keeps the labels valid. The default is true.
        masks: Whether a two-stage detector has a mask head. The default is true.
        stuff: The names of the panoptic classes that have no instances.
        joints: The names of the keypoints, in order.
        sequence_shape: The shape of a sequence before the task subsamples its frames.
        one_path: Whether a supernet runs a single sampled path in each step, as in CARS.
        environment: The arguments that create a Gymnasium environment.
        thresholds: The lowest score that counts, for each class. It is never stored: a task gets
            it in `picture`, and a `Serving` under `--threshold`.
    """

    monitor: str | None = None
    pixels: bool | None = None
    photos: bool | None = None
    labels: LabelKind | None = None
    label_shape: Sequence[int] | None = None
    class_counts: Sequence[float] | None = None
    fields: Mapping[str, Any] | None = None
    max_objects: int | None = None
    max_short_side: int | None = None
    mirrors: bool | None = None
    masks: bool | None = None
    stuff: Sequence[str] | None = None
    joints: Sequence[str] | None = None
    sequence_shape: Sequence[int] | None = None
    one_path: bool | None = None
    environment: Mapping[str, Any] | None = None
    thresholds: Sequence[float] | None = None

    @classmethod
    def of(cls, spec: DataSpec) -> Facts:
        """Reads the known keys, and ignores those that a user's components have added."""
        known = {k: v for k, v in spec.facts.items() if k in cls.__dataclass_fields__}
        known.update({k: bool(known[k]) for k in _FLAGS & known.keys()})
        return cls(**known)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields that are set, for `DataSpec(facts=...)`."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def add_to(self, spec: DataSpec) -> DataSpec:
        """Returns a copy of `spec` in which the fields that are set replace those keys."""
        return dataclasses.replace(spec, facts={**spec.facts, **self.to_dict()})
