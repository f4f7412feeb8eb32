"""The base class of tasks, which define losses and metrics from one replica's point of view."""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

from muster.compat.lazy import keras, tf
from muster.contracts.data import DataSpec, Example, Examples
from muster.contracts.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np

    from muster.contracts.per_example import Statistic
    from muster.contracts.predictions import Predictions

Batch: TypeAlias = Mapping[str, "tf.Tensor"]
"""Tensors by field name, each with the batch axis first."""
Losses: TypeAlias = Mapping[str, "tf.Tensor"]
"""Losses by name, each with one value per example."""
Metrics: TypeAlias = Mapping[str, "keras.metrics.Metric | HostMetric"]
"""Keras metrics and `HostMetric`s by name."""


@dataclass(frozen=True)
class Count:
    """The normalizer of a loss that is not a mean over examples.

    Attributes:
        per_example: A count for each example, such as of positive anchors. The loss is divided by
            the sum over the global batch.
        plus: A constant that is added to that sum, for example to keep it above zero.
    """

    per_example: tf.Tensor
    plus: float = 0.0


class HostMetric(abc.ABC):
    """A metric in NumPy, such as COCO mAP, on what `Task.postprocess` returned on all replicas."""

    @abc.abstractmethod
    def reset(self, spec: DataSpec, examples: Examples) -> None:
        """Clears the state for an evaluation. A batch's `index` field points into `examples`."""

    @abc.abstractmethod
    def update(self, labels: Any, predictions: Any) -> None:
        """Accumulates one batch of labels and predictions, from which padding has been removed."""

    @abc.abstractmethod
    def result(self) -> float | Mapping[str, float | None] | None:
        """Returns the metric's value, or several values by name. None means undefined."""

    def pictures(self) -> Mapping[str, np.ndarray]:
        """Returns uint8 RGB images of the whole split, such as a confusion matrix, by file name."""
        return {}

    def per_example_statistics(self) -> Sequence[Statistic]:
        """Returns what `muster compare` needs for intervals over examples, after `result`.

        For a mean over examples, that is `[muster.per_example.Ratio.of_values(NAME, values)]`.
        """
        return ()

    def per_example_predictions(self) -> Sequence[Predictions]:
        """Returns what `muster analyze` needs to explain the errors, after `result`.

        For a classifier, that is `[muster.per_example.ClassScores.of_tables(labels, scores)]`.
        """
        return ()


class Task(abc.ABC):
    """The base class of tasks. A subclass must define `losses`, and may override the rest.

    `survey`, `prepare` and `picture` run on the host. The methods that take a batch are traced
    by `tf.function`, and should keep shapes static. Declare settings as the fields of a
    `@dataclass(frozen=True, kw_only=True)`.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = {"loss": "min"}
    """The metrics that can select the best checkpoint, and whether each is maximised or minimised.

    The first is the default, unless `survey` names another in `spec.facts["monitor"]`.
    """

    learned_facts: ClassVar[Sequence[str]] = ()
    """The facts that `survey` learns from the training split, such as a vocabulary.

    On a resume, a warm start or an evaluation, its `spec` already has the earlier run's.
    """

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        """Inspects the data before the model is built, and returns `spec` with any new facts."""
        return spec

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        """Preprocesses and augments one example into numeric arrays of fixed shapes.

        It runs on several threads. Use `rng` for all randomness. It is None in evaluation.
        """
        return example

    def needs_prepare(self, spec: DataSpec) -> bool:
        """Returns whether `prepare` changes this data. If not, arrays are batched much faster."""
        return getattr(self.prepare, "__func__", None) is not Task.prepare

    def measure_lengths(self, examples: Examples, spec: DataSpec) -> np.ndarray | None:
        """Returns each training example's length, so that a batch gets similar ones, or None."""
        return None

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        """Returns the task to use once the model is built, which may be a copy from `knowing`.

        `sample` is a batch of one example, preprocessed as for evaluation.
        """
        return self

    def for_training(self, model: keras.Model, spec: DataSpec) -> Task:
        """Follows `for_model` if the model is to be trained, and is the place to load a teacher."""
        return self

    def knowing(self, known: Any) -> Self:
        """Returns a copy of the task with its attribute `known` set, for use in `for_model`."""
        task = copy.copy(self)
        object.__setattr__(task, "known", known)  # Tasks are frozen dataclasses.
        return task

    def targets(self, model: keras.Model, batch: Batch, *, training: bool) -> Batch:
        """Returns the batch with targets assigned or examples mixed, outside the gradient tape."""
        return batch

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> Any:
        """Runs the forward pass, by default on `input`. The engine casts the outputs to float32."""
        return model(self._require_field(batch, "input", "forward"), training=training)

    @abc.abstractmethod
    def losses(self, batch: Batch, outputs: Any) -> Losses:
        """Returns the losses by name, each with one value per example. The engine reduces them."""

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        """Returns normalizers, from the labels alone, for losses that are not per-example means."""
        return {}

    def loss_weights(self) -> Mapping[str, float]:
        """Returns the weights of the losses in the total loss, by name. The default weight is 1."""
        return {}

    def metrics(self, *, training: bool) -> Metrics:
        """Returns new metric objects, for training or for evaluation."""
        return {}

    def postprocess(self, model: keras.Model, batch: Batch, outputs: Any) -> tuple[Any, Any]:
        """Returns the labels and predictions for the metrics, each with the batch axis first."""
        return self._require_field(batch, "label", "postprocess"), outputs

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray | None:
        """Draws a validation example and its prediction as a uint8 RGB image, or returns None."""
        return None

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str | None:
        """Describes the same in text, which the report shows below any picture."""
        return None

    def depict(self, example: Example, spec: DataSpec) -> np.ndarray | str | None:
        """Shows an example's input for `muster analyze`, as a uint8 RGB image or as text.

        An example with an `image`, or with pixels as its `input`, is shown without this.
        """
        return None

    def _require_field(self, batch: Batch, name: str, method: str) -> tf.Tensor:
        if name not in batch:
            raise ConfigError(
                f"The examples have no {name!r}, only {', '.join(batch)}. "
                f"Supply it, or override {type(self).__name__}.{method}."
            )
        return batch[name]


class TaskGroup:
    """A `task` entry for multitask training. Each of its tasks has a section under `tasks`.

    Attributes:
        members: The names of the tasks.
        share: Regular expression for the variables that their models share.
    """

    members: Sequence[str]
    share: str | None

    def choices(self, task: str) -> Mapping[str, str]:
        """Returns the entries, by config group, that replace the defaults of `task` here."""
        return {}
