"""How CARS breeds and selects paths. A path is an array in the form that `Genotype` reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from muster.models.cells.genotype import KINDS, UNUSED, edge_count, edges_of

_TRIES = 50  # Parents that are alike may have no new child, so a random path then stands in.


@dataclass(frozen=True)
class Space:
    """The paths through cells of this many nodes, with this many operations to choose from."""

    nodes: int
    operations: int

    @property
    def size(self) -> int:
        ways = (math.comb(node + 2, 2) * self.operations**2 for node in range(self.nodes))
        return int(math.prod(ways) ** len(KINDS))

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Two distinct inputs for each node, with an operation each. All paths are as likely."""
        path = np.full((len(KINDS), edge_count(self.nodes)), UNUSED, np.int64)
        for row in path:
            for node in range(self.nodes):
                inputs = rng.choice(node + 2, 2, replace=False)
                row[edges_of(node)][inputs] = rng.integers(self.operations, size=2)
        return path

    def crossed(self, one: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each node from either parent."""
        firsts = rng.random((len(KINDS), self.nodes)) < 0.5
        return np.where(np.repeat(firsts, np.arange(self.nodes) + 2, axis=1), one, other)

    def mutated(self, parent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each node kept or drawn anew."""
        return self.crossed(parent, self.draw(rng), rng)

    def distinct(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A first population."""
        return self._new([], ["random"] * count, rng)

    def offspring(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """As many new paths: a quarter by mutation, a quarter by crossover, the rest at random."""
        quarter = (len(members) + 2) // 4
        ways = ["mutation", "crossover"] * quarter + ["random"] * (len(members) - 2 * quarter)
        return self._new(list(members), ways, rng)

    def _new(
        self, members: Sequence[np.ndarray], ways: Sequence[str], rng: np.random.Generator
    ) -> np.ndarray:
        def child(way: str) -> np.ndarray:
            if way == "random":
                return self.draw(rng)
            one, other = (members[i] for i in rng.choice(len(members), 2, replace=False))
            return self.mutated(one, rng) if way == "mutation" else self.crossed(one, other, rng)

        seen, children = {path.tobytes() for path in members}, []
        for way in ways:
            tries = 0
            while (path := child(way if tries < _TRIES else "random")).tobytes() in seen:
                tries += 1
            seen.add(path.tobytes())
            children.append(path)
        return np.array(children)


def fronts(objectives: np.ndarray) -> list[list[int]]:
    """Non-dominated sorting of the rows, in each of whose columns more is better."""
    ahead, behind = objectives[:, None], objectives[None]
    dominates = np.asarray((ahead >= behind).all(axis=2) & (ahead > behind).any(axis=2))
    left, found = np.ones(len(objectives), bool), []
    while left.any():
        front = left & ~dominates[left].any(axis=0)
        found.append(np.flatnonzero(front).tolist())
        left &= ~front
    return found


def survivors(
    scores: np.ndarray, sizes: np.ndarray, count: int, rng: np.random.Generator
) -> list[int]:
    """pNSGA-III. Sorting for large sizes too protects models that are only slow to learn."""
    ranks = np.full(len(scores), len(scores))
    for sign in (-1, 1):
        for rank, front in enumerate(fronts(np.column_stack([scores, sign * sizes]))):
            ranks[front] = np.minimum(ranks[front], rank)
    return sorted(np.lexsort([rng.permutation(len(ranks)), ranks])[:count].tolist())


def chosen(scores: np.ndarray, sizes: np.ndarray, bins: int) -> list[int]:
    """Of those in the upper half of the scores' range, the best in each equal bin of sizes.

    They come smallest first. An empty bin gives none, and a tie goes to the smaller.
    """
    good = np.flatnonzero(scores >= (scores.min() + scores.max()) / 2)
    low, span = sizes[good].min(), max(np.ptp(sizes[good]), 1)
    best: dict[int, int] = {}
    for index in sorted(good.tolist(), key=lambda index: (-scores[index], sizes[index])):
        best.setdefault(min((sizes[index] - low) * bins // span, bins - 1), index)
    return [best[place] for place in sorted(best)]
