"""Mask R-CNN's heads, applied to regions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from muster.contracts import keras, tf
from muster.tasks.instance.regions import roi_align

# The second stage's moves are small, so its codes are magnified.
CODE_SCALE = (10.0, 10.0, 5.0, 5.0)

Pyramid = Mapping[int, "tf.Tensor"]


def box_head(model: keras.Model, pyramid: Pyramid, regions: tf.Tensor) -> dict[str, tf.Tensor]:
    """Each region's `scores`, with the background's first, and its `boxes` for each class."""
    crops = roi_align(pyramid, regions, model.blueprint.box_crop)
    return dict(_on_each(model.box_head, crops))


def mask_head(
    model: keras.Model, pyramid: Pyramid, regions: tf.Tensor, labels: tf.Tensor
) -> tf.Tensor:
    """The logits of each region's mask, for the class given."""
    crops = roi_align(pyramid, regions, model.blueprint.mask_crop)
    classes = tf.one_hot(labels, model.mask_head.inputs[1].shape[-1])
    return _on_each(model.mask_head, [crops, classes])


def _on_each(head: keras.Model, inputs: Any) -> Any:
    """Runs a head with all images' regions as its batch."""
    images, regions = tf.nest.flatten(inputs)[0].shape[:2]
    outputs = head(tf.nest.map_structure(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), inputs))
    return tf.nest.map_structure(
        lambda x: tf.reshape(tf.cast(x, tf.float32), [images, regions, *x.shape[1:]]), outputs
    )
