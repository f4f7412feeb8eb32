"""Rounds an ONNX model's network to int8 or float16. Its pre- and post-processing stay exact."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from muster.inference.formats.quantizing import MIN_WEIGHTS, Op, find_network, mark_reached

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FUSED = ("Add", "Relu", "Clip", "MaxPool", "Concat", "Pad")  # They spare a return to float32.


def to_int8(model: onnx.ModelProto, inputs: Iterable[Mapping[str, np.ndarray]]) -> onnx.ModelProto:
    """Convolutions compute in int8, in the QDQ form that other runtimes read too.

    The last layers and all matrix products compute in float32 from int8 weights, since 8-bit
    logits tie, and a transformer's activations have outliers.
    """
    nodes, weights = list(model.graph.node), _find_weights(model)
    is_weighted = [x.op_type in _WEIGHTED and x.input[1] in weights for x in nodes]
    ops = [Op(x.input, x.output, flag) for x, flag in zip(nodes, is_weighted, strict=True)]
    network = [node for node, inside in zip(nodes, find_network(ops), strict=True) if inside]
    feeds_on = {name for node in network for name in node.input}
    inner = [x for x in network if x.op_type in ("Conv", *_FUSED) and x.output[0] in feeds_on]
    ops = [Op(x.input, x.output, x.op_type == "Conv") for x in inner]
    chosen = [node for node, inside in zip(inner, mark_reached(ops), strict=True) if inside]
    if chosen:
        batches = iter(inputs)
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, source := Path(scratch, "float.onnx"))
            quantization.quantize_static(
                source,
                target := Path(scratch, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(batches, None)),
                per_channel=True,
                op_types_to_quantize=sorted({node.op_type for node in chosen}),
                nodes_to_quantize=[node.name for node in chosen],
            )
            model = onnx.load(target)
    round_weights(model, "int8")
    return model


def round_weights(model: onnx.ModelProto, dtype: Literal["int8", "float16"]) -> None:
    """Stores each large float32 weight in fewer bits, with a node that restores it."""
    graph, restoring = model.graph, []
    for name, (tensor, axis) in _find_weights(model).items():
        values, stored = numpy_helper.to_array(tensor), f"{name}_{dtype}"
        if dtype == "float16":
            rounded: Any = values.astype(np.float16)
            node = helper.make_node("Cast", [stored], [name], to=onnx.TensorProto.FLOAT)
        else:
            others = tuple(x for x in range(values.ndim) if x != axis % values.ndim)
            scale = np.maximum(abs(values).max(others, keepdims=True), 1e-12) / np.float32(127)
            rounded = np.round(values / scale).astype(np.int8)
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}_step"))
            wide = f"{name}_wide"  # A runtime folds these two as it loads, unlike DequantizeLinear.
            restoring.append(helper.make_node("Cast", [stored], [wide], to=onnx.TensorProto.FLOAT))
            node = helper.make_node("Mul", [wide, f"{name}_step"], [name])
        tensor.CopyFrom(numpy_helper.from_array(rounded, stored))
        restoring.append(node)
    nodes = [*restoring, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _find_weights(model: onnx.ModelProto) -> dict[str, tuple[onnx.TensorProto, int]]:
    """Returns the large float32 kernels by name, each with the axis of its output channels."""
    floats = {x.name: x for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT}
    return {
        tensor.name: (tensor, {"Conv": 0, "ConvTranspose": 1}.get(node.op_type, -1))
        for node in model.graph.node
        if node.op_type in _WEIGHTED
        and (tensor := floats.get(node.input[1]))
        and np.prod(tensor.dims) >= MIN_WEIGHTS
    }
