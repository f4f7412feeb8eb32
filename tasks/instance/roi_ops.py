"""Region proposals, RoI sampling, RoIAlign and the RoI heads, as ops with static shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from muster import keras, next_seed, tf
from muster.models.backbones.resnet import Pyramid
from muster.models.detection.two_stage import TwoStageModel
from muster.tasks.detection import boxes, nms

# As in the FPN paper, an RoI of this size is pooled from this level.
_CANONICAL_SIZE, _CANONICAL_LEVEL = 224, 4


def propose(
    rpn: Mapping[str, tf.Tensor],
    anchors: tf.Tensor,
    anchors_per_level: Sequence[int],
    image_size: tf.Tensor,
    *,
    top_k: int,
    iou_threshold: float,
    limit: int,
) -> tf.Tensor:
    """Returns `limit` zero-padded proposals per image, after NMS on the `top_k` of each level.

    `rpn` holds each anchor's logit as `scores`, and its deltas as `boxes`. They get no gradient.
    `image_size` is each image's height and width without its padding.
    """
    logits, deltas = (tf.stop_gradient(tf.cast(rpn[k], tf.float32)) for k in ("scores", "boxes"))
    parts = tf.sigmoid(logits[..., 0]), deltas, anchors[None]
    by_level = zip(*(tf.split(x, anchors_per_level, axis=1) for x in parts), strict=True)
    top_scores, top_deltas, top_anchors, levels = [], [], [], []
    for level, (scores, level_deltas, level_anchors) in enumerate(by_level):
        scores, indices = tf.math.top_k(scores, min(top_k, anchors_per_level[level]))
        top_scores.append(scores)
        top_deltas.append(tf.gather(level_deltas, indices, batch_dims=1))
        top_anchors.append(tf.gather(level_anchors[0], indices))
        levels += [level] * scores.shape[1]
    decoded = boxes.decode(tf.concat(top_deltas, axis=1), tf.concat(top_anchors, axis=1))
    decoded = boxes.clip(decoded, image_size)
    scores = tf.where(_has_area(decoded), tf.concat(top_scores, axis=1), 0.0)
    return nms.tiled_nms(decoded, scores, tf.constant(levels, tf.float32), iou_threshold, limit)


def replace_padding(rois: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the RoIs with a one-pixel box for each empty one, and a mask of the valid ones."""
    valid = _has_area(rois)
    return tf.where(valid[..., None], rois, [0.0, 0.0, 1.0, 1.0]), valid


def sample(
    matches: tf.Tensor, total: int, max_positives: int, *, training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Samples positives, then negatives up to `total`. Returns their indices and their matches.

    Padding is IGNORED. Evaluation uses the same noise for every image, so batching does not matter.
    """
    images, count = matches.shape
    shape, seed = ([images, count], next_seed()) if training else ([count], [0, 0])
    noise = tf.random.stateless_uniform(shape, seed, minval=1.0, maxval=2.0)
    positives = tf.math.top_k(tf.where(matches >= 0, noise + 1, 0.0), min(max_positives, count))
    negatives = tf.math.top_k(tf.where(matches == boxes.BACKGROUND, noise, 0.0), min(total, count))
    priority = tf.concat([positives.values, negatives.values], axis=1)
    indices = tf.concat([tf.cast(x.indices, tf.int64) for x in (positives, negatives)], axis=1)
    priority, order = tf.math.top_k(priority, min(total, count))
    indices = tf.gather(indices, order, batch_dims=1)
    return indices, boxes.ignore_unless(priority > 0, tf.gather(matches, indices, batch_dims=1))


def roi_align(pyramid: Pyramid, rois: tf.Tensor, size: int) -> tf.Tensor:
    """Returns [image, RoI, size, size, channel], from the pyramid level that suits each RoI's area.

    Each bin is one bilinear sample at its centre. A level's cell `i` lies at pixel `i * stride`.
    """
    levels, maps = zip(*sorted(pyramid.items()), strict=True)
    (images, count, _), channels = rois.shape, maps[0].shape[-1]
    roi_size = tf.sqrt(tf.reduce_prod(rois[..., 2:] - rois[..., :2], axis=-1))
    level = _CANONICAL_LEVEL + tf.floor(tf.math.log(roi_size / _CANONICAL_SIZE) / tf.math.log(2.0))
    level = tf.clip_by_value(level, levels[0], levels[-1])
    map_index = tf.cast(level, tf.int64) - levels[0]
    # All levels of all images are flattened into one table, so that one gather reads every sample.
    cells = [x.shape[1] * x.shape[2] for x in maps]
    map_start = tf.gather(np.cumsum([0, *cells[:-1]], dtype=np.int64), map_index)
    map_start += tf.range(images, dtype=tf.int64)[:, None] * sum(cells)
    map_size = tf.gather(np.array([x.shape[1:3] for x in maps], np.int64), map_index)

    last = tf.cast(map_size - 1, tf.float32)[..., None]
    points = tf.minimum(_bin_centres(rois, size) / 2 ** level[..., None, None], last)
    below = tf.floor(points)
    neighbours = [(below, 1 - points + below), (tf.minimum(below + 1, last), points - below)]
    table = tf.concat([tf.reshape(x, [images, -1, channels]) for x in maps], axis=1)
    indices, weights = [], []
    for rows, row_weights in neighbours:
        row_starts = map_start[..., None] + tf.cast(rows[:, :, 0], tf.int64) * map_size[..., 1:]
        for columns, column_weights in neighbours:
            indices.append(row_starts[..., None] + tf.cast(columns[:, :, 1, None], tf.int64))
            weights.append(row_weights[:, :, 0, :, None] * column_weights[:, :, 1, None])
    corners = tf.gather(tf.reshape(table, [-1, channels]), tf.reshape(indices, [4, -1]))
    pooled = tf.reduce_sum(corners * tf.cast(tf.reshape(weights, [4, -1, 1]), table.dtype), axis=0)
    return tf.reshape(pooled, [images, count, size, size, channels])


def run_box_head(model: TwoStageModel, pyramid: Pyramid, rois: tf.Tensor) -> Any:
    """Returns each RoI's class logits as `scores`, and its per-class deltas as `boxes`."""
    return _run_head(model.box_head, roi_align(pyramid, rois, model.blueprint.box_crop))


def run_mask_head(model: TwoStageModel, pyramid: Pyramid, rois: tf.Tensor, labels: Any) -> Any:
    """Returns the logits of each RoI's mask for the class in `labels`."""
    features = roi_align(pyramid, rois, model.blueprint.mask_crop)
    one_hot = tf.one_hot(labels, model.mask_head.inputs[1].shape[-1])
    return _run_head(model.mask_head, [features, one_hot])


def mask_targets(masks: tf.Tensor, mask_boxes: tf.Tensor, rois: tf.Tensor, size: int) -> tf.Tensor:
    """Resamples masks, [image, RoI, y, x] from 0 to 255, from their boxes to the RoIs as 0 or 1."""
    cells = masks.shape[-1]
    box_sizes = tf.maximum(mask_boxes[..., 2:] - mask_boxes[..., :2], 1e-6)[..., None]
    points = (_bin_centres(rois, size) - mask_boxes[..., :2, None]) / box_sizes * cells - 0.5
    weights = tf.nn.relu(1 - tf.abs(points[..., None] - tf.range(cells, dtype=tf.float32)))
    rows = tf.matmul(weights[:, :, 0], tf.cast(masks, tf.float32))
    return tf.cast(tf.matmul(rows, weights[:, :, 1], transpose_b=True) >= 127.5, tf.float32)


def _run_head(head: keras.Model, inputs: Any) -> Any:
    """Runs a head with the RoIs of all images as its batch."""
    images, rois = tf.nest.flatten(inputs)[0].shape[:2]
    outputs = head(tf.nest.map_structure(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), inputs))
    return tf.nest.map_structure(
        lambda x: tf.reshape(tf.cast(x, tf.float32), [images, rois, *x.shape[1:]]), outputs
    )


def _has_area(rois: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(rois[..., 2:] - rois[..., :2] > 1e-2, axis=-1)


def _bin_centres(rois: tf.Tensor, size: int) -> tf.Tensor:
    """Returns [..., y or x, bin]: the centres of a grid over each RoI."""
    steps = (tf.range(size, dtype=tf.float32) + 0.5) / size
    return rois[..., :2, None] + steps * (rois[..., 2:] - rois[..., :2])[..., None]
