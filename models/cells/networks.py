"""The supernet that a search trains, and the network of a genotype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from annotated_types import Ge, MinLen

from muster.contracts import ConfigError, DataSpec, keras, tf
from muster.contracts.bounds import Check, Decay, PositiveInt
from muster.models.blocks import batch_norm
from muster.models.cells import genotype as genotypes
from muster.models.cells.genotype import NONE, Genotype
from muster.models.cells.operations import chain, halving, projection
from muster.models.classifiers import image_input
from muster.registry import register

Cells = Annotated[int, Ge(3)]  # two that reduce, and at least one that does not
Channels = Annotated[int, Ge(2)]

OPERATIONS = (
    NONE,
    "skip",
    "max_pool_3x3",
    "average_pool_3x3",
    "separable_3x3",
    "separable_5x5",
    "dilated_3x3",
    "dilated_5x5",
)


def _distinct(names: Sequence[str]) -> Sequence[str]:
    if len(set(names)) < len(names) or set(names) == {NONE}:
        raise ValueError("name each operation once, and at least one other than none.")
    return names


Operations = Annotated[
    Sequence[Annotated[str, register.choice("operation")]], MinLen(1), Check(_distinct)
]


@register.model
def supernet(
    spec: DataSpec,
    /,
    *,
    cells: Cells = 3,
    channels: Channels = 8,
    nodes: PositiveInt = 4,
    operations: Operations = OPERATIONS,
) -> keras.Model:
    """For task=darts and task=cars: cells with every operation on every edge.

    Args:
        cells: Their number. Those at a third and at two thirds halve the size and double the width.
        channels: Of a node in the first cell. The stem has three times as many.
        nodes: In each cell. A node has an edge from both inputs and from each earlier node.
        operations: The candidates. See `muster list operation`.
    """
    from muster.models.cells import layers

    one_path = spec.facts.get("one_path", False)
    names = [name for name in operations if not (one_path and name == NONE)]
    sources = [tuple(range(node + 2)) for node in range(nodes)]

    def edges(kind: str, width: int) -> tuple[list[Any], Any]:
        made = []
        for node, source in ((n + 2, s) for n, own in enumerate(sources) for s in own):
            stride = _stride(kind, source)
            options = [_operation(name, width, stride, searching=True) for name in names]
            made.append(layers.Candidates(options, stride, f"edge{source}-{node}"))
        return made, sources

    stem, body, head = _parts(spec, "supernet", cells, channels, edges, searching=True)
    model = (layers.PathSupernet if one_path else layers.MixedSupernet)(
        stem, body, head, names, nodes
    )
    model(tf.zeros([1, *spec.input_shape]), choices=model.everything())
    return model


@register.model(
    defaults={
        "optimizer": "sgd_search",
        "task.cutout": 0.25,
        "task.shift": 1,
        "task.label_smoothing": 0.1,
        "trainer.steps": 2000,
        "trainer.batch_size": 32,
        "trainer.clip_norm": 5.0,
        "trainer.l2": 3e-4,
    }
)
def nas_cell(
    spec: DataSpec,
    /,
    *,
    genotype: Annotated[str, Check(genotypes.inlined)] | None = None,
    cells: Cells = 3,
    channels: Channels = 16,
    drop_path: Decay = 0.2,
    auxiliary_width: Annotated[int, Ge(6)] | None = 96,
) -> keras.Model:
    """The network of a genotype that task=darts or task=cars has found, to be trained anew.

    Args:
        genotype: Its file, or a search's run folder. The config records the content. Null is the
            genotype of the DARTS paper.
        cells: Their number. Those at a third and at two thirds halve the size and double the width.
        channels: Of a node in the first cell. The stem has three times as many.
        drop_path: Chance that an edge is dropped for a training example, unless it is the identity.
        auxiliary_width: Of the second head, which only training uses. Null leaves it out.
    """
    from muster.models.cells import layers

    found = Genotype.parse(genotype) if genotype else genotypes.PUBLISHED

    def edges(kind: str, width: int) -> tuple[list[Any], Any]:
        nodes, made = getattr(found, kind), []
        for node, own in enumerate(nodes, 2):
            for slot, (name, source) in enumerate(own):
                stride = _stride(kind, source)
                drops = drop_path and (name, stride) != ("skip", 1)
                steps = [_operation(name, width, stride, searching=False)]
                steps += [layers.DropPath(drop_path)] if drops else []
                made.append(chain(*steps, name=f"node{node}.{slot}"))
        return made, [tuple(source for _, source in own) for own in nodes]

    stem, body, head = _parts(spec, "nas_cell", cells, channels, edges, searching=False)
    auxiliary = _auxiliary_head(spec, auxiliary_width) if auxiliary_width else None
    return layers.CellNetwork(stem, body, head, auxiliary, "nas_cell")


def _stride(kind: str, source: int) -> int:
    return 2 if kind == "reduction" and source < 2 else 1


def _parts(
    spec: DataSpec,
    model: str,
    cells: int,
    channels: int,
    edges: Callable[[str, int], tuple[list[Any], Any]],
    *,
    searching: bool,
) -> tuple[Any, list[Any], Any]:
    """The stem, the cells and the head. `edges` gives a cell's edges, and each node's sources."""
    from muster.models.cells.layers import Cell

    inputs, x = image_input(spec, model)
    x = keras.layers.Conv2D(3 * channels, 3, padding="same", use_bias=False, name="stem/conv")(x)
    stem = keras.Model(inputs, batch_norm("stem/norm")(x), name="stem")
    body, kind = [], "normal"
    for number in range(cells):
        after_reduction = kind == "reduction"
        kind = "reduction" if number in (cells // 3, 2 * cells // 3) else "normal"
        channels *= 2 if kind == "reduction" else 1
        makers = (halving if after_reduction else projection, projection)
        entries = [_named(make(channels, searching), f"input{n}") for n, make in enumerate(makers)]
        body.append(Cell(kind, entries, *edges(kind, channels), f"cell{number}"))
    dense = keras.layers.Dense(len(spec.classes), name="classifier")
    return stem, body, chain(lambda x: tf.reduce_mean(x, [1, 2]), dense, name="head")


def _operation(name: str, channels: int, stride: int, *, searching: bool) -> Any:
    layer = register.lookup("operation", name)(channels, stride, searching)
    if name == NONE:
        return None
    if not isinstance(layer, keras.layers.Layer):
        raise ConfigError(
            f"The operation {name!r} returned a {type(layer).__name__}, not a layer of "
            "muster.keras."
        )
    if type(layer).__module__.startswith("muster."):
        return _named(layer, name)

    def checked(x: tf.Tensor) -> tf.Tensor:
        y, wanted = layer(x), [-(-side // stride) for side in x.shape[1:3]] + [channels]
        if list(y.shape[1:]) != wanted:
            raise ConfigError(
                f"The operation {name!r} turns {list(x.shape[1:])} into {list(y.shape[1:])}, but "
                f"at stride {stride} it must give {wanted}."
            )
        return y

    wrapper = chain(checked, name=name)
    wrapper.inner = layer
    return wrapper


def _named(layer: keras.layers.Layer, name: str) -> keras.layers.Layer:
    layer._name = name
    return layer


def _auxiliary_head(spec: DataSpec, width: int) -> keras.layers.Layer:
    """Pools to 2x2, as the published head does at its sizes."""

    def pooled(x: tf.Tensor) -> tf.Tensor:
        strides = [max(side // 2 - 1, 1) for side in x.shape[1:3]]
        sizes = [max(side - own, 1) for side, own in zip(x.shape[1:3], strides, strict=True)]
        return tf.nn.avg_pool2d(tf.nn.relu(x), sizes, strides, "VALID")

    return chain(
        pooled,
        keras.layers.Conv2D(width // 6, 1, use_bias=False, name="conv"),
        batch_norm("norm0"),
        tf.nn.relu,
        keras.layers.Flatten(name="flatten"),
        keras.layers.Dense(width, use_bias=False, name="dense"),
        batch_norm("norm1"),
        tf.nn.relu,
        keras.layers.Dense(len(spec.classes), name="classifier"),
        name="auxiliary",
    )
