"""Honours what a model was given in `compile`, through Keras's own bookkeeping."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from muster.contracts import ConfigError, DataSpec, Examples, HostMetric, keras, tf


class CompiledLosses:
    """A model's compiled loss, with one value per example in place of Keras's mean."""

    def __init__(self, model: keras.Model, output_names: Any, outputs: Any) -> None:
        from tf_keras.src.engine.compile_utils import LossesContainer

        given = model.compiled_loss
        self._box = LossesContainer(given._user_losses, given._user_loss_weights, output_names)
        self._box.build(outputs)
        for loss in filter(None, self._box._losses):
            if loss.reduction == keras.losses.Reduction.SUM:
                raise ConfigError(f"The compiled loss {loss.name} is a sum. Muster takes means.")

    @staticmethod
    def found_in(model: keras.Model) -> bool:
        return bool(getattr(model, "compiled_loss", None) and model.compiled_loss._user_losses)

    def __call__(self, labels: Any, outputs: Any, weights: Any) -> Iterator[tuple[str, Any, Any]]:
        """For each output with a loss: a name, the weighted values, and the sample weights."""
        box, flat = self._box, tf.nest.flatten(outputs)
        labels, weights = (
            tf.nest.flatten(box._conform_to_outputs(outputs, p)) for p in (labels, weights)
        )
        for name, loss, factor, wanted, output, weight in zip(
            box._output_names, box._losses, box._loss_weights, labels, flat, weights, strict=True
        ):
            if loss is not None and wanted is not None:
                values = unreduced(loss, wanted, output) * (1.0 if factor is None else factor)
                if (mask := getattr(output, "_keras_mask", None)) is not None:
                    values = _over_the_unmasked(values, tf.cast(mask, tf.float32))
                yield (name if len(flat) > 1 else "compiled"), values, weight


def unreduced(loss: keras.losses.Loss, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """A Keras loss before its mean, with labels brought to the outputs' type and rank."""
    from tf_keras.src.engine.compile_utils import match_dtype_and_rank

    return loss.call(*match_dtype_and_rank(labels, outputs, None)[:2])


def _over_the_unmasked(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Scaled so that an example's mean is that of its unmasked steps."""
    share = tf.reduce_mean(mask, axis=list(range(1, mask.shape.rank)), keepdims=True)
    return values * tf.math.divide_no_nan(mask, share)


class KerasMetrics(HostMetric):
    """Metrics as `compile` takes them: by name, as objects or functions, and for each output."""

    def __init__(
        self, plain: Any, weighted: Any = None, output_names: Any = None, name: str | None = None
    ) -> None:
        from tf_keras.src.engine import compile_utils

        def anew(metric: Any) -> Any:  # Training and evaluation must not share their state.
            is_object = isinstance(metric, keras.metrics.Metric)
            return type(metric).from_config(metric.get_config()) if is_object else metric

        copies = (tf.nest.map_structure(anew, metrics) for metrics in (plain, weighted))
        self._name = name
        self._box = compile_utils.MetricsContainer(*copies, output_names)
        self._update = tf.function(
            lambda *parts: (self._box.update_state(*parts), None)[1], autograph=False
        )

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        for metric in self._box.metrics:
            metric.reset_state()

    def update(self, labels: Mapping[str, Any], predictions: Any) -> None:
        parts = (labels["labels"], predictions, labels.get("weights"))
        if self._box.built:
            self._update(*parts)
        else:  # The first call makes the variables.
            self._box.update_state(
                *tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), parts)
            )

    def result(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for metric in self._box.metrics:
            value = tf.nest.map_structure(np.asarray, metric.result())
            figures |= value if isinstance(value, dict) else {self._name or metric.name: value}
        return figures


class OnLabels(HostMetric):
    """Gives a user's host metric the labels alone, without the sample weights."""

    def __init__(self, inner: HostMetric) -> None:
        self._inner = inner

    def reset(self, spec: DataSpec, examples: Examples) -> None:
        self._inner.reset(spec, examples)

    def update(self, labels: Mapping[str, Any], predictions: Any) -> None:
        self._inner.update(labels["labels"], predictions)

    def result(self) -> Any:
        return self._inner.result()
