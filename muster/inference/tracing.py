"""Traces a predictor's preprocessing, model and postprocessing into the functions of an export."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import ConfigError, Example, tf
from muster.contracts.serving import Signature, Tensors
from muster.engine import tracing
from muster.inference.predictor import Predictor, stack_batches

Arrays = Mapping[str, np.ndarray]


class TracedPredictor:
    """Implements `muster.TracedModel`, for a fixed batch size or for any."""

    def __init__(self, predictor: Predictor, batch_size: int | None, scratch: Path) -> None:
        self._predictor, self._batch_size, self._scratch = predictor, batch_size, scratch
        self._traced: dict[int, tuple[Signature, Any]] = {}
        self.spec, self.variables = predictor.serving.spec, _trackable_state(predictor)

    def trace(self, signature: Signature) -> Any:
        if id(signature) not in self._traced:
            function = _trace_signature(self._predictor, signature, self._batch_size)
            self._traced[id(signature)] = signature, function  # This keeps the id taken.
        return self._traced[id(signature)][1]

    def read_training_inputs(self, signature: Signature, count: int) -> Iterator[Arrays]:
        examples = self._predictor.load_split("train").splits["train"]
        order = np.random.default_rng(0).permutation(len(examples))[:count].tolist()
        fed = (feed(self._predictor, signature, examples[index]) for index in order)
        return filter(None, fed)

    def make_dummy_inputs(self, signature: Signature) -> Arrays:
        (folder := self._scratch / "dummy").mkdir(exist_ok=True)
        made_up = (signature.trials or self._predictor.serving.trials)([], folder)
        return next(filter(None, (feed(self._predictor, signature, x) for x in made_up)))


def feed(predictor: Predictor, signature: Signature, example: Example) -> Arrays | None:
    """Returns an example as a batch of one, or None if the signature does not take it."""
    whole = {**predictor.blank, **example}
    if (fed := signature.feed(whole) if signature.feed else whole) is None:
        return None
    specs = signature.inputs.items()
    return {name: np.array([fed[name]], spec.dtype.as_numpy_dtype) for name, spec in specs}


def _trace_signature(predictor: Predictor, signature: Signature, size: int | None) -> Any:
    """Traces preprocessing, model and postprocessing, for a fixed batch size or for any."""
    first = predictor.prepare({}, predictor.blank).prepared
    blank = {name: np.array(rows[0, 0]) for name, rows in stack_batches([first], 1)[0].items()}

    def preprocess(inputs: Tensors) -> Tensors:
        fields = tracing.call(signature.prepare, inputs)
        if extra := fields.keys() - blank.keys():
            raise ConfigError(
                f"An export's signature gives {min(extra)!r}, which the task's `prepare` does not."
            )
        return {
            n: tf.ensure_shape(tf.cast(x, blank[n].dtype), blank[n].shape)
            for n, x in fields.items()
        }

    def infer(fields: Tensors, count: Any) -> Tensors:
        # The placeholder labels affect no output.
        labels = {
            n: tf.broadcast_to(x, [count, *x.shape]) for n, x in blank.items() if n not in fields
        }
        outputs = predictor.infer({**labels, **fields})
        return dict(tracing.call(signature.exported or predictor.serving.exported, outputs))

    def infer_one(inputs: Tensors) -> Tensors:
        return _first_example(infer({name: x[None] for name, x in preprocess(inputs).items()}, 1))

    def serve(**inputs: tf.Tensor) -> Tensors:
        if size == 1:
            return infer(
                {name: x[None] for name, x in preprocess(_first_example(inputs)).items()}, 1
            )
        if not predictor.serving.any_batch:
            return _map_examples(infer_one, inputs, signature.inputs)
        fields = (
            inputs
            if signature.prepare is dict
            else _map_examples(preprocess, inputs, signature.inputs)
        )
        return infer(fields, tf.shape(next(iter(inputs.values())))[0])

    batched = {
        name: tf.TensorSpec([size, *one.shape], one.dtype, name)
        for name, one in signature.inputs.items()
    }
    return tf.function(serve, autograph=False).get_concrete_function(**batched)


def _first_example(batch: Tensors) -> Tensors:
    return {name: rows[0] for name, rows in batch.items()}


def _map_examples(
    function: Callable[[Tensors], Tensors], inputs: Tensors, specs: Mapping[str, tf.TensorSpec]
) -> Tensors:
    traced = tf.function(function, autograph=False).get_concrete_function(dict(specs))
    types = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in traced.structured_outputs.items()}
    return dict(tf.map_fn(traced, inputs, fn_output_signature=types))


def _trackable_state(predictor: Predictor) -> tf.Module:
    """Returns the model's variables and lookup tables, without layers that Keras would trace."""
    types = (tf.Variable, tf.saved_model.experimental.TrackableResource)
    root = tf.Module()
    root.state = [
        x for x in tf.train.TrackableView(predictor.model).descendants() if isinstance(x, types)
    ]
    return root
