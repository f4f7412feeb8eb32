"""Presents a split as the tiles of its examples, for a task that scores them in parts."""

from __future__ import annotations

import numpy as np

from muster.contracts import DataSpec, Example, Examples
from muster.contracts.data import BadExampleError
from muster.contracts.hooks import PredictsOnTiles


class Tiles:
    """Each example once for each of its tiles, in order.

    Attributes:
        owners: The index of each tile's example.
        tiles: What the task has listed for each.
    """

    def __init__(self, examples: Examples, task: PredictsOnTiles, spec: DataSpec) -> None:
        self._examples, self.tiles, owners = examples, list[object](), []
        for index in range(len(examples)):
            try:
                own = list(task.list_tiles(examples[index], spec))
            except BadExampleError:  # The loader meets it again, and reports it.
                own = [(0, 0)]
            self.tiles += own
            owners += [index] * len(own)
        self.owners = np.array(owners)

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> Example:
        return {**self._examples[int(self.owners[index])], "tile": self.tiles[index]}
