"""What the formats that quantise have in common: their settings, and which ops to round."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from muster.contracts import ConfigError
from muster.contracts.bounds import PositiveInt
from muster.contracts.formats import ExportFormat

MIN_WEIGHTS = 256
"""A smaller tensor saves little, and may be a scale or a threshold."""


@dataclass(kw_only=True, eq=False)
class QuantizingFormat(ExportFormat):
    """A format for one example at a time.

    Args:
        quantize: `int8` rounds weights and activations. `float16` rounds the stored weights alone.
        calibration_examples: How many training examples give the ranges of the int8 activations.
    """

    batch_size: ClassVar[int | None] = 1

    quantize: Literal["int8", "float16"] | None = None
    calibration_examples: PositiveInt = 100

    def __post_init__(self) -> None:
        is_changed = self.calibration_examples != QuantizingFormat.calibration_examples
        if is_changed and self.quantize != "int8":
            raise ConfigError("format.calibration_examples: this needs --quantize int8.")

    @property
    def is_lossy(self) -> bool:
        return self.quantize is not None


class Op(NamedTuple):
    """A node of a graph. `has_weights` marks a convolution or a matrix product with many."""

    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    has_weights: bool


def find_network(ops: Sequence[Op]) -> list[bool]:
    """Returns which ops, in topological order, have weights or lie between two that do.

    The others resize the input or decode the outputs, where 8 bits would shift every box.
    """
    before = mark_reached(Op(op.outputs, op.inputs, op.has_weights) for op in reversed(ops))
    return [x and y for x, y in zip(mark_reached(ops), reversed(before), strict=True)]


def mark_reached(ops: Iterable[Op]) -> list[bool]:
    """Returns which ops have weights, or follow from one that does."""
    reached, marks = set[Hashable](), []
    for op in ops:
        marks.append(op.has_weights or not reached.isdisjoint(op.inputs))
        reached.update(op.outputs if marks[-1] else ())
    return marks
