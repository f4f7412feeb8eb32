"""Constrained types for settings. The registry enforces the constraints."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt


@dataclass(frozen=True)
class Check:
    """A custom validator for a setting, as in `Annotated[str, Check(function)]`.

    Attributes:
        function: Returns the setting's final value, or raises ValueError with the reason.
        external: Whether it reads the file system. It is then skipped for a value that a run has
            recorded, since a resumed run no longer needs the files that it started from.
    """

    function: Callable[[Any], Any]
    external: bool = False


@dataclass(frozen=True)
class Choice:
    """Marks an annotation as the name of a component, whose settings become nested keys.

    Attributes:
        kind: The kind of component.
        unregistered: Whether other names are accepted too.
        as_mapping: Whether the setting's value is a mapping of `name` and the component's settings.
    """

    kind: str
    unregistered: bool = False
    as_mapping: bool = False


@dataclass(frozen=True)
class NamesRun:
    """Marks a text setting that may name a run, as in `Annotated[str, NamesRun()]`.

    The setting then also takes `best:SWEEP` and `tag:NAME`, and holds the run's absolute path.
    That run is recorded as a parent.
    """


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error}).") from None
    return pattern


PositiveInt = Annotated[int, Ge(1)]
"""A whole number of at least 1."""
Natural = Annotated[int, Ge(0)]
"""A whole number of at least 0."""
Positive = Annotated[float, Gt(0)]
"""A number above 0."""
NonNegative = Annotated[float, Ge(0)]
"""A number of at least 0."""
Fraction = Annotated[float, Ge(0), Le(1)]
"""A number from 0 to 1."""
Decay = Annotated[float, Ge(0), Lt(1)]
"""A number of at least 0, and below 1."""
Pattern = Annotated[str, Check(_check_regex)]
"""A regular expression."""

BIASES_AND_NORMS = "(^|/)(bias|gamma|beta)$"
"""Matches the variables that are excluded from weight decay by default."""
