"""Parses a sweep's overrides into a search space."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, cast

import numpy as np
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from muster.compat.hydra_internals import to_python_value
from muster.config import overrides
from muster.config.compose import Composer, translate_hydra_errors
from muster.contracts import ConfigError
from muster.contracts.limits import TRIALS
from muster.registry.keys import is_nested
from muster.registry.parts import list_names

Point = dict[str, Any]  # A value for each swept key.

_MAX_CORNERS = 64


@dataclass(frozen=True)
class Choice:
    """A categorical dimension: the listed values of one key, or of several paired keys."""

    keys: tuple[str, ...]
    values: tuple[tuple[Any, ...], ...]
    ordered: bool = False  # Values from `range` have an order that a sampler can use.

    def points(self) -> list[Point]:
        return [dict(zip(self.keys, values, strict=True)) for values in self.values]

    def sample(self, rng: np.random.Generator, count: int) -> list[Point]:
        """Returns all points, in a random order."""
        points = self.points()
        return [points[index] for index in rng.permutation(len(points))]

    def points_by_label(self) -> dict[str, Point]:
        """Returns the points by label, in an order that `shuffle()` does not change."""
        labels = (" ".join(map(overrides.quote_value, values)) for values in self.values)
        return dict(sorted(zip(labels, self.points(), strict=True), key=lambda pair: pair[0]))

    def __str__(self) -> str:
        return f"{' '.join(self.keys)}={','.join(self.points_by_label())}"


@dataclass(frozen=True)
class Interval:
    """A continuous dimension, or an integer one if both bounds are of type int."""

    key: str
    low: float
    high: float
    log: bool

    def points(self) -> list[Point]:
        return [{self.key: self.low}, {self.key: self.high}]

    def sample(self, rng: np.random.Generator, count: int) -> list[Point]:
        """Returns `count` different points, or all if there are fewer."""
        low, high = self.low, self.high
        if isinstance(low, int) and isinstance(high, int):
            offsets = rng.choice(high - low + 1, min(count, high - low + 1), replace=False)
            return [{self.key: low + offset} for offset in offsets.tolist()]
        shares = rng.random(count)
        values = low * (high / low) ** shares if self.log else low + (high - low) * shares
        return [{self.key: value} for value in values.tolist()]

    def __str__(self) -> str:
        return f"{self.key}={'log ' if self.log else ''}interval({self.low},{self.high})"


@dataclass(frozen=True)
class SweepSpace:
    """The overrides that all trials share, and the dimensions in which they differ.

    Attributes:
        repeats: The seeds and folds with which each point of `dimensions` is run.
    """

    fixed: tuple[str, ...]
    dimensions: tuple[Choice | Interval, ...]
    repeats: tuple[Choice, ...] = ()

    @classmethod
    def parse(cls, composer: Composer, lines: Sequence[str]) -> SweepSpace:
        by_key = {}
        for line in lines:
            override = overrides.parse_override(line, sweeping=True)
            by_key[override.key_or_group] = (line, override)  # The last one wins, as in Hydra.
        fixed = [line for line, override in by_key.values() if not override.is_sweep_override()]
        swept = [override for _, override in by_key.values() if override.is_sweep_override()]
        return cls(tuple(fixed), tuple(_parse_dimension(composer, override) for override in swept))

    @cached_property
    def swept(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.points()[0]]

    def describe(self) -> list[str]:
        """Returns the dimensions as text that is the same on every launch."""
        return sorted(map(str, (*self.dimensions, *self.repeats)))

    def repeat_over(self, key: str, values: Iterable[int]) -> SweepSpace:
        repeat = Choice((key,), tuple((value,) for value in values))
        return SweepSpace(self.fixed, self.dimensions, (*self.repeats, repeat))

    def repeat(self, point: Point) -> list[Point]:
        """Returns the point with each combination of the seeds and folds."""
        return list(_combine([[point], *(repeat.points() for repeat in self.repeats)]))

    def overrides_for(self, point: Mapping[str, Any]) -> list[str]:
        swept = [f"{key}={overrides.quote_value(value)}" for key, value in point.items()]
        lines = [x for x in self.fixed if x.partition("=")[0].lstrip("+") not in point] + swept
        return [line for line in lines if self._applies(line.partition("=")[0].lstrip("+"), point)]

    def _applies(self, key: str, point: Mapping[str, Any]) -> bool:
        """A key such as `task.loss.focal.gamma` is only for the trials that choose that part."""
        for dimension in (d for d in self.dimensions if isinstance(d, Choice)):
            for column, swept in enumerate(dimension.keys):
                name, _, setting = key.removeprefix(f"{swept}.").partition(".")
                if key.startswith(f"{swept}.") and setting and is_nested(swept) and swept in point:
                    is_swept = any(name in list_names(row[column]) for row in dimension.values)
                    return name in list_names(point[swept]) or not is_swept
        return True

    def zip_keys(self, keys: Sequence[str]) -> SweepSpace:
        """Returns the space with the lists of `keys` zipped into one dimension."""
        if not keys:
            return self
        paired = [d for d in self.dimensions if isinstance(d, Choice) and d.keys[0] in keys]
        lengths = {dimension.keys[0]: len(dimension.values) for dimension in paired}
        if len(paired) < 2 or set(keys) != lengths.keys() or len(set(lengths.values())) > 1:
            counts = ", ".join(f"{k} has {lengths.get(k, 'no list of')} values" for k in keys)
            raise ConfigError(
                f"search.paired needs two or more keys that are swept over lists of one length, "
                f"but {counts}."
            )
        columns = ([value for (value,) in dimension.values] for dimension in paired)
        pair = Choice(tuple(lengths), tuple(zip(*columns, strict=True)))
        rest = (pair if d is paired[0] else d for d in self.dimensions if d not in paired[1:])
        return SweepSpace(self.fixed, tuple(rest))

    def grid(self) -> list[Point]:
        """Returns every combination, with the last key changing fastest."""
        for dimension in self.dimensions:
            if isinstance(dimension, Interval):
                raise ConfigError(
                    f"{dimension.key}: a grid cannot cover an interval. List the values, or add "
                    "search=tpe or search=random."
                )
        if (size := self._size() * len(self.repeat({}))) > TRIALS.value:
            raise ConfigError(
                f"The grid has {size:,} trials, and the limit is {TRIALS.value:,} "
                f"({TRIALS.variable}). To try a part of it, add search=random or search=tpe."
            )
        points = ({k: v for k, v in x.items() if self._applies(k, x)} for x in self._product())
        distinct: dict[object, Point] = {}
        for number, point in enumerate(points):  # Those that have lost a key may now be the same.
            distinct.setdefault(number if len(point) == len(self.swept) else repr(point), point)
        return list(distinct.values())

    def corners(self) -> list[Point]:
        """Returns the points to validate: every combination of bounds and choices, if few."""
        return list(self._product()) if self._size() <= _MAX_CORNERS else self.extremes()

    def extremes(self) -> list[Point]:
        """Returns each bound and each distinct choice once, with the other keys at their first."""
        first, points = next(self._product()), dict[str, Point]()
        for dimension in self.dimensions:
            by_types = defaultdict(list)
            for point in dimension.points():
                by_types[tuple(map(type, point.values()))].append(point)
            for types, values in by_types.items():
                if {*types} <= {int, float}:  # Numbers are checked against bounds.
                    values = [f(values, key=itemgetter(k)) for k in values[0] for f in (min, max)]
                step = -(-len(values) // _MAX_CORNERS)
                points |= {repr(first | point): first | point for point in values[::step]}
        return list(({repr(first): first} | points).values())

    def _size(self) -> int:
        return math.prod(len(dimension.points()) for dimension in self.dimensions)

    def shuffled(self, rng: np.random.Generator, count: int) -> Iterator[Point]:
        """Yields the combinations of each dimension's values, with up to `count` of an interval."""
        return _combine(dimension.sample(rng, count) for dimension in self.dimensions)

    def _product(self) -> Iterator[Point]:
        return _combine(dimension.points() for dimension in self.dimensions)


def _combine(dimensions: Iterable[Sequence[Point]]) -> Iterator[Point]:
    for parts in itertools.product(*dimensions):
        yield {key: value for part in parts for key, value in part.items()}


def _parse_dimension(composer: Composer, override: Override) -> Choice | Interval:
    key, sweep, line = override.key_or_group, override.value(), override.input_line
    if key.split(".")[0] in ("search", "sweep_dir") or override.is_hydra_override():
        raise ConfigError(f"{line}: the sweep's own settings cannot be swept.")
    tags = set(getattr(sweep, "tags", ()))
    if isinstance(sweep, IntervalSweep):
        if unknown := tags - {"log"}:
            raise ConfigError(f"{line}: the only tag is log, not {min(unknown)}.")
        low, high = cast(float, sweep.start), cast(float, sweep.end)
        if low >= high or (tags and low <= 0):
            raise ConfigError(f"{line}: the bounds must increase, and on a log scale be above 0.")
        return Interval(key, low, high, log=bool(tags))
    if tags:
        raise ConfigError(f"{line}: a tag applies only to an interval.")
    override.config_loader = composer.hydra.config_loader  # for glob()
    with translate_hydra_errors(composer):
        choices = list(itertools.islice(override.sweep_iterator(), TRIALS.value + 1))
    if not 0 < len(choices) <= TRIALS.value:
        raise ConfigError(
            f"{line}: this must give between 1 and {TRIALS.value:,} values. {TRIALS.advice}"
        )
    values = tuple((to_python_value(value),) for value in choices)
    return Choice((key,), values, ordered=isinstance(sweep, RangeSweep) and not sweep.shuffle)
