"""The base classes of the file formats that a plug-in can add."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from muster.compat.lazy import tf
from muster.contracts.data import DataSpec
from muster.contracts.serving import Serving, Signature


class AnnotationFormat(abc.ABC):
    """A format of bounding box annotations, which `data=boxes` then detects beside its own."""

    @abc.abstractmethod
    def find(self, files: Sequence[Path]) -> Sequence[Path]:
        """Returns the annotation files among a data set's files, or none for another format."""

    @abc.abstractmethod
    def read(self, file: Path) -> Iterable[Mapping[str, Any]]:
        """Yields a dict for each image, or each box, in one file. Raise DataError if it is invalid.

        A dict has `image`, the image's file name or path; `boxes`, each as (ymin, xmin, ymax, xmax)
        in pixels; and `classes`, the name of each box's class. It may have a `split`. Otherwise
        the name of the file or its folder gives the split.
        """


class TracedModel(Protocol):
    """A run's model with its preprocessing and postprocessing, as an `ExportFormat` gets it.

    Attributes:
        spec: The data's shapes and classes.
        variables: An object that tracks the model's variables, which TensorFlow's savers need.
    """

    spec: DataSpec
    variables: tf.Module

    def trace(self, signature: Signature) -> tf.types.experimental.ConcreteFunction:
        """Returns the function of one signature, from named inputs to named outputs."""

    def read_training_inputs(
        self, signature: Signature, count: int
    ) -> Iterable[Mapping[str, np.ndarray]]:
        """Yields up to so many training examples as batches of one, to calibrate a quantisation."""

    def make_dummy_inputs(self, signature: Signature) -> Mapping[str, np.ndarray]:
        """Returns a batch of one that holds nothing of the user's data."""


class ExportFormat(abc.ABC):
    """A format for `muster export`. Muster loads each export, and compares it with the run."""

    batch_size: ClassVar[int | None] = None
    """The batch size of the traced functions. None accepts any."""

    @property
    def is_lossy(self) -> bool:
        """Whether it rounds the model. Its score is then compared, in place of its outputs."""
        return False

    def signatures(self, serving: Serving) -> Mapping[str, Signature]:
        """Returns the signatures to export, by name. Empty means that the task does not fit."""
        return serving.signatures()

    @abc.abstractmethod
    def write(self, model: TracedModel, signatures: Mapping[str, Signature], folder: Path) -> None:
        """Writes the export into an empty folder."""

    @abc.abstractmethod
    def load(self, folder: Path, signature: str) -> Callable[..., Mapping[str, np.ndarray]]:
        """Returns a function that runs one written signature on arrays, which it takes by name."""
