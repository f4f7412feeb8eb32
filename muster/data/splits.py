"""Turns what a source returned into training and validation splits with a fingerprint."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from muster.contracts import ConfigError, Data, DataError, DataSpec, Example, Examples
from muster.contracts.seeds import stream
from muster.data.pairs import as_example
from muster.data.streams import Stream, is_dataset

DEFAULT_HOLDOUT = 0.2

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_SAMPLED = 64

log = logging.getLogger("muster")


def split_named(text: str) -> str | None:
    """The split that a file or folder name speaks of, as `instances_val2017` does."""
    words = [word for word in re.findall(r"[a-z]+", text.lower()) if word in _SPLIT_WORDS]
    return _SPLIT_WORDS[words[-1]] if words else None


class Columns:
    """A split given as a dict of arrays."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        lengths = {name: len(a) if a.ndim else None for name, a in self.arrays.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise DataError(f"The arrays of a split must have one length, but have {lengths}.")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index: int) -> Example:
        return {name: array[index] for name, array in self.arrays.items()}


class Subset:
    """Some examples of another split."""

    def __init__(self, examples: Examples, indices: np.ndarray) -> None:
        self._examples, self._indices = examples, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._examples[int(self._indices[index])]


class Mixture:
    """A training split of several tables, each of which fills a fixed share of every batch.

    Args:
        examples: Those of all tables.
        members: The indices of each table's examples, by the table's name.
        shares: Each table's weight.
    """

    def __init__(
        self, examples: Examples, members: Mapping[str, np.ndarray], shares: Mapping[str, float]
    ) -> None:
        if empty := [name for name, indices in members.items() if not len(indices)]:
            raise DataError(f"The table {empty[0]} has no training examples.")
        self._examples, self.members, self._shares = examples, members, shares

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def counts(self, batch_size: int) -> dict[str, int]:
        """Each table's examples in a batch."""
        total = sum(self._shares.values())
        exact = {name: batch_size * self._shares[name] / total for name in self.members}
        if any(abs(count - round(count)) > 1e-6 or count < 0.5 for count in exact.values()):
            raise ConfigError(
                f"trainer.batch_size={batch_size} does not divide into the tables' shares: "
                + ", ".join(f"{count:g} from {name}" for name, count in exact.items())
            )
        return {name: round(count) for name, count in exact.items()}

    def only(self, indices: np.ndarray) -> Mixture:
        members = {
            name: np.flatnonzero(np.isin(indices, own)) for name, own in self.members.items()
        }
        return Mixture(Subset(self._examples, indices), members, self._shares)


def standardise(data: Any, source: str) -> tuple[Data, dict[str, Examples]]:
    """Checks a source's result. Gives it a fingerprint, and its splits their usual names."""
    plain = not isinstance(data, Data)
    by_name = isinstance(data, Mapping) and all(str(key).lower() in _SPLIT_WORDS for key in data)
    given = data.splits if not plain else data if by_name else {"train": data}
    splits: dict[str, Examples] = {}
    for word, split in given.items():
        if (name := _SPLIT_WORDS.get(word.lower(), word)) in splits:
            raise DataError(f"data={source} has two splits that both mean {name}.")
        splits[name] = _examples(split, f"data={source}: the split {word!r}")
    if not splits:
        raise DataError(f"data={source} has no splits.")
    if plain:
        data = Data(_spec_of(splits), splits)
    fingerprint = data.fingerprint or _fingerprint(splits)
    return dataclasses.replace(data, fingerprint=fingerprint), splits


def _examples(split: Any, where: str) -> Examples:
    examples: Any = split
    if is_dataset(split):
        examples = Stream(split)
    elif isinstance(split, Mapping | tuple) or hasattr(split, "__array__"):
        examples = Columns(as_example(split))
    if not (hasattr(examples, "__len__") and hasattr(examples, "__getitem__")):
        raise DataError(
            f"{where} is a {type(split).__name__}. Give (features, labels), a dict of arrays, a "
            "sequence of dicts, or a tf.data.Dataset."
        )
    if not len(examples):
        raise DataError(f"{where} has no examples.")
    if not isinstance(examples[0], Mapping):
        raise DataError(
            f'{where} holds a {type(examples[0]).__name__}, not a dict such as {{"input": x, '
            '"label": y}. For two arrays, give the tuple (x, y).'
        )
    checked: Examples = examples
    return checked


def _spec_of(splits: Mapping[str, Examples]) -> DataSpec:
    """For a source that states none. Whole arrays of small whole-number labels are classes."""
    example = next(iter(splits.values()))[0]
    shape, label = np.shape(example.get("input", ())), np.asarray(example.get("label", ()))
    columns = [
        split.arrays["label"]
        for split in splits.values()
        if isinstance(split, Columns) and "label" in split.arrays
    ]
    if label.dtype.kind in "iu" and label.size == 1 and len(columns) == len(splits):
        labels = np.concatenate(columns)
        if labels.min() >= 0 and labels.max() < len(labels):
            return DataSpec(shape, tuple(map(str, range(labels.max() + 1))))
    facts = {"label_shape": list(label.shape)} if "label" in example else {}
    return DataSpec(shape if "input" in example else (), facts=facts)


def with_validation(
    splits: Mapping[str, Examples], holdout: float | None, seed: int
) -> dict[str, Examples]:
    """The splits, with `train` and `validation` among them."""
    result = dict(splits)
    if "train" not in result:
        raise DataError(f"The data has no train split, only: {', '.join(result) or 'nothing'}.")
    if isinstance(result["train"], Stream):
        log.warning("A tf.data.Dataset keeps its own order and state, so a resume is not exact.")
    if holdout is None and "validation" in result:
        return result
    if holdout is None and "test" in result:
        log.warning(
            "The data has no validation split, so its test split serves as one. A best score "
            "picked on it is optimistic. To keep it unseen, set data.holdout=0.2."
        )
        return result | {"validation": result["test"]}
    train = result["train"]
    if isinstance(train, Stream):
        raise DataError(
            "Muster cannot hold out part of a tf.data.Dataset, which may shuffle. Return "
            '{"train": ..., "validation": ...}.'
        )
    if len(train) < 2:
        raise DataError("The data has one example: too few to hold some out for validation.")
    count = min(max(round((holdout or DEFAULT_HOLDOUT) * len(train)), 1), len(train) - 1)
    order = _stratified(stream(seed, "holdout").permutation(len(train)), train)
    log.info("Holding out %d of %d training examples for validation.", count, len(train))
    kept = np.sort(order[count:])
    return result | {
        "train": train.only(kept) if isinstance(train, Mixture) else Subset(train, kept),
        "validation": Subset(train, np.sort(order[:count])),
    }


def _stratified(order: np.ndarray, examples: Examples) -> np.ndarray:
    """The order with each class spread evenly along it, where examples have one class each."""
    label = np.asarray(examples[0].get("label", ()))
    if (
        label.shape != ()
        or label.dtype.kind not in "iu"
        or not isinstance(examples, Columns | list)
    ):
        return order
    labels = np.array([examples[index]["label"] for index in order.tolist()])
    places = np.zeros(len(order))
    for value in np.unique(labels):
        members = labels == value
        places[members] = (np.arange(members.sum()) + 0.5) / members.sum()
    return order[np.argsort(places, kind="stable")]


def _fingerprint(splits: Mapping[str, Examples]) -> str:
    sha = hashlib.sha256()
    for name, examples in sorted(splits.items()):
        sha.update(f"{name}:{len(examples)}".encode())
        if isinstance(examples, Columns):
            sample: list[Example] = [examples.arrays]
        elif isinstance(examples, Stream):
            sample = [{examples.layout: 0}]  # It may shuffle, so only its shapes are the same.
        else:
            picks = np.unique(np.linspace(0, len(examples) - 1, _SAMPLED).astype(int))
            sample = [examples[int(index)] for index in picks]
        for example in sample:
            for key, value in sorted(example.items()):
                sha.update(key.encode() + _content(value))
    return sha.hexdigest()


def _content(value: Any) -> bytes:
    if isinstance(value, str | os.PathLike):
        return os.fsencode(os.path.basename(value))  # A file may move with its data set.
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return b"".join(map(_content, value))
    return b"" if array.dtype == object else array.tobytes()
