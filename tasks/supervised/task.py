"""The supervised task. Its losses come from the model, or are named in the config."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np

from muster import (
    Batch,
    ConfigError,
    Count,
    DataSpec,
    Example,
    Examples,
    Facts,
    Losses,
    Metrics,
    Task,
    keras,
    register,
    tf,
)
from muster.bounds import NonNegative
from muster.data.pairs import unflatten_field
from muster.tasks.common import keras_internals
from muster.tasks.common.keras_internals import CompiledLosses
from muster.tasks.common.labels.losses import are_probabilities, split_auxiliary
from muster.tasks.common.labels.metrics import Goals, KeptScores
from muster.tasks.supervised.lookup import WithProbabilities, find_loss, find_metric
from muster.tasks.tables import encoding
from muster.tasks.tables.encoding import TableEncoding
from muster.tasks.tables.metrics import KeptValues, RegressionErrors
from muster.tasks.tables.sources import SUFFIXES

LossName = Annotated[str, register.choice("loss", unregistered=True)]
MetricName = Annotated[str, register.choice("metric", unregistered=True)]

_REGRESSION = re.compile(r"l1|r2(score)?|r?ms(l?e)|map?e|huber|logcosh|poisson|(root)?mean.*error")
_CLASSIFICATION = re.compile("(sparsecategorical)?crossentropy|focal")
_MAX_KEPT_OUTPUTS = 32

log = logging.getLogger("muster")


@runtime_checkable
class SuppliesLosses(Protocol):
    """A model that computes losses of its own."""

    def supplied_losses(self, outputs: Any, labels: Any, /) -> Losses | tf.Tensor:
        """Returns one loss, or several by name, each with one value per example."""


@dataclass(frozen=True)
class _ModelInfo:
    """What `for_model` learns about the model."""

    model: keras.Model
    compiled: CompiledLosses | None
    losses: Mapping[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]]
    metrics: Sequence[str]
    calls_add_loss: bool
    has_auxiliary: bool
    output_names: Any
    gives_probabilities: bool
    table: TableEncoding | None
    width: int
    kept: Literal["scores", "values"] | None


@register.task(
    defaults={"model": "mlp", "data": "arrays", "schedule": "cosine", "trainer.log_every": 100}
)
@dataclass(frozen=True, kw_only=True)
class Supervised(Task):
    """Trains any Keras model on features and labels.

    Args:
        loss: Names of registered or Keras losses, added to the model's own. `auto` adds none if
            the model has a loss, else a cross-entropy if the data has classes, else `mse`.
        metric: Names of registered or Keras metrics, added to the compiled ones. `auto` is
            `accuracy` if the data has classes and the model is not compiled.
        ignore_label: A class index that the losses in `task.loss` ignore.
        auxiliary_weight: Weight of the same losses on the model's output named `auxiliary`.
    """

    scores: ClassVar[Goals] = {"loss": "min", "accuracy": "max", "rmse": "min"}
    learned_facts: ClassVar[Sequence[str]] = (encoding.LEARNED,)
    known: ClassVar[_ModelInfo]

    loss: tuple[LossName, ...] | LossName = "auto"
    metric: tuple[MetricName, ...] | MetricName = "auto"
    ignore_label: int | None = None
    auxiliary_weight: NonNegative = 0.4

    @classmethod
    def imply_choices(cls, given: Mapping[str, Any]) -> Mapping[str, str]:
        is_table = "data.target" in given or str(given.get("data.path")).lower().endswith(SUFFIXES)
        return {"data": "table"} if is_table else {}

    def implied_label_type(self) -> Literal["auto", "classes", "values"]:
        """Returns what the losses, or else the metrics, say about the labels."""
        losses, metrics = _as_names(self.loss, ()), _as_names(self.metric, ())
        names = [name.lower().replace("_", "") for name in losses or metrics]
        if names and all(map(_REGRESSION.fullmatch, names)) and "accuracy" not in metrics:
            return "values"
        return "classes" if any(map(_CLASSIFICATION.fullmatch, names)) else "auto"

    def list_guessed_settings(self, spec: DataSpec) -> Mapping[str, object]:
        losses = list(self.known.losses) if hasattr(self, "known") else []
        return {"task.loss": losses[0]} if self.loss == "auto" and losses else {}

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        """Records an example's shapes and dtypes, so that the model can be built without data."""
        if encoding.is_table(spec):
            monitor = "rmse" if not spec.classes else "accuracy" if self.metric == "auto" else None
            return Facts(monitor=monitor).add_to(encoding.survey(spec, splits))
        arrays = {k: np.asarray(v) for k, v in next(iter(splits.values()))[0].items()}
        fields = {
            name: [list(array.shape), array.dtype.name.replace("float64", "float32")]
            for name, array in arrays.items()
            if array.dtype.kind in "biuf"
        }
        return Facts(fields=fields).add_to(spec)

    def needs_prepare(self, spec: DataSpec) -> bool:
        return encoding.is_table(spec) or type(self).prepare is not Supervised.prepare

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        return encoding.find(spec).encode(example) if encoding.is_table(spec) else example

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        if type(model).train_step is not keras.Model.train_step:
            raise ConfigError(
                "The model has a train_step of its own, which Muster would never call. Move its "
                "losses to add_loss or supplied_losses, or register a trainer."
            )
        outputs = model(_unpack(sample)[0], training=False)
        main, auxiliary = split_auxiliary(outputs)
        adds_loss, is_compiled = _calls_add_loss(model), keras_internals.has_compiled_loss(model)
        if is_compiled and type(model.optimizer).__name__ != "RMSprop":  # Keras's default
            log.warning("The compiled optimizer is not used. Choose one with optimizer=NAME.")
        losses = _as_names(self.loss, ())
        has_loss = is_compiled or adds_loss or isinstance(model, SuppliesLosses)
        if self.loss == "auto" and not has_loss:
            losses = (_default_loss(main, spec),)
            log.info("The model has no loss, so task.loss is %s.", losses[0])
        if losses and (tf.nest.is_nested(main) or tf.nest.is_nested(_unpack(sample)[1])):
            raise ConfigError("task.loss needs one output and label. For more, compile the model.")
        if has_loss and not tf.nest.is_nested(main):
            _check_ranks_are_not_values(main, spec)
        if self.ignore_label is not None and not losses:
            raise ConfigError("task.ignore_label applies to task.loss, and none is named.")
        if "cross_entropy" in losses and not tf.nest.is_nested(main):
            _check_logits(main, spec, self.ignore_label)
        if auxiliary is None and self.auxiliary_weight != type(self).auxiliary_weight:
            raise ConfigError("task.auxiliary_weight: the model has no output named `auxiliary`.")
        add_accuracy = spec.classes and not is_compiled and self.ignore_label is None
        names = model.output_names if auxiliary is None else None
        is_vector = not tf.nest.is_nested(main) and main.shape.rank == 2
        compiled = CompiledLosses(model, names, main) if is_compiled else None
        if compiled and (summed := compiled.summed):
            raise ConfigError(f"The compiled loss {summed[0]} is a sum. Muster takes means.")
        info = _ModelInfo(
            model,
            losses={str(name): find_loss(name) for name in losses},
            compiled=compiled,
            metrics=_as_names(self.metric, ("accuracy",) if add_accuracy else ()),
            calls_add_loss=adds_loss,
            has_auxiliary=auxiliary is not None,
            output_names=names,
            gives_probabilities=bool(spec.classes) and is_vector and are_probabilities(main),
            table=encoding.find(spec) if encoding.is_table(spec) else None,
            width=main.shape[1] if is_vector else 0,
            kept=_choose_kept(main, _unpack(sample)[1], spec) if is_vector else None,
        )
        return self.knowing(info)

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> Any:
        features = _unpack(batch)[0]
        outputs = {"model": model(features, training=training)}
        if not training and hasattr(self, "known") and self.known.calls_add_loss:
            # `add_loss` gives one number per batch, so run each example as a batch of one.
            def added_loss(example: Any) -> tf.Tensor:
                model(tf.nest.map_structure(lambda x: x[None], example), training=False)
                return sum(tf.reduce_mean(tf.cast(x, tf.float32)) for x in model.losses)

            outputs["added"] = tf.map_fn(added_loss, features, fn_output_signature=tf.float32)
        return outputs

    def losses(self, batch: Batch, outputs: Mapping[str, Any]) -> Losses:
        _, labels, weights = _unpack(batch)
        main, auxiliary = split_auxiliary(outputs["model"])
        losses = self._head_losses(labels, main, weights)
        if auxiliary is not None:
            for name, values in self._head_losses(labels, auxiliary, weights).items():
                losses[f"auxiliary_{name}"] = self.auxiliary_weight * values
        if isinstance(self.known.model, SuppliesLosses):
            supplied = self.known.model.supplied_losses(outputs["model"], labels)
            losses |= supplied if isinstance(supplied, Mapping) else {"supplied": supplied}
        return losses | ({"added": outputs["added"]} if "added" in outputs else {})

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        if self.ignore_label is None:
            return {}
        kept = tf.cast(_unpack(batch)[1] != self.ignore_label, tf.float32)
        count = Count(tf.reduce_sum(tf.reshape(kept, [kept.shape[0], -1]), axis=1))
        prefixes = ["", "auxiliary_"] if self.known.has_auxiliary else [""]
        return {prefix + name: count for prefix in prefixes for name in self.known.losses}

    def metrics(self, *, training: bool) -> Metrics:
        from muster.tasks.supervised.keras_metrics import KerasMetrics

        options = {"training": training, "gives_probabilities": self.known.gives_probabilities}
        found = {str(name): find_metric(name, **options) for name in self.known.metrics}
        metrics = {name: metric for name, metric in found.items() if metric is not None}
        if self.known.table and self.known.table.target_mean and not training:
            metrics["errors"] = RegressionErrors(list(metrics))
        elif self.known.kept and not training and type(self).postprocess is Supervised.postprocess:
            scores = WithProbabilities(KeptScores(), self.known.gives_probabilities)
            metrics["kept"] = scores if self.known.kept == "scores" else KeptValues()
        plain, weighted = keras_internals.compiled_metrics(self.known.model)
        if plain or weighted:
            return {"compiled": KerasMetrics(plain, weighted, self.known.output_names), **metrics}
        return metrics

    def postprocess(self, model: keras.Model, batch: Batch, outputs: Any) -> tuple[Any, Any]:
        _, labels, weights = _unpack(batch)
        predictions = split_auxiliary(outputs["model"])[0]
        if self.known.table:
            labels, predictions = map(self.known.table.to_target_units, (labels, predictions))
        return {"labels": labels} | ({} if weights is None else {"weights": weights}), predictions

    def depict(self, example: Example, spec: DataSpec) -> str | None:
        return encoding.describe_row(example, spec) if encoding.is_table(spec) else None

    def _head_losses(self, labels: Any, outputs: Any, weights: Any) -> dict[str, tf.Tensor]:
        compiled = self.known.compiled
        losses = _apply_compiled(compiled, labels, outputs, weights) if compiled else {}
        for name, loss in self.known.losses.items():
            if self.ignore_label is None:
                losses[name] = _per_example(loss(labels, outputs), weights, tf.reduce_mean)
            else:
                kept = labels != self.ignore_label
                values = loss(tf.where(kept, labels, tf.zeros_like(labels)), outputs)
                values = tf.where(tf.reshape(kept, tf.shape(values)), values, 0.0)
                losses[name] = _per_example(values, weights, tf.reduce_sum)
        return losses


def _apply_compiled(
    compiled: CompiledLosses, labels: Any, outputs: Any, weights: Any
) -> dict[str, tf.Tensor]:
    """Returns each output's compiled loss with one value per example, in place of Keras's mean."""
    losses, flat = {}, tf.nest.flatten(outputs)
    labels, weights = compiled.align(outputs, labels), compiled.align(outputs, weights)
    per_output = zip(compiled.per_output, labels, flat, weights, strict=True)
    for (name, loss, factor), label, output, weight in per_output:
        if loss is None or label is None:
            continue
        values = keras_internals.unreduced_loss(loss, label, output)
        values *= 1.0 if factor is None else factor
        mask = keras_internals.tensor_mask(output)  # AutoGraph cannot convert `:=`.
        if mask is not None:
            # Rescale, so that an example's mean is that of its unmasked steps.
            mask = tf.cast(mask, tf.float32)
            kept = tf.reduce_mean(mask, axis=list(range(1, mask.shape.rank)), keepdims=True)
            values *= tf.math.divide_no_nan(mask, kept)
        losses[name if len(flat) > 1 else "compiled"] = _per_example(values, weight, tf.reduce_mean)
    return losses


def _choose_kept(
    outputs: tf.Tensor, labels: Any, spec: DataSpec
) -> Literal["scores", "values"] | None:
    """Returns what a vector of outputs is to `muster analyze`, if it fits the labels."""
    width, classes = outputs.shape[1], len(spec.classes)
    size = None if tf.nest.is_nested(labels) else labels.shape[1:].num_elements()
    if classes:
        fits = (width == classes and size in (1, classes)) or (width, size, classes) == (1, 1, 2)
        return "scores" if fits and classes > 1 else None
    return "values" if size == width and width <= _MAX_KEPT_OUTPUTS else None


def _default_loss(outputs: Any, spec: DataSpec) -> str:
    if not spec.classes or tf.nest.is_nested(outputs):
        return "mse"
    if not are_probabilities(outputs):
        return "cross_entropy"
    return "binary_crossentropy" if outputs.shape[-1] == 1 else "sparse_categorical_crossentropy"


def _check_logits(outputs: tf.Tensor, spec: DataSpec, ignored: int | None) -> None:
    if are_probabilities(outputs):
        raise ConfigError(
            "task.loss=cross_entropy takes logits, and the model gives probabilities. Use "
            "task.loss=sparse_categorical_crossentropy, or drop the last activation."
        )
    if outputs.shape[-1] < len(spec.classes) and ignored is None:
        raise ConfigError(
            f"The model has {outputs.shape[-1]} output(s) for {len(spec.classes)} classes. Give it "
            "one for each, or name another loss, such as task.loss=mse."
        )


def _check_ranks_are_not_values(outputs: tf.Tensor, spec: DataSpec) -> None:
    """Refuses a regression on class indices that stand for other numbers."""
    are_numbers = len(spec.classes) > 2 and all(x.lstrip("-").isdecimal() for x in spec.classes)
    are_indices = spec.classes == tuple(map(str, range(len(spec.classes))))
    if outputs.shape[1:] in ((), (1,)) and are_numbers and not are_indices:
        raise ConfigError(
            f"The model has one output, but the labels were taken for {len(spec.classes)} classes. "
            "For regression, add data.label_type=values."
        )


def _as_names(setting: tuple[str, ...] | str, auto: tuple[str, ...]) -> tuple[str, ...]:
    return auto if setting == "auto" else (setting,) if isinstance(setting, str) else setting


def _unpack(batch: Batch) -> tuple[Any, Any, Any]:
    """Returns features, labels and sample weights. Without labels, the features serve as both."""
    features, labels, weights = (unflatten_field(batch, f) for f in ("input", "label", "weight"))
    if features is None:
        features = {k: v for k, v in batch.items() if k not in ("index", "label", "weight")}
    return features, features if labels is None else labels, weights


def _calls_add_loss(model: keras.Model) -> bool:
    """Returns whether the model's last call left more losses than its regularisers explain."""
    return bool(len(model.losses) > keras_internals.count_regularizers(model))


def _per_example(values: tf.Tensor, weights: tf.Tensor | None, reduce: Any) -> tf.Tensor:
    if values.shape.rank == 0:
        raise ConfigError("A loss gave one number for the whole batch, not one for each example.")
    values = tf.reshape(tf.cast(values, tf.float32), [values.shape[0], -1])
    if weights is not None:
        values *= tf.reshape(tf.cast(weights, tf.float32), [values.shape[0], -1])
    return reduce(values, axis=1)
