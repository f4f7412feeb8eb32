"""How a trained model is applied to new inputs, in `predict`, `muster.load` and `export`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from muster.compat.lazy import tf
from muster.compat.tf_internals import flat_paths
from muster.contracts.data import DataSpec, Example
from muster.contracts.errors import DataError
from muster.contracts.task import Task

Tensors: TypeAlias = Mapping[str, "tf.Tensor"]
Outputs: TypeAlias = Mapping[str, np.ndarray]
"""The result of `Serving.outputs` for one example."""

DEFAULT_SIGNATURE = "serving_default"

TOLERANCE = 1e-3
"""How far an export's outputs may be from the checkpoint's: absolute up to 1, relative above."""


@dataclass(frozen=True)
class Signature:
    """A serving signature of an exported model, for one example. Muster adds the batch axis.

    Attributes:
        inputs: The tensors that a caller passes, by name.
        prepare: In-graph preprocessing, from those inputs to the fields that `Task.prepare` makes.
        feed: Returns an example's inputs for verifying the export, or None if the example does not
            fit this signature. By default, the example's fields of the same names are used.
        trials: Takes the place of `Serving.trials` for this signature.
        exported: Takes the place of `Serving.exported`.
    """

    inputs: Mapping[str, tf.TensorSpec]
    prepare: Callable[[Tensors], Tensors] = dict
    feed: Callable[[Example], Mapping[str, Any] | None] | None = None
    trials: Callable[[Sequence[Example], Path], Sequence[Example]] | None = None
    exported: Callable[[Tensors], Tensors] | None = None


class Serving(abc.ABC):
    """Defines inference for a task and its subclasses: `class Mine(Serving, task=MyTask)`.

    An example from `read` goes through the task's `prepare`, `targets`, `forward` and
    `postprocess`, as in evaluation, and then through `outputs` and `describe`.

    Attributes:
        task: The run's task. After `blank` has been called, it is the result of `Task.for_model`.
        spec: The `DataSpec` that the run saved.
        data: The run's `data.*` settings.
    """

    suffixes: ClassVar[Sequence[str]] = ()
    """The suffixes of the files to read from a folder. If empty, all files are read."""
    settings: ClassVar[Sequence[str]] = ("task.*",)
    """Glob patterns for the config keys that a user may override at prediction time."""
    any_batch: ClassVar[bool] = False
    """Whether the task can be traced with a dynamic batch size, which makes an export faster."""
    finds_objects: ClassVar[bool] = False
    """Whether `describe` returns detections as `objects`, which can be saved as COCO results."""
    takes_strings: ClassVar[bool] = False
    """Whether a `str` from Python is an input itself, and only a `Path` names a file."""
    takes_frames: ClassVar[bool] = False
    """Whether `read` takes an RGB array, so that a video can be predicted on frame by frame."""
    takes_thresholds: ClassVar[bool] = False
    """Whether it follows `Facts.thresholds`, which `--threshold` sets in its spec."""
    echoed_fields: ClassVar[Sequence[str]] = ()
    """The fields from `Task.prepare` that join the outputs, in a prediction and in an export."""

    def __init_subclass__(cls, task: type[Task] | None = None) -> None:
        if task:
            _SERVING_BY_TASK[task] = cls

    def __init__(self, task: Any, spec: DataSpec, data: Mapping[str, Any]) -> None:
        self.task, self.spec, self.data = task, spec, data

    @abc.abstractmethod
    def blank(self) -> Example:
        """Returns a dummy example, which builds the model and supplies labels for new inputs."""

    @abc.abstractmethod
    def read(self, source: Any) -> Example | Sequence[Example | DataError]:
        """Reads an unlabelled example, or a list of them, from a `Path` or a Python value.

        It runs on several threads. Raise DataError with the reason if the source is unreadable.
        """

    def listed(self, folder: Path, files: Sequence[Path]) -> Sequence[Path]:
        """Selects the paths to read from all the files below a folder, by default by `suffixes`."""
        return [file for file in files if not self.suffixes or file.suffix.lower() in self.suffixes]

    def outputs(self, predictions: Any) -> Tensors:
        """Returns the predictions of `Task.postprocess` as a flat dict of tensors. It is traced."""
        if not tf.nest.is_nested(predictions):
            return {"output": predictions}
        prefix = () if isinstance(predictions, Mapping) else ("output",)
        names = ("_".join(map(str, (*prefix, *path))) for path in flat_paths(predictions))
        return dict(zip(names, tf.nest.flatten(predictions), strict=True))

    def describe(self, example: Example, outputs: Outputs) -> dict[str, Any]:
        """Returns one example's prediction as JSON-serialisable values."""
        return {name: to_json_value(values) for name, values in outputs.items()}

    def draws(self) -> bool:
        """Returns whether `picture` can draw this run's predictions."""
        return type(self).picture is not Serving.picture

    def picture(self, example: Example, outputs: Outputs) -> np.ndarray | None:
        """Draws a prediction as a uint8 RGB image, or returns None."""
        return None

    def encode_mask(self, example: Example, outputs: Outputs) -> bytes | None:
        """Returns a prediction as the PNG that `predict --masks` writes, or None."""
        return None

    def signatures(self) -> Mapping[str, Signature]:
        """Returns the SavedModel signatures, with `serving_default`, or {} if there are none."""
        return {}

    def exported(self, outputs: Tensors) -> Tensors:
        """Returns an export's outputs, doing in the graph what `describe` does on the host."""
        return outputs

    def lite_signature(self) -> Signature | None:
        """Returns the fixed-shape signature for LiteRT (TFLite), or None if unsupported."""
        return None

    def onnx_signature(self) -> Signature | None:
        """Returns the signature for ONNX, which has few string ops, or None if unsupported."""
        return self.signatures().get(DEFAULT_SIGNATURE)

    def restore_predictions(self, outputs: Outputs) -> Any:
        """Turns an export's outputs back into one row of `Task.postprocess`'s predictions.

        The task's metrics then score them, for `evaluate --export` and `export --quantize`.
        """
        return outputs.get("output", outputs)

    def trials(self, examples: Sequence[Example], scratch: Path) -> Sequence[Example]:
        """Returns the examples on which to verify an export, given any real ones that were found.

        `scratch` is a temporary folder that lasts until the verification ends.
        """
        return examples or [self.blank()]

    def difference(self, expected: Outputs, actual: Outputs) -> float | None:
        """Returns how far an export's outputs are from the checkpoint's. None if both are empty."""
        return max(max_difference(expected[name], actual[name]) for name in expected)


_SERVING_BY_TASK: dict[type[Task], type[Serving]] = {}


def find_serving(task: Task) -> type[Serving] | None:
    """Returns the `Serving` declared for the task's class, or for its nearest base class."""
    return next(filter(None, map(_SERVING_BY_TASK.get, type(task).__mro__)), None)


def max_difference(expected: np.ndarray, actual: np.ndarray) -> float:
    """Returns the largest difference as TOLERANCE measures it. Unequal non-floats give infinity."""
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.dtype.kind != "f" or expected.shape != actual.shape:
        return 0.0 if to_json_value(expected) == to_json_value(actual) else np.inf
    differences = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
    return float(np.where(np.isnan(differences), np.inf, differences).max(initial=0))


def to_json_value(values: Any) -> Any:
    """Converts an array to nested lists of numbers or text, without float32's spurious digits."""
    array = np.asarray(values)
    if array.dtype.kind in "OS":
        if array.ndim:
            return [to_json_value(row) for row in array]
        return text.decode() if isinstance(text := array.item(), bytes) else text
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
