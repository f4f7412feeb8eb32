"""Optional methods and attributes that the engine looks for on models and tasks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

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


@runtime_checkable
class HasAdapters(Protocol):
    """A model with adapters, such as LoRA's."""

    def merge_adapters(self) -> None:
        """Adds them to the weights that they adapt, and removes them. An export calls this."""


@runtime_checkable
class ReusesFeatures(Protocol):
    """A task that can train on stored features, which examples then have as `frozen_features`."""

    def find_feature_extractor(self, model: Any) -> Callable[[Any], Any] | None:
        """Returns a function from an evaluation batch to its features, if those never change."""


@runtime_checkable
class PredictsOnTiles(Protocol):
    """A task that may score an example in parts. Its `postprocess` gives the index as labels."""

    @property
    def is_tiled(self) -> bool: ...

    def list_tiles(self, example: Example, spec: DataSpec) -> Sequence[Any]:
        """Returns the values for the field `tile`, with each of which the example is prepared."""

    def merge_tiles(
        self, example: Example, spec: DataSpec, tiles: Sequence[Any], predictions: Sequence[Any], /
    ) -> Mapping[str, np.ndarray]:
        """Returns the example's row of predictions, from those of its tiles."""
