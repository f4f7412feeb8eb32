"""Regions on the device, with static shapes: proposing, sampling and cropping them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from muster.contracts import next_seed, tf
from muster.tasks.detection import boxes, nms

_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4


def propose(
    scores: tf.Tensor,
    codes: tf.Tensor,
    anchors: tf.Tensor,
    per_level: Sequence[int],
    shown: tf.Tensor,
    *,
    candidates: int,
    iou_threshold: float,
    limit: int,
) -> tf.Tensor:
    """The best anchors, moved, after suppression within each level. They have no gradient.

    Args:
        scores: Logits, [image, anchor].
        codes: [image, anchor, 4].
        anchors: [anchor, 4].
        per_level: How many anchors each level has.
        shown: The height and width of the canvas that each image fills.
        candidates: How many of each level's best take part.
        iou_threshold: A region that overlaps a better one of its level by more is dropped.
        limit: Regions for each image, padded with zeros.
    """
    scores, codes = (tf.stop_gradient(tf.cast(x, tf.float32)) for x in (scores, codes))
    width, tops, picks = min(candidates, max(per_level)), [], []
    for level, own in enumerate(tf.split(tf.sigmoid(scores), per_level, axis=1)):
        top, pick = tf.math.top_k(own, min(width, per_level[level]))
        padding = [[0, 0], [0, width - top.shape[1]]]
        tops.append(tf.pad(top, padding))
        picks.append(tf.pad(pick + sum(per_level[:level]), padding))
    chosen = tf.concat(picks, axis=1)
    moved = boxes.decode(tf.gather(codes, chosen, batch_dims=1), tf.gather(anchors, chosen))
    moved = boxes.clipped(moved, shown)
    shape = [scores.shape[0], len(per_level), width]
    ranks = tf.where(tf.reshape(_has_area(moved), shape), tf.stack(tops, axis=1), 0.0)
    origins = tf.broadcast_to(tf.reshape(tf.range(chosen.shape[1]), shape[1:]), shape)
    return nms.keep_best(moved, origins, ranks, iou_threshold, limit)["boxes"]


def usable(regions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The regions with one pixel in place of the padding, and which are not padding."""
    real = _has_area(regions)
    return tf.where(real[..., None], regions, [0.0, 0.0, 1.0, 1.0]), real


def _has_area(regions: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(regions[..., 2:] - regions[..., :2] > 1e-2, axis=-1)


def sample(
    matches: tf.Tensor, total: int, positives: int, *, training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws at most `positives` matched regions, and after them background, up to `total`.

    Evaluation makes the same draw for every image, so that its batches do not matter.

    Returns:
        The indices, and their matches. Padding is IGNORED.
    """
    images, count = matches.shape
    shape, seed = ([images, count], next_seed()) if training else ([count], [0, 0])
    luck = tf.random.stateless_uniform(shape, seed, minval=1.0, maxval=2.0)
    hit_rank, hits = tf.math.top_k(tf.where(matches >= 0, luck + 1, 0.0), min(positives, count))
    background = tf.where(matches == boxes.BACKGROUND, luck, 0.0)
    miss_rank, misses = tf.math.top_k(background, min(total, count))
    rank, order = tf.math.top_k(tf.concat([hit_rank, miss_rank], axis=1), min(total, count))
    chosen = tf.gather(tf.concat([hits, misses], axis=1), order, batch_dims=1)
    return chosen, tf.where(rank > 0, tf.gather(matches, chosen, batch_dims=1), boxes.IGNORED)


def roi_align(pyramid: Mapping[int, tf.Tensor], regions: tf.Tensor, side: int) -> tf.Tensor:
    """[image, region, side, side, channel], each from the level that suits its size.

    Each cell is one bilinear sample at its centre. A level's cell `i` lies at pixel `i` strides.
    """
    levels, maps = zip(*sorted(pyramid.items()), strict=True)
    (images, count, _), channels = regions.shape, maps[0].shape[-1]
    root = tf.sqrt(tf.reduce_prod(regions[..., 2:] - regions[..., :2], axis=-1))
    wanted = _CANONICAL_LEVEL + tf.floor(tf.math.log(root / _CANONICAL_SIDE) / tf.math.log(2.0))
    level = tf.clip_by_value(wanted, levels[0], levels[-1])
    position = tf.cast(level, tf.int32) - levels[0]
    cells = [one.shape[1] * one.shape[2] for one in maps]
    first = tf.gather([sum(cells[:i]) for i in range(len(cells))], position)
    first += tf.range(images)[:, None] * sum(cells)
    extent = tf.gather([one.shape[1:3].as_list() for one in maps], position)

    # [image, region, y or x, cell]
    last = tf.cast(extent - 1, tf.float32)[..., None]
    points = tf.minimum(_centres(regions, side) / 2 ** level[..., None, None], last)
    below = tf.floor(points)
    neighbours = [(below, 1 - points + below), (tf.minimum(below + 1, last), points - below)]
    table = tf.concat([tf.reshape(one, [images, -1, channels]) for one in maps], axis=1)
    indices, weights = [], []
    for rows, row_weights in neighbours:
        starts = first[..., None] + tf.cast(rows[:, :, 0], tf.int32) * extent[..., 1:]
        for columns, column_weights in neighbours:
            indices.append(starts[..., None] + tf.cast(columns[:, :, 1, None], tf.int32))
            weights.append(row_weights[:, :, 0, :, None] * column_weights[:, :, 1, None])
    corners = tf.gather(tf.reshape(table, [-1, channels]), tf.reshape(indices, [4, -1]))
    blend = tf.reduce_sum(corners * tf.cast(tf.reshape(weights, [4, -1, 1]), table.dtype), axis=0)
    return tf.reshape(blend, [images, count, side, side, channels])


def mask_targets(masks: tf.Tensor, frames: tf.Tensor, regions: tf.Tensor, side: int) -> tf.Tensor:
    """What each region shows of a mask, as zeros and ones.

    Args:
        masks: [image, region, y, x], from 0 to 255.
        frames: The box that each mask fills.
        regions: [image, region, 4].
        side: Of the result.
    """
    cells = masks.shape[-1]
    sizes = tf.maximum(frames[..., 2:] - frames[..., :2], 1e-6)[..., None]
    points = (_centres(regions, side) - frames[..., :2, None]) / sizes * cells - 0.5
    weights = tf.nn.relu(1 - tf.abs(points[..., None] - tf.range(cells, dtype=tf.float32)))
    rows = tf.matmul(weights[:, :, 0], tf.cast(masks, tf.float32))
    return tf.cast(tf.matmul(rows, weights[:, :, 1], transpose_b=True) >= 127.5, tf.float32)


def _centres(regions: tf.Tensor, side: int) -> tf.Tensor:
    """[..., y or x, cell]: the centres of a grid over each region."""
    steps = (tf.range(side, dtype=tf.float32) + 0.5) / side
    return regions[..., :2, None] + steps * (regions[..., 2:] - regions[..., :2])[..., None]
