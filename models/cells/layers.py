"""The Keras classes of cell networks. Importing this loads TensorFlow, so do it in a function.

They are subclassed because a functional model traces every layer once more as it is built,
and a supernet has thousands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tensorflow.python.ops import cond_v2

from muster.contracts import keras, next_seed, tf
from muster.models.cells.genotype import KINDS, NONE, UNUSED, edge_count, edges_of

Layer: Any = keras.layers.Layer
Model: Any = keras.Model


def _as_written(call: Callable[..., Any]) -> Any:
    """Spares a method AutoGraph's rewriting, but unlike `do_not_convert` not the layers in it."""
    call.autograph_info__ = None  # type: ignore[attr-defined]
    return call


class Chain(Layer):  # type: ignore[misc]
    """Layers and plain functions, one after another."""

    def __init__(self, steps: Sequence[Any], name: str | None = None) -> None:
        super().__init__(name=name)
        self.steps = list(steps)

    @_as_written
    def call(self, x: tf.Tensor) -> tf.Tensor:
        for step in self.steps:
            x = step(x)
        return x


class Joined(Chain):
    """Layers side by side, with their channels concatenated."""

    @_as_written
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([step(x) for step in self.steps], axis=-1)


class DropPath(Layer):  # type: ignore[misc]
    """In training, zeroes each example with a probability, and scales the others up."""

    def __init__(self, rate: float) -> None:
        super().__init__(name="drop_path")
        self.rate = rate

    @_as_written
    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return x
        kept = tf.random.stateless_uniform([tf.shape(x)[0], 1, 1, 1], next_seed()) >= self.rate
        return x * tf.cast(kept, x.dtype) / (1 - self.rate)


class Candidates(Layer):  # type: ignore[misc]
    """An edge of the supernet. `options` has a layer for each operation, and None for `none`."""

    def __init__(self, options: Sequence[Any], stride: int, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.options, self.stride = list(options), stride

    @_as_written
    def call(self, x: tf.Tensor, choice: tf.Tensor) -> tf.Tensor:
        """`choice` is a weight for each operation, or the index of the only one to compute."""
        if choice.shape.rank:
            pairs = zip(tf.unstack(tf.cast(choice, x.dtype)), self.options, strict=True)
            return tf.add_n([weight * layer(x) for weight, layer in pairs if layer is not None])
        # An index that is out of range, as `UNUSED` is, takes the last branch.
        branches: list[Callable[[], Any]] = [partial(layer, x) for layer in self.options]
        branches.append(lambda: tf.zeros_like(x[:, :: self.stride, :: self.stride]))
        if tf.executing_eagerly():
            return branches[int(choice)]()
        # As `tf.switch_case`, whose lowered form visits each op of the branches that it skips.
        return cond_v2.indexed_case(choice, branches, lower_using_switch_merge=False)


class Cell(Layer):  # type: ignore[misc]
    """Nodes that each sum some edges from earlier states, concatenated.

    Args:
        kind: One of `KINDS`.
        entries: Bring each of the two inputs to the cell's width.
        edges: Those of all nodes, in order.
        sources: For each node, the state that each of its edges reads.
    """

    def __init__(
        self,
        kind: str,
        entries: Sequence[Any],
        edges: Sequence[Any],
        sources: Sequence[Sequence[int]],
        name: str,
    ) -> None:
        super().__init__(name=name)
        self.kind, self.entries, self.edges, self.sources = kind, entries, edges, sources

    @_as_written
    def call(self, inputs: Sequence[tf.Tensor], choices: Any = None) -> tf.Tensor:
        states = [entry(x) for entry, x in zip(self.entries, inputs, strict=True)]
        edges = iter(
            self.edges
            if choices is None
            else [partial(e, choice=c) for e, c in zip(self.edges, choices, strict=True)]
        )
        for sources in self.sources:
            states.append(tf.add_n([next(edges)(states[source]) for source in sources]))
        return tf.concat(states[2:], axis=-1)


class CellNetwork(Model):  # type: ignore[misc]
    """A stem, cells that each read the two before them, and a head.

    Args:
        auxiliary: A second head, on the last reduction cell.
    """

    def __init__(
        self, stem: Any, cells: Sequence[Cell], head: Any, auxiliary: Any, name: str
    ) -> None:
        super().__init__(name=name)
        self.stem, self.cells, self.head, self.auxiliary = stem, list(cells), head, auxiliary

    def choices(self) -> Sequence[Any]:
        """For each kind of cell, what its edges are told."""
        return [None] * len(KINDS)

    @_as_written
    def call(self, images: tf.Tensor, training: bool = False, choices: Any = None) -> Any:
        by_kind = dict(zip(KINDS, choices or self.choices(), strict=True))
        states = [self.stem(images)] * 2
        for cell in self.cells:
            states = [states[1], cell(states, choices=by_kind[cell.kind])]
            if cell.kind == "reduction":
                reduced = states[1]
        logits = self.head(states[1])
        if self.auxiliary is None:
            return logits
        return {"logits": logits, "auxiliary": self.auxiliary(reduced)}


class Supernet(CellNetwork):
    """Every operation on every edge.

    Attributes:
        operations: Their names.
        nodes: In a cell.
    """

    def __init__(
        self, stem: Any, cells: Sequence[Cell], head: Any, operations: Sequence[str], nodes: int
    ) -> None:
        super().__init__(stem, cells, head, None, "supernet")
        self.operations, self.nodes = tuple(operations), nodes

    def everything(self) -> Sequence[Any]:
        """The choices that run, and so build, each operation."""
        return [[tf.ones(len(self.operations))] * edge_count(self.nodes)] * len(KINDS)


class MixedSupernet(Supernet):
    """Each edge is the sum of its operations, weighted by the softmax of a row of `alphas`."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.alphas = [
            self.add_weight(
                f"architecture/{kind}",
                (edge_count(self.nodes), len(self.operations)),
                initializer=keras.initializers.RandomNormal(stddev=1e-3),
                experimental_autocast=False,
            )
            for kind in KINDS
        ]

    def choices(self) -> Sequence[Any]:
        return [tf.unstack(tf.nn.softmax(table)) for table in self.alphas]


class PathSupernet(Supernet):
    """Computes only the operations on `path`, a variable in the form that `Genotype` reads."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        assert NONE not in self.operations
        first = np.full((len(KINDS), edge_count(self.nodes)), UNUSED)
        for node in range(self.nodes):
            first[:, edges_of(node)][:, :2] = 0
        self.path = self.add_weight(
            "architecture/path",
            first.shape,
            tf.int64,  # A GPU holds no int32 variable.
            lambda *_, **__: tf.constant(first, tf.int64),
            trainable=False,
        )

    def choices(self) -> Sequence[Any]:
        return [tf.unstack(row) for row in tf.unstack(tf.cast(self.path, tf.int32))]

    def variables_by_choice(self) -> list[list[tf.Variable]]:
        """What each operation trains, by kind of cell, edge and operation, in that order."""
        return [
            [
                variable
                for cell in self.cells
                if cell.kind == kind
                for variable in cell.edges[edge].options[operation].trainable_weights
            ]
            for kind in KINDS
            for edge in range(edge_count(self.nodes))
            for operation in range(len(self.operations))
        ]
