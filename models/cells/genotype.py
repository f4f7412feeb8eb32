"""A genotype: for each node of the two cells, its two inputs and the operation on each."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import ConfigError
from muster.registry import register

FORMAT = 1
FILE = "genotype.json"
KINDS = ("normal", "reduction")
NONE = "none"
UNUSED = -1
"""In a path, an edge that carries no operation."""

_LARGEST_FILE = 2**20

Edge = tuple[str, int]
"""An operation, and the state that it reads: 0 and 1 are the cell's inputs, 2 its first node."""
Cell = tuple[tuple[Edge, ...], ...]


def edges_of(node: int) -> slice:
    """Where a node's edges, one from each earlier state, lie among those of a cell."""
    first = node * (node + 3) // 2
    return slice(first, first + node + 2)


def edge_count(nodes: int) -> int:
    return edges_of(nodes).start  # type: ignore[no-any-return]


def node_count(edges: int) -> int:
    return next(nodes for nodes in range(edges + 1) if edge_count(nodes) == edges)


@dataclass(frozen=True)
class Genotype:
    """The cell that keeps the size of its input, and the one that halves it."""

    normal: Cell
    reduction: Cell

    @classmethod
    def of_path(cls, path: np.ndarray, operations: Sequence[str]) -> Genotype:
        """A path has a row for each cell, with an operation's index or `UNUSED` for each edge."""
        nodes = [edges_of(node) for node in range(node_count(path.shape[1]))]
        normal, reduction = (
            tuple(
                tuple((operations[k], source) for source, k in enumerate(row[own]) if k != UNUSED)
                for own in nodes
            )
            for row in path
        )
        return cls(normal, reduction)

    @classmethod
    def strongest(cls, weights: np.ndarray, operations: Sequence[str]) -> Genotype:
        """Keeps each node's two strongest edges, given weights by cell, edge and operation."""
        weights = np.where(np.array(operations) == NONE, -np.inf, weights)
        path = np.full(weights.shape[:2], UNUSED)
        for row, table in zip(path, weights, strict=True):
            for own in map(edges_of, range(node_count(len(table)))):
                kept = np.argsort(-table[own].max(axis=1), kind="stable")[:2]
                row[own][kept] = table[own][kept].argmax(axis=1)
        return cls.of_path(path, operations)

    @classmethod
    def parse(cls, text: str | bytes) -> Genotype:
        """Reads the JSON that `as_json` gives. Raises ValueError with the reason."""
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"this is no JSON ({error}).") from None
        if not isinstance(content, dict) or not {"format", *KINDS} <= content.keys():
            raise ValueError("a genotype has the keys format, normal and reduction.")
        if content["format"] != FORMAT:
            raise ValueError(f"it has format {content['format']}, and this Muster reads {FORMAT}.")
        return cls(*(_cell(kind, content[kind]) for kind in KINDS))

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "normal": self.normal, "reduction": self.reduction}

    def as_file(self) -> bytes:
        """With a line for each node, to be read and edited."""
        cells = (
            f' "{kind}": [\n' + ",\n".join(f"  {json.dumps(n)}" for n in getattr(self, kind))
            for kind in KINDS
        )
        return (f'{{\n "format": {FORMAT},\n' + "\n ],\n".join(cells) + "\n ]\n}\n").encode()


def inlined(setting: str) -> str:
    """A setting's file or run folder as its JSON, so that a config needs nothing beside it."""
    text: str | bytes = setting
    if not setting.lstrip().startswith('{"'):
        path = Path(setting).expanduser().absolute()
        path = path / FILE if path.is_dir() else path
        if not path.is_file():
            raise ValueError(f"there is no file {path}.")
        try:
            with path.open("rb") as file:
                text = file.read(_LARGEST_FILE)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    return json.dumps(Genotype.parse(text).as_json(), separators=(",", ":"))


def _cell(kind: str, nodes: Any) -> Cell:
    if not isinstance(nodes, list) or not nodes:
        raise ValueError(f"{kind} must be a list of nodes.")
    for number, node in enumerate(nodes):
        where = f"node {number + 2} of the {kind} cell"
        pairs = isinstance(node, list) and all(isinstance(x, list) and len(x) == 2 for x in node)
        if not pairs or len(node) != 2:
            raise ValueError(f'{where} must be two pairs, as in [["skip", 0], ["skip", 1]].')
        for operation, source in node:
            if type(source) is not int or not 0 <= source < number + 2:
                raise ValueError(f"{where} reads {source!r}, but can read only 0 to {number + 1}.")
            if operation == NONE:
                raise ValueError(f"{where} has the operation none, which is no edge.")
            try:
                register.lookup("operation", str(operation))
            except ConfigError as error:
                raise ValueError(f"{where}: {error}") from None
    return tuple(tuple((operation, source) for operation, source in node) for node in nodes)


# What the DARTS paper found on CIFAR-10 with second-order updates.
PUBLISHED = Genotype(
    normal=(
        (("separable_3x3", 0), ("separable_3x3", 1)),
        (("separable_3x3", 0), ("separable_3x3", 1)),
        (("separable_3x3", 1), ("skip", 0)),
        (("skip", 0), ("dilated_3x3", 2)),
    ),
    reduction=(
        (("max_pool_3x3", 0), ("max_pool_3x3", 1)),
        (("skip", 2), ("max_pool_3x3", 1)),
        (("max_pool_3x3", 0), ("skip", 2)),
        (("skip", 2), ("max_pool_3x3", 1)),
    ),
)
