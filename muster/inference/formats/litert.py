"""The LiteRT (TFLite) format."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from muster.compat import tf_internals
from muster.compat.stderr import silence_stderr
from muster.contracts import ConfigError, tf
from muster.contracts.formats import TracedModel
from muster.contracts.serving import DEFAULT_SIGNATURE, Serving, Signature
from muster.inference.formats.extras import require_extra
from muster.inference.formats.quantizing import MIN_WEIGHTS, Op, QuantizingFormat, find_network
from muster.registry import register


@register.export_format(name="litert")
class LiteRT(QuantizingFormat):
    """A LiteRT (TFLite) file, for one example at a time, with LiteRT's built-in ops alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize == "int8":
            require_extra("ai_edge_quantizer", "litert")

    def signatures(self, serving: Serving) -> Mapping[str, Signature]:
        return {DEFAULT_SIGNATURE: one} if (one := serving.lite_signature()) else {}

    def write(self, model: TracedModel, signatures: Mapping[str, Signature], folder: Path) -> None:
        functions = [model.trace(signature := signatures[DEFAULT_SIGNATURE])]
        converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, model.variables)
        if self.quantize == "float16":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16]
        try:
            with silence_stderr():
                content = converter.convert()
        except tf_internals.converter_error() as error:
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            why = f"LiteRT lacks {', '.join(ops)}" if ops else str(error).strip().splitlines()[0]
            raise ConfigError(f"This model does not convert: {why}. Export a SavedModel.") from None
        if self.quantize == "int8":
            inputs = model.read_training_inputs(signature, self.calibration_examples)
            content = _to_int8(content, list(inputs))
        (folder / "model.tflite").write_bytes(content)

    def load(self, folder: Path, signature: str) -> Callable[..., Mapping[str, Any]]:
        from ai_edge_litert.interpreter import Interpreter

        with silence_stderr():
            interpreter = Interpreter(model_content=(folder / "model.tflite").read_bytes())
            interpreter.allocate_tensors()
        return interpreter.get_signature_runner(signature)  # type: ignore[no-any-return]


def _to_int8(content: bytes, calibration: list[Mapping[str, np.ndarray]]) -> bytes:
    """TensorFlow's own quantiser would round the boxes too, and crashes on the loop of NMS."""
    from ai_edge_quantizer import calibrator, qtyping, quantizer

    tool = quantizer.Quantizer(bytearray(content))
    for name, is_last in _list_network(content):
        scope, kinds = f"^{re.escape(name)}", qtyping.TFLOperationName.ALL_SUPPORTED
        if is_last:  # 8-bit logits would tie.
            tool.add_dynamic_config(scope, kinds, num_bits=8)
        else:
            tool.add_static_config(scope, kinds, activation_num_bits=8, weight_num_bits=8)
    mode = calibrator.CalibrationMode.CALIBRATION_PROFILER_BASED  # The default fails on loops.
    with silence_stderr(), redirect_stdout(io.StringIO()):
        ranges = tool.calibrate({DEFAULT_SIGNATURE: calibration}, num_threads=1, mode=mode)
        return bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)


def _list_network(content: bytes) -> list[tuple[str, bool]]:
    """Returns the scope of each op of the network, and whether no other one follows it."""
    from ai_edge_litert import schema_py_generated as schema

    model, kind = schema.ModelT.InitFromPackedBuf(content), schema.BuiltinOperator
    weighted = {kind.CONV_2D, kind.DEPTHWISE_CONV_2D, kind.FULLY_CONNECTED, kind.TRANSPOSE_CONV}
    graph, ops = model.subgraphs[0], []
    for op in graph.operators:
        inputs = [int(x) for x in op.inputs if x >= 0]
        is_weighted = model.operatorCodes[op.opcodeIndex].builtinCode in weighted
        is_large = is_weighted and np.prod(graph.tensors[inputs[1]].shape) >= MIN_WEIGHTS
        ops.append(Op(inputs, list(op.outputs), bool(is_large)))
    network = list(compress(ops, find_network(ops)))
    feeds_on = {x for op in network for x in op.inputs}
    return [
        (graph.tensors[op.outputs[0]].name.decode() + ";", feeds_on.isdisjoint(op.outputs))
        for op in network
    ]
