"""What a sweep's overrides span."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from muster.config import overrides
from muster.config.compose import Composer, explained
from muster.contracts import ConfigError
from muster.contracts.limits import TRIALS

Point = dict[str, Any]
"""A value for each swept key."""

_MOST_CORNERS = 64


@dataclass(frozen=True)
class Options:
    """Listed values of one key, or of several that advance together.

    Attributes:
        ordered: Whether they came from `range`, so that neighbours are alike.
    """

    keys: tuple[str, ...]
    values: tuple[tuple[Any, ...], ...]
    ordered: bool = False

    def points(self) -> list[Point]:
        return [dict(zip(self.keys, values, strict=True)) for values in self.values]

    def labelled(self) -> dict[str, Point]:
        """The points by a label each, in an order that `shuffle()` does not change."""
        labels = (" ".join(map(overrides.spell, values)) for values in self.values)
        return dict(sorted(zip(labels, self.points(), strict=True), key=lambda pair: pair[0]))

    def __str__(self) -> str:
        return f"{' '.join(self.keys)}={','.join(self.labelled())}"


@dataclass(frozen=True)
class Interval:
    """Any number between two ends, or any whole number if both ends are of type int."""

    key: str
    low: float
    high: float
    log: bool

    def points(self) -> list[Point]:
        return [{self.key: self.low}, {self.key: self.high}]

    def __str__(self) -> str:
        return f"{self.key}={'log ' * self.log}interval({self.low},{self.high})"


@dataclass(frozen=True)
class Space:
    """The overrides that all trials share, and the dimensions in which they differ."""

    fixed: tuple[str, ...]
    dimensions: tuple[Options | Interval, ...]

    @classmethod
    def read(cls, composer: Composer, lines: Sequence[str]) -> Space:
        by_key = {}
        for line in lines:
            override = overrides.read(line, sweeping=True)
            by_key[override.key_or_group] = (line, override)  # The last one wins, as in Hydra.
        return cls(
            tuple(line for line, override in by_key.values() if not override.is_sweep_override()),
            tuple(_dimension(composer, o) for _, o in by_key.values() if o.is_sweep_override()),
        )

    @property
    def swept(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.points()[0]]

    def describe(self) -> list[str]:
        """The dimensions as text that is the same on every launch."""
        return sorted(map(str, self.dimensions))

    def lines(self, point: Mapping[str, Any]) -> list[str]:
        """One trial's overrides."""
        return [*self.fixed, *(f"{key}={overrides.spell(value)}" for key, value in point.items())]

    def paired(self, keys: Sequence[str]) -> Space:
        """The space with the lists of some keys zipped into one."""
        if not keys:
            return self
        members = [d for d in self.dimensions if isinstance(d, Options) and d.keys[0] in keys]
        lengths = {member.keys[0]: len(member.values) for member in members}
        if len(members) < 2 or set(keys) != lengths.keys() or len(set(lengths.values())) > 1:
            found = ", ".join(f"{key} has {lengths.get(key, 'no list of')} values" for key in keys)
            raise ConfigError(
                f"search.paired needs two or more keys that are swept over lists of one length, "
                f"but {found}."
            )
        columns = ([value for (value,) in member.values] for member in members)
        pair = Options(tuple(lengths), tuple(zip(*columns, strict=True)))
        rest = (pair if d is members[0] else d for d in self.dimensions if d not in members[1:])
        return Space(self.fixed, tuple(rest))

    def grid(self) -> list[Point]:
        """Every combination, the last key changing fastest."""
        for dimension in self.dimensions:
            if isinstance(dimension, Interval):
                raise ConfigError(
                    f"{dimension.key}: a grid cannot cover an interval. List the values, or add "
                    "search=tpe or search=random."
                )
        if self._size() > TRIALS.value:
            raise ConfigError(
                f"The grid has {self._size():,} trials, and the limit is {TRIALS.value:,} "
                f"({TRIALS.variable}). To try a part of it, add search=random or search=tpe."
            )
        return list(self._product())

    def corners(self) -> list[Point]:
        """Points that stand for the space: all combinations of ends and options, if few.

        Otherwise each end and option occurs, with all else at its first value.
        """
        if self._size() <= _MOST_CORNERS:
            return list(self._product())
        first = next(self._product())
        points = []
        for dimension in self.dimensions:
            own = dimension.points()
            ordered = isinstance(dimension, Options) and dimension.ordered
            points += [first | point for point in ((own[0], own[-1]) if ordered else own)]
        return points

    def _size(self) -> int:
        return math.prod(len(dimension.points()) for dimension in self.dimensions)

    def _product(self) -> Iterator[Point]:
        for parts in itertools.product(*(dimension.points() for dimension in self.dimensions)):
            yield {key: value for part in parts for key, value in part.items()}


def _dimension(composer: Composer, override: Override) -> Options | Interval:
    key, sweep, line = override.key_or_group, override.value(), override.input_line
    if key.split(".")[0] in ("search", "sweep_dir") or override.is_hydra_override():
        raise ConfigError(f"{line}: the sweep's own settings cannot be swept.")
    tags = set(getattr(sweep, "tags", ()))
    if isinstance(sweep, IntervalSweep):
        if odd := tags - {"log"}:
            raise ConfigError(f"{line}: the only tag is log, not {min(odd)}.")
        low, high = cast(float, sweep.start), cast(float, sweep.end)
        if low >= high or (tags and low <= 0):
            raise ConfigError(f"{line}: the ends must rise, and on a log scale be above 0.")
        return Interval(key, low, high, log=bool(tags))
    if tags:
        raise ConfigError(f"{line}: a tag applies only to an interval.")
    override.config_loader = composer.hydra.config_loader  # for glob()
    with explained(composer):
        found = list(itertools.islice(override.sweep_iterator(), TRIALS.value + 1))
    if not 0 < len(found) <= TRIALS.value:
        raise ConfigError(
            f"{line}: this must give between 1 and {TRIALS.value:,} values. {TRIALS.advice}"
        )
    values = tuple((Override._convert_value(value),) for value in found)
    return Options((key,), values, ordered=isinstance(sweep, RangeSweep) and not sweep.shuffle)
