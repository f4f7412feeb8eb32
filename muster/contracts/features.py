"""What a backbone may return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from muster.compat.lazy import tf


@dataclass(frozen=True)
class Features:
    """A backbone's feature maps at any strides. A detector resamples them to its pyramid's levels.

    Attributes:
        by_stride: Each map, as [image, y, x, channel], by the input pixels between its cells.
        pooled: [image, channel], for a classifier. By default it averages the coarsest map.
        blocks: The outputs of the stem and of each block, in order, for `model.layer_decay`. By
            default these are the maps.
    """

    by_stride: Mapping[int, tf.Tensor]
    pooled: tf.Tensor | None = None
    blocks: Sequence[tf.Tensor] = ()
