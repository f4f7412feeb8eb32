"""Optional methods and attributes that the engine looks for on models and tasks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, Literal, Protocol, runtime_checkable

import numpy as np

from muster.contracts.data import DataSpec, Example
from muster.contracts.trainer import Trainer


@runtime_checkable
class HasPretrainedWeights(Protocol):
    """A model that starts from published weights."""

    def pretrained_weights(self) -> Mapping[str, np.ndarray]:
        """Returns them by variable name. Only a new run calls this, so a resume needs no hub."""


@runtime_checkable
class HasPretrainedOrigin(Protocol):
    """A model that says where its pretrained weights came from, for the run's lineage."""

    def pretrained_origin(self) -> Mapping[str, str]:
        """Returns their `source`, and their hub `revision` or their file's `sha256` if known."""


@runtime_checkable
class HasLearningRateScale(Protocol):
    """A model whose parts train at different learning rates."""

    def lr_scale(self) -> Mapping[str, float]:
        """Returns factors by regular expression on variable names. `trainer.lr_scale` wins."""


@runtime_checkable
class RequiresTrainer(Protocol):
    """A task that works only with one class of trainer, or its subclasses."""

    trainer_kind: ClassVar[type[Trainer]]


@runtime_checkable
class MixesBatches(Protocol):
    """A task that mixes the examples of a batch on the device, if they have the field `mix`."""

    def preview_mix(self, example: Example, partner: Example) -> np.ndarray:
        """Returns the input that two prepared examples would give, for `muster inspect`."""


@runtime_checkable
class MakesGuesses(Protocol):
    """A task that settles some `auto` settings by looking at the data or the model."""

    def list_guessed_settings(self, spec: DataSpec) -> Mapping[str, object]:
        """Returns their values by key, for the run's header."""


@runtime_checkable
class ImpliesLabelType(Protocol):
    """A task whose settings may say what an array of numbers means as labels."""

    def implied_label_type(self) -> Literal["auto", "classes", "values"]:
        """Returns `auto` if they do not."""


@runtime_checkable
class HasClassOutputs(Protocol):
    """A model that says which of its weights belong to which class, for a warm start."""

    def name_class_outputs(self, spec: DataSpec) -> Mapping[str, tuple[int, Sequence[Hashable]]]:
        """Returns an axis and a name for each position along it, by pattern on variable names.

        The spec may be another run's. Positions of the same name mean the same in both.
        """
