"""Honours what a model was given in `compile`, through Keras's own bookkeeping."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from muster.contracts import ConfigError, DataSpec, Examples, HostMetric, keras, tf


def has_loss(model: keras.Model) -> bool:
    return bool(getattr(model, "compiled_loss", None) and model.compiled_loss._user_losses)


def losses(
    model: keras.Model, output_names: Any, labels: Any, outputs: Any, weights: Any
) -> Iterator[tuple[str, Any, Any]]:
    """For each output with a compiled loss: a name, the weighted values, and the sample weights."""
    from tf_keras.src.engine import compile_utils

    given = model.compiled_loss
    box = compile_utils.LossesContainer(given._user_losses, given._user_loss_weights, output_names)
    box._create_metrics = lambda: None  # They would be variables, and the engine keeps the means.
    labels, weights = (box._conform_to_outputs(outputs, part) for part in (labels, weights))
    box.build(outputs)
    flat = tf.nest.flatten(outputs)
    labels, weights = (
        tf.nest.flatten(box._maybe_broadcast_to_outputs(outputs, p)) for p in (labels, weights)
    )
    for name, loss, factor, wanted, output, weight in zip(
        box._output_names, box._losses, box._loss_weights, labels, flat, weights, strict=True
    ):
        if loss is None or wanted is None:
            continue
        if loss.reduction == keras.losses.Reduction.SUM:
            raise ConfigError(
                f"The compiled loss {loss.name} sums over the batch. Muster takes means."
            )
        wanted, output, _ = compile_utils.match_dtype_and_rank(wanted, output, None)
        values = loss.call(wanted, output) * (1.0 if factor is None else factor)
        yield (name if len(flat) > 1 else "compiled"), values, weight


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
