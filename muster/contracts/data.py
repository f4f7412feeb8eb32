"""What a data source hands to the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

Example = Mapping[str, Any]


class Examples(Protocol):
    """A split. The same index always gives the same example."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@dataclass(frozen=True)
class DataSpec:
    """What a model must know of the data. It is saved with the run.

    Attributes:
        input_shape: Shape of one prepared input, without the batch axis.
        classes: Class names. A label is an index into them.
        class_ids: The id that the user's files give each class, where they give one.
        facts: Anything else that a task or model needs, as values that JSON can hold.
    """

    input_shape: tuple[int, ...]
    classes: tuple[str, ...] = ()
    class_ids: tuple[int, ...] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Lists and NumPy scalars are welcome, but specs must compare equal and fit in JSON.
        for name, kind in (("input_shape", int), ("classes", str), ("class_ids", int)):
            object.__setattr__(self, name, tuple(map(kind, getattr(self, name))))


@dataclass(frozen=True)
class Problem:
    """Something wrong in the user's files. `kind` says what, and what was done about it.

    `bad` marks a bad example, which `data.bad_examples=stop` refuses. Without it, this is a note.
    """

    kind: str
    file: str
    detail: str
    bad: bool = True


@dataclass(frozen=True)
class Data:
    """A data set.

    Attributes:
        spec: Shapes and classes.
        splits: `train`, and optionally `validation` and `test`. Each is a sequence of
            examples, or a dict of arrays whose first axis runs over the examples.
        description: A few words for the run's header.
        fingerprint: Changes when the content does, and not when it moves. Without one,
            Muster hashes arrays whole and other splits by a sample of their examples.
        problems: Faults found while reading, reported before training starts.
    """

    spec: DataSpec
    splits: Mapping[str, Examples | Mapping[str, Any]]
    description: str = ""
    fingerprint: str | None = None
    problems: Sequence[Problem] = ()
