"""Split names, in-memory datasets, and parts of datasets."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from muster.contracts import ConfigError, DataError, Example, Examples

FROZEN_FEATURES = "frozen_features"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}


@lru_cache(4096)
def infer_split(text: str) -> str | None:
    """Returns the split that a file or folder name mentions, as `instances_val2017` does."""
    words = [word for word in re.findall(r"[a-z]+", text.lower()) if word in SPLIT_WORDS]
    return SPLIT_WORDS[words[-1]] if words else None


def parse_split(text: str) -> str:
    """Returns the split that a table cell or a record names. Raises ValueError if there is none."""
    if (split := infer_split(text)) is None:
        raise ValueError(f"the split {text!r} is not train, val or test")
    return split


def split_or_train(split: str | None) -> str:
    """Returns the split, or `train` for `trainval` and for examples without a split."""
    return "train" if split is None or split == "trainval" else split


class ArrayDataset:
    """A dataset backed by a dict of arrays, whose first axis runs over the examples."""

    def __init__(self, arrays: Mapping[str, Any], locations: Sequence[str] = ()) -> None:
        self.locations = locations
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        lengths = {name: len(a) if a.ndim else None for name, a in self.arrays.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise DataError(f"The arrays of a split must have one length, but have {lengths}.")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index: int) -> Example:
        return {name: array[index] for name, array in self.arrays.items()}


class LocatedRows(list[Example]):
    """Examples with `locations`: each one's file and line. An ArrayDataset may have those too."""

    def __init__(self) -> None:
        self.locations: list[str] = []


class ClassIndexed(ABC):
    """A split that knows its examples' classes without reading them."""

    @property
    @abstractmethod
    def class_indices(self) -> np.ndarray | None:
        """Each example's class, or None if a label is no single class."""


class Subset:
    """The examples of another dataset at the selected indices."""

    def __init__(self, examples: Examples, indices: np.ndarray) -> None:
        self.examples, self.indices = examples, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Example:
        return self.examples[int(self.indices[index])]


@dataclass(frozen=True)
class WithFeatures:
    """A split whose examples have their features. One that could not be read has none."""

    examples: Examples
    features: Mapping[int, np.ndarray]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        known = {FROZEN_FEATURES: self.features[index]} if index in self.features else {}
        return {**self.examples[index], **known}


class Mixture:
    """A training split whose groups (`data.tables`) each fill a fixed fraction of every batch.

    `groups` maps each group's name to its indices in `examples`, and `weights` to its weight.
    """

    def __init__(
        self, examples: Examples, groups: Mapping[str, np.ndarray], weights: Mapping[str, float]
    ) -> None:
        if empty := [name for name, indices in groups.items() if not len(indices)]:
            raise DataError(f"The table {empty[0]} has no training examples.")
        self.examples, self.groups, self._weights = examples, groups, weights

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def counts(self, batch_size: int) -> dict[str, int]:
        """Returns the number of examples that each group contributes to a batch."""
        total = sum(self._weights.values())
        exact = {name: batch_size * self._weights[name] / total for name in self.groups}
        if any(abs(count - round(count)) > 1e-6 or count < 0.5 for count in exact.values()):
            raise ConfigError(
                f"trainer.batch_size={batch_size} does not divide into the tables' shares: "
                + ", ".join(f"{count:g} from {name}" for name, count in exact.items())
            )
        return {name: round(count) for name, count in exact.items()}

    def subset(self, indices: np.ndarray) -> Mixture:
        groups = {name: np.flatnonzero(np.isin(indices, i)) for name, i in self.groups.items()}
        return Mixture(Subset(self.examples, indices), groups, self._weights)


def divide(train: Examples, is_held_out: np.ndarray) -> tuple[Examples, Examples]:
    """Returns the remaining examples, and those that are held out."""
    kept = np.flatnonzero(~is_held_out)
    remainder = train.subset(kept) if isinstance(train, Mixture) else Subset(train, kept)
    return remainder, Subset(train, np.flatnonzero(is_held_out))


def random_split(
    train: Examples, fraction: float, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    """Returns the remaining examples and a random `fraction` of them. Neither is empty."""
    count = min(max(round(fraction * len(train)), 1), len(train) - 1)
    order = _stratify(rng.permutation(len(train)), train)
    return divide(train, np.isin(np.arange(len(train)), order[:count]))


def _stratify(order: np.ndarray, examples: Examples) -> np.ndarray:
    """Reorders examples so that each class is spread evenly, if each has a single class label."""
    if (labels := _class_indices(examples)) is None:
        return order
    _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True)
    within_class = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
    ranks = np.zeros(len(order))
    ranks[np.argsort(classes, kind="stable")] = (within_class + 0.5) / np.repeat(counts, counts)
    return order[np.argsort(ranks, kind="stable")]


def _class_indices(examples: Examples) -> np.ndarray | None:
    if isinstance(examples, ClassIndexed):
        return examples.class_indices
    label = np.asarray(examples[0].get("label", ()))
    is_class_index = label.shape == () and label.dtype.kind in "iu"
    if not (is_class_index and isinstance(examples, ArrayDataset | list)):
        return None
    return np.array([examples[index]["label"] for index in range(len(examples))])
