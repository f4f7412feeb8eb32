"""Builds the supernet that a search trains, and the final network of a genotype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from annotated_types import Ge, MinLen

from muster import ConfigError, DataSpec, Facts, keras, register, tf
from muster.bounds import Check, Decay, NamesRun, PositiveInt
from muster.models.blocks import batch_norm
from muster.models.cells.genotype import KINDS, NONE, PUBLISHED, Genotype, inline_genotype
from muster.models.cells.operations import chain, factorized_reduce, relu_conv_norm
from muster.models.cells.tf_internals import set_layer_name
from muster.models.classifiers import image_input

Cells = Annotated[int, Ge(3)]  # Two reduction cells, and at least one normal cell.
Channels = Annotated[int, Ge(2)]
MakeEdges = Callable[[str, int], tuple[list[Any], Any]]

_CONVOLUTIONS = ("separable_3x3", "separable_5x5", "dilated_3x3", "dilated_5x5")
OPERATIONS = (NONE, "skip", "max_pool_3x3", "average_pool_3x3", *_CONVOLUTIONS)


def _check_distinct(names: Sequence[str]) -> Sequence[str]:
    if len(set(names)) < len(names) or set(names) == {NONE}:
        raise ValueError("name each operation once, and at least one other than none.")
    return names


Operations = Annotated[
    Sequence[Annotated[str, register.choice("operation")]], MinLen(1), Check(_check_distinct)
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
    """For task=darts and task=cars: a supernet, with every operation on every edge of its cells.

    Args:
        cells: Number of cells. Those at a third and two thirds of the depth are reduction cells.
        channels: Channels of a node in the first cell. The stem has three times as many.
        nodes: Nodes in each cell. A node has an edge from both inputs and from each earlier node.
        operations: The candidate operations. See `muster list operation`.
    """
    from muster.models.cells import layers

    one_path = Facts.of(spec).one_path
    names = [name for name in operations if not (one_path and name == NONE)]
    sources = [tuple(range(node + 2)) for node in range(nodes)]

    def edges(kind: str, width: int) -> tuple[list[Any], Any]:
        built = []
        for node, node_inputs in enumerate(sources, 2):
            for source in node_inputs:
                stride = _stride(kind, source)
                options = [_build_operation(name, width, stride, searching=True) for name in names]
                built.append(layers.CandidateEdge(options, stride, f"edge{source}-{node}"))
        return built, sources

    stem, body, head = _build_parts(spec, "supernet", cells, channels, edges, searching=True)
    model_class = layers.PathSupernet if one_path else layers.MixedSupernet
    model = model_class(stem, body, head, names, nodes)
    every_operation = [[tf.ones(len(names))] * sum(map(len, sources))] * len(KINDS)
    model(tf.zeros([1, *spec.input_shape]), choices=every_operation)  # Creates all the variables.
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
    genotype: Annotated[str, NamesRun(), Check(inline_genotype)] | None = None,
    cells: Cells = 3,
    channels: Channels = 16,
    drop_path: Decay = 0.2,
    auxiliary_width: Annotated[int, Ge(6)] | None = 96,
) -> keras.Model:
    """The network of a genotype that task=darts or task=cars found, to train from scratch.

    Args:
        genotype: A genotype file, or a search's run folder. The config records its content. Null
            means the genotype of the DARTS paper.
        cells: Number of cells. Those at a third and two thirds of the depth are reduction cells.
        channels: Channels of a node in the first cell. The stem has three times as many.
        drop_path: Probability of dropping a non-identity edge for each training example.
        auxiliary_width: Width of the auxiliary head, which only training uses. Null omits it.
    """
    from muster.models.cells import layers

    parsed = Genotype.parse(genotype) if genotype else PUBLISHED

    def edges(kind: str, width: int) -> tuple[list[Any], Any]:
        nodes, built = getattr(parsed, kind), []
        for node, node_inputs in enumerate(nodes, 2):
            for slot, (name, source) in enumerate(node_inputs):
                stride = _stride(kind, source)
                steps = [_build_operation(name, width, stride, searching=False)]
                if drop_path and (name, stride) != ("skip", 1):
                    steps.append(layers.DropPath(drop_path))
                built.append(chain(*steps, name=f"node{node}.{slot}"))
        return built, [tuple(source for _, source in node_inputs) for node_inputs in nodes]

    stem, body, head = _build_parts(spec, "nas_cell", cells, channels, edges, searching=False)
    auxiliary = _auxiliary_head(spec, auxiliary_width) if auxiliary_width else None
    return layers.CellNetwork(stem, body, head, auxiliary, "nas_cell")


def _stride(kind: str, source: int) -> int:
    return 2 if kind == "reduction" and source < 2 else 1


def _build_parts(
    spec: DataSpec, model: str, cells: int, channels: int, edges: MakeEdges, *, searching: bool
) -> tuple[Any, list[Any], Any]:
    """Returns the stem, cells and head. `edges` returns a cell's edges and its nodes' sources."""
    from muster.models.cells.layers import Cell

    inputs, x = image_input(spec, model)
    x = keras.layers.Conv2D(3 * channels, 3, padding="same", use_bias=False, name="stem/conv")(x)
    stem = keras.Model(inputs, batch_norm("stem/norm")(x), name="stem")
    body, kind = [], "normal"
    for number in range(cells):
        after_reduction = kind == "reduction"
        kind = "reduction" if number in (cells // 3, 2 * cells // 3) else "normal"
        channels *= 2 if kind == "reduction" else 1
        first = (factorized_reduce if after_reduction else relu_conv_norm)(channels, searching)
        second = relu_conv_norm(channels, searching)
        preprocessors = [set_layer_name(first, "input0"), set_layer_name(second, "input1")]
        body.append(Cell(kind, preprocessors, *edges(kind, channels), f"cell{number}"))
    dense = keras.layers.Dense(len(spec.classes), name="classifier")
    return stem, body, chain(lambda x: tf.reduce_mean(x, [1, 2]), dense, name="head")


def _build_operation(name: str, channels: int, stride: int, *, searching: bool) -> Any:
    layer = register.lookup("operation", name)(channels, stride, searching)
    if name == NONE:
        return None
    if not isinstance(layer, keras.layers.Layer):
        returned = type(layer).__name__
        raise ConfigError(f"The operation {name!r} returned a {returned}, not a Keras 2 layer.")
    if type(layer).__module__.startswith("muster."):
        return set_layer_name(layer, name)

    def call_and_check(x: tf.Tensor) -> tf.Tensor:
        y, expected = layer(x), [-(-side // stride) for side in x.shape[1:3]] + [channels]
        if list(y.shape[1:]) != expected:
            raise ConfigError(
                f"The operation {name!r} turns {list(x.shape[1:])} into {list(y.shape[1:])}, but "
                f"at stride {stride} it must give {expected}."
            )
        return y

    wrapper = chain(call_and_check, name=name)
    wrapper.inner = layer  # So that Keras tracks its weights.
    return wrapper


def _auxiliary_head(spec: DataSpec, width: int) -> keras.layers.Layer:
    """Returns the auxiliary classifier. It pools to 2x2, as the published one does at its sizes."""

    def pool(x: tf.Tensor) -> tf.Tensor:
        strides = [max(side // 2 - 1, 1) for side in x.shape[1:3]]
        sizes = [max(side - stride, 1) for side, stride in zip(x.shape[1:3], strides, strict=True)]
        return tf.nn.avg_pool2d(tf.nn.relu(x), sizes, strides, "VALID")

    return chain(
        pool,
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
