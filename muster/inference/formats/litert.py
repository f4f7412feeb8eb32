"""The LiteRT (TFLite) format."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from muster.compat import tf_internals
from muster.compat.stderr import silence_stderr
from muster.contracts import ConfigError, tf
from muster.contracts.formats import TracedModel
from muster.contracts.serving import DEFAULT_SIGNATURE, Serving, Signature
from muster.inference.formats.quantizing import MIN_WEIGHTS, Op, QuantizingFormat, find_network
from muster.registry import register


@register.export_format(name="litert")
class LiteRT(QuantizingFormat):
    """A LiteRT (TFLite) file, for one example at a time, with LiteRT's built-in ops alone."""

    def signatures(self, serving: Serving) -> Mapping[str, Signature]:
        return {DEFAULT_SIGNATURE: one} if (one := serving.lite_signature()) else {}

    def write(self, model: TracedModel, signatures: Mapping[str, Signature], folder: Path) -> None:
        functions = [model.trace(signature := signatures[DEFAULT_SIGNATURE])]
        make = partial(tf.lite.TFLiteConverter.from_concrete_functions, functions, model.variables)
        converter, calibration = make(), []
        if self.quantize == "int8":
            calibration = list(model.read_training_inputs(signature, self.calibration_examples))
        if self.quantize == "float16":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16]
        try:
            with silence_stderr():
                content = converter.convert()
                if self.quantize == "int8":
                    content = _quantize(make(), content, calibration)
        except tf_internals.converter_error() as error:
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            why = f"LiteRT lacks {', '.join(ops)}" if ops else str(error).strip().splitlines()[0]
            raise ConfigError(f"This model does not convert: {why}. Export a SavedModel.") from None
        (folder / "model.tflite").write_bytes(content)

    def load(self, folder: Path, signature: str) -> Callable[..., Mapping[str, Any]]:
        from ai_edge_litert.interpreter import Interpreter

        with silence_stderr():
            interpreter = Interpreter(model_content=(folder / "model.tflite").read_bytes())
            interpreter.allocate_tensors()
        return interpreter.get_signature_runner(signature)  # type: ignore[no-any-return]


def _quantize(converter: Any, plain: bytes, calibration: list[Mapping[str, np.ndarray]]) -> bytes:
    """Only the quantisation debugger lets some ops stay in float32."""
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: iter(calibration)
    options = tf.lite.experimental.QuantizationDebugOptions(
        denylisted_nodes=_list_float_nodes(plain)
    )
    debugger = tf.lite.experimental.QuantizationDebugger(
        converter=converter, debug_dataset=converter.representative_dataset, debug_options=options
    )
    return bytes(debugger.get_nondebug_quantized_model())


def _list_float_nodes(content: bytes) -> list[str]:
    """Returns the names of the outputs of the ops outside the network."""
    from ai_edge_litert import schema_py_generated as schema

    model, kind = schema.ModelT.InitFromPackedBuf(content), schema.BuiltinOperator
    weighted = {kind.CONV_2D, kind.DEPTHWISE_CONV_2D, kind.FULLY_CONNECTED, kind.TRANSPOSE_CONV}
    names = []
    for graph in model.subgraphs:
        ops = []
        for op in graph.operators or ():
            inputs = [int(x) for x in op.inputs if x >= 0]
            is_weighted = model.operatorCodes[op.opcodeIndex].builtinCode in weighted
            is_large = is_weighted and np.prod(graph.tensors[inputs[1]].shape) >= MIN_WEIGHTS
            ops.append(Op(inputs, list(op.outputs), bool(is_large)))
        outside = (op for op, inside in zip(ops, find_network(ops), strict=True) if not inside)
        names += [graph.tensors[x].name.decode() for op in outside for x in op.outputs]
    return names
