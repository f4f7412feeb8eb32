"""The ONNX format, converted by tf2onnx and run by onnxruntime."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

from muster.compat.stderr import silence_stderr
from muster.contracts import ConfigError, tf
from muster.contracts.formats import TracedModel
from muster.contracts.serving import DEFAULT_SIGNATURE, Serving, Signature
from muster.inference.formats.extras import require_extra
from muster.inference.formats.quantizing import QuantizingFormat
from muster.registry import register

FILE = "model.onnx"

_OPSET = 17
_ML_DOMAIN = "ai.onnx.ml"


@register.export_format(name="onnx")
class Onnx(QuantizingFormat):
    """An ONNX file, for one example at a time. Its metadata has the class names."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for module in ("tf2onnx", "onnxruntime"):
            require_extra(module, "onnx")

    def signatures(self, serving: Serving) -> Mapping[str, Signature]:
        return {DEFAULT_SIGNATURE: one} if (one := serving.onnx_signature()) else {}

    def write(self, model: TracedModel, signatures: Mapping[str, Signature], folder: Path) -> None:
        import onnx

        from muster.inference.formats import onnx_quantizing

        signature = signatures[DEFAULT_SIGNATURE]
        converted = _convert(model.trace(signature))
        if self.quantize == "int8":
            inputs = model.read_training_inputs(signature, self.calibration_examples)
            with _capture_log(""):
                converted = onnx_quantizing.to_int8(converted, inputs)
        elif self.quantize == "float16":
            onnx_quantizing.round_weights(converted, "float16")
        names = {"classes": model.spec.classes, "class_ids": model.spec.class_ids}
        onnx.helper.set_model_props(converted, {k: json.dumps(x) for k, x in names.items() if x})
        (folder / FILE).write_bytes(converted.SerializeToString())

    def load(self, folder: Path, signature: str) -> Callable[..., Mapping[str, Any]]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised anyway.
        with _as_runtime_error():
            content, providers = (folder / FILE).read_bytes(), ["CPUExecutionProvider"]
            session = onnxruntime.InferenceSession(content, options, providers)
        names = [output.name for output in session.get_outputs()]

        def call(**inputs: np.ndarray) -> dict[str, Any]:
            with _as_runtime_error():
                return dict(zip(names, session.run(names, inputs), strict=True))

        return call


def _convert(function: Any) -> Any:
    import onnx
    import tf2onnx
    from tf2onnx.convert import from_function

    specs = function.structured_input_signature[1]
    wrapped = tf.function(lambda *x: function(**dict(zip(specs, x, strict=True))), autograph=False)
    with _capture_log(tf2onnx.__name__) as records, silence_stderr():
        try:
            converted, _ = from_function(
                wrapped,
                list(specs.values()),
                opset=_OPSET,
                extra_opset=[onnx.helper.make_opsetid(_ML_DOMAIN, 2)],
                custom_rewriter=[_compare_strings_as_numbers],
            )
        except (ValueError, RuntimeError, AssertionError) as error:
            why = str(error).strip().partition("\n")[0]
            raise ConfigError(f"This model does not convert: {why}. Export a SavedModel.") from None
    text = "\n".join(record.getMessage() for record in records)
    if ops := sorted({*re.findall(r"op \[.*: (\w+)\] is not supported", text)}):
        raise ConfigError(
            f"This model does not convert: tf2onnx lacks {', '.join(ops)}. Export a SavedModel."
        )
    return converted


def _compare_strings_as_numbers(graph: Any, nodes: list[Any]) -> list[Any]:
    """At this opset `Equal` takes no strings, so a category is first looked up among the names."""
    import onnx

    for node in [x for x in nodes if x.type == "Equal"]:
        if graph.get_dtype(node.input[0]) == onnx.TensorProto.STRING and node.inputs[1].is_const():
            names, numbers = np.unique(node.inputs[1].get_tensor_value(False), return_inverse=True)
            table = {"cats_strings": list(names), "cats_int64s": list(range(len(names)))}
            looked_up = graph.make_node(
                "CategoryMapper",
                [node.input[0]],
                table,
                domain=_ML_DOMAIN,
                dtypes=[onnx.TensorProto.INT64],
                shapes=[graph.get_shape(node.input[0])],
            )
            known = graph.make_const(f"{node.name}_numbers", numbers.astype(np.int64))
            graph.replace_inputs(node, [looked_up.output[0], known.output[0]])
    return list(graph.get_nodes())


@contextmanager
def _capture_log(name: str) -> Iterator[list[logging.LogRecord]]:
    """tf2onnx only logs an op that it cannot convert, and the quantiser logs advice."""
    logger, handler = logging.getLogger(name), BufferingHandler(10**9)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


@contextmanager
def _as_runtime_error() -> Iterator[None]:
    """onnxruntime's errors share no base class but Exception."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise RuntimeError(str(error)) from None
