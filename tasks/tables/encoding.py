"""Turns a table's row into a vector, by scaling and vocabularies from the training split alone."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from muster import DataSpec, Example, Examples, Facts, tf
from muster.tasks.tables.sources import CATEGORIES, FACT, NUMBERS, SPELLINGS

LEARNED = "table_encoding"

_MAX_CATEGORIES = 100  # of a column. Rarer ones, and those that occur once, become all zeros.

_built: dict[int, tuple[object, TableEncoding]] = {}


def is_table(spec: DataSpec) -> bool:
    return FACT in spec.facts


def find(spec: DataSpec) -> TableEncoding:
    """Returns the spec's encoding. It is built once, since every example needs it."""
    learned = spec.facts[LEARNED]
    if (held := _built.get(id(learned))) is None:
        if len(_built) > 8:
            _built.clear()
        held = _built[id(learned)] = learned, TableEncoding(**learned)  # This keeps the id taken.
    return held[1]


def describe_row(example: Example, spec: DataSpec) -> str:
    titles = [*spec.facts[FACT]["numbers"], *spec.facts[FACT]["categories"]]
    cells = ["" if np.isnan(x) else f"{x:.12g}" for x in example[NUMBERS]] + [*example[CATEGORIES]]
    return ", ".join(f"{title}: {cell}" for title, cell in zip(titles, cells, strict=True))


def survey(spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
    """Keeps the encoding of earlier weights, unless that was for other columns."""
    known, columns = spec.facts.get(LEARNED), spec.facts[FACT]
    if known and (known["columns"], bool(known["target_mean"])) != (columns, not spec.classes):
        logging.getLogger("muster").warning("The warm start was trained on other columns.")
        known = None
    learned = known or dataclasses.asdict(_learn(splits["train"], spec))
    facts = {**spec.facts, LEARNED: learned}
    shape = (TableEncoding(**learned).width,)
    return dataclasses.replace(spec, input_shape=shape, facts=facts | Facts(pixels=False).to_dict())


@dataclass(frozen=True)
class TableEncoding:
    """The vector has the standardised numbers, flags for missing ones, and one-hot categories.

    Attributes:
        flagged: The numeric columns that have missing cells in training. Those count as the mean.
        target_mean: Empty for classes. A regression's targets are standardised too.
    """

    columns: Mapping[str, Sequence[str]]
    mean: Sequence[float]
    std: Sequence[float]
    flagged: Sequence[int]
    vocabularies: Sequence[Sequence[str]]
    target_mean: Sequence[float]
    target_std: Sequence[float]

    @property
    def width(self) -> int:
        return len(self.mean) + len(self.flagged) + sum(map(len, self.vocabularies))

    @cached_property
    def _slots(self) -> dict[tuple[int, str], int]:
        pairs = ((column, x) for column, names in enumerate(self.vocabularies) for x in names)
        return {pair: slot for slot, pair in enumerate(pairs, len(self.mean) + len(self.flagged))}

    def encode(self, example: Example) -> Example:
        vector, scaled = np.zeros(self.width, np.float32), (example[NUMBERS] - self.mean) / self.std
        is_missing, count = np.isnan(scaled), len(scaled)
        vector[:count] = np.where(is_missing, 0, scaled)
        vector[count : count + len(self.flagged)] = is_missing[list(self.flagged)]
        vector[[self._slots[x] for x in enumerate(example[CATEGORIES]) if x in self._slots]] = 1
        label = example["label"]
        if self.target_mean:
            label = ((label - self.target_mean) / self.target_std).astype(np.float32)
        return {"input": vector, "label": label}

    def encode_in_graph(
        self, numbers: Sequence[tf.Tensor], names: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        """Does the same for one row's float64 and string scalars."""
        parts = []
        if numbers:
            scaled = (tf.stack(numbers) - np.array(self.mean)) / np.array(self.std)
            is_missing = tf.math.is_nan(scaled := tf.cast(scaled, tf.float32))
            parts.append(tf.where(is_missing, 0.0, scaled))
        if self.flagged:
            parts.append(tf.gather(tf.cast(is_missing, tf.float32), list(self.flagged)))
        for name, vocabulary in zip(names, self.vocabularies, strict=True):
            spellings = {x: x for x in vocabulary} | {
                k: x for k, x in SPELLINGS.items() if x in vocabulary
            }
            if spellings:
                slots = np.array(
                    [[x == y for y in vocabulary] for x in spellings.values()], np.float32
                )
                matches = tf.cast(tf.equal(name[None], list(spellings)), tf.float32)
                parts.append(tf.reduce_sum(matches[:, None] * slots, 0))
        return tf.concat(parts, 0)

    def to_target_units(self, values: Any) -> Any:
        if not self.target_mean:
            return values
        values = tf.reshape(values, [-1, len(self.target_mean)])
        return values * np.array(self.target_std, np.float32) + np.array(
            self.target_mean, np.float32
        )


def _learn(train: Examples, spec: DataSpec) -> TableEncoding:
    rows = [train[index] for index in range(len(train))]
    numbers = np.ma.masked_invalid([row[NUMBERS] for row in rows])
    vocabularies = []
    for column in zip(*(row[CATEGORIES] for row in rows), strict=True):
        counts = sorted((-count, name) for name, count in Counter(column).items() if count > 1)
        vocabularies.append(sorted(name for _, name in counts[:_MAX_CATEGORIES]))
    targets: Any = np.ma.array([() if spec.classes else row["label"] for row in rows], float)
    flagged = np.flatnonzero(np.ma.getmaskarray(numbers).any(axis=0)).tolist()
    columns = spec.facts[FACT]
    return TableEncoding(
        columns, *_find_scaling(numbers), flagged, vocabularies, *_find_scaling(targets)
    )


def _find_scaling(values: np.ma.MaskedArray) -> tuple[list[float], list[float]]:
    mean, std = np.ma.filled(values.mean(axis=0), 0), np.ma.filled(values.std(axis=0), 0)
    is_constant = std <= 1e-12 * abs(mean)
    return mean.tolist(), np.where(is_constant, 1, std).tolist()
