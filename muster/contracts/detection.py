"""What a detector tells `task=detection` about itself."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

from muster.compat.lazy import keras, tf
from muster.contracts.task import Batch, Count, Losses


class DetectionObjective(abc.ABC):
    """A detector's targets, losses and decoding. Set it as the model's attribute `objective`.

    The methods are traced, and those that `Task` has too mean the same here. A batch has `input`,
    `boxes` (ymin, xmin, ymax, xmax in its pixels), and their `labels`, which end in -1 for padding.
    `size` is the original image's height and width, and `scale` their factors in the input.
    """

    def targets(self, batch: Batch, *, training: bool) -> Batch:
        """Returns the batch with the targets that do not depend on the model's outputs."""
        return batch

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> Any:
        """Returns the model's outputs."""
        return model(batch["input"], training=training)

    @abc.abstractmethod
    def losses(self, batch: Batch, outputs: Any) -> Losses:
        """Returns the losses by name, each with one value per image."""

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        """Returns the losses' normalizers, from the labels alone."""
        return {}

    def loss_weights(self) -> Mapping[str, float]:
        """Returns the losses' weights in the total."""
        return {}

    @abc.abstractmethod
    def decode(self, batch: Batch, outputs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns [image, box, 4] in the input's pixels, and the scores as [image, box, class]."""
