"""The SavedModel format, with a warm-up request for TensorFlow Serving."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from muster.contracts import tf
from muster.contracts.formats import ExportFormat, TracedModel
from muster.contracts.serving import Signature
from muster.inference.formats.extras import require_extra
from muster.registry import register

_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


@register.export_format(name="savedmodel")
class SavedModel(ExportFormat):
    """A SavedModel. Each signature takes a batch of any size, and `classes` names the classes.

    Args:
        warmup: Add a made-up request for each signature, which TensorFlow Serving runs as it loads.
    """

    def __init__(self, *, warmup: bool = False) -> None:
        if warmup:
            require_extra("tensorflow_serving", "serving")
        self._warmup = warmup
        self._load = lru_cache(1)(lambda folder: tf.saved_model.load(str(folder)))

    def write(self, model: TracedModel, signatures: Mapping[str, Signature], folder: Path) -> None:
        functions = {name: model.trace(signature) for name, signature in signatures.items()}
        if model.spec.classes:
            class_map = {"names": model.spec.classes, "ids": model.spec.class_ids}
            functions["classes"] = tf.function(
                lambda: {name: tf.constant(values) for name, values in class_map.items() if values},
                autograph=False,
            ).get_concrete_function()
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(model.variables, str(folder), functions, options)
        if self._warmup:
            _write_warmup(model, signatures, folder / _WARMUP_FILE)

    def load(self, folder: Path, signature: str) -> Callable[..., Mapping[str, Any]]:
        saved = self._load(folder)
        return lambda **x: saved.signatures[signature](**tf.nest.map_structure(tf.constant, x))


def _write_warmup(model: TracedModel, signatures: Mapping[str, Signature], path: Path) -> None:
    from tensorflow_serving.apis import prediction_log_pb2

    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, signature in signatures.items():
            record = prediction_log_pb2.PredictionLog()
            request = record.predict_log.request
            request.model_spec.signature_name = name
            for key, rows in model.make_dummy_inputs(signature).items():
                request.inputs[key].CopyFrom(
                    tf.make_tensor_proto(rows, signature.inputs[key].dtype)
                )
            writer.write(record.SerializeToString())
