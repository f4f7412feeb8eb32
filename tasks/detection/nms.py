"""Non-maximum suppression: the hard kind with static shapes, and the soft kind on the host."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from muster.contracts import tf
from muster.tasks.detection.boxes import iou_of_sides


def suppress(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    *,
    candidates: int,
    score_threshold: float,
    iou_threshold: float,
    limit: int,
) -> dict[str, tf.Tensor]:
    """The best detections of each image, after suppression within each class.

    Args:
        boxes: [image, anchor, 4], or [image, anchor, class, 4].
        scores: [image, anchor, class].
        candidates: How many of each class's best boxes take part.
        score_threshold: Scores must be above this.
        iou_threshold: A box that overlaps a better one of its class by more is dropped.
        limit: Detections for each image.

    Returns:
        `boxes`, `scores` and `labels`, best first and padded with zeros, and their `count`.
    """
    images, anchors, classes = scores.shape
    scores, origins = tf.math.top_k(tf.transpose(scores, [0, 2, 1]), min(candidates, anchors))
    if boxes.shape.rank == 4:
        boxes = tf.reshape(boxes, [images, anchors * classes, 4])
        origins = origins * classes + tf.range(classes)[:, None]
    scores = tf.where(scores > score_threshold, scores, 0.0)
    return keep_best(boxes, origins, scores, iou_threshold, limit)


def keep_best(
    boxes: tf.Tensor, origins: tf.Tensor, scores: tf.Tensor, iou_threshold: float, limit: int
) -> dict[str, tf.Tensor]:
    """`suppress`, for candidates that are already sorted into groups.

    Taking the best box of any group, `limit` times, gives what suppressing each group in full
    and then merging gives. But it compares only the boxes that are kept with the others.

    Args:
        boxes: [image, box, 4].
        origins: [image, group, candidate], each an index of a box.
        scores: The candidates'. Zero marks padding.
        iou_threshold: As for `suppress`.
        limit: The same.
    """
    images = scores.shape[0]
    rows = tf.range(images)
    # Laid out once, so that a round copies whole rows and gathers no single numbers.
    sides = tf.unstack(tf.gather(boxes, origins, batch_dims=1), axis=-1)

    def take_best(
        slot: tf.Tensor, scores: tf.Tensor, tops: tf.Tensor, kept: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        label = tf.argmax(tops, axis=1, output_type=tf.int32)
        where = tf.stack([rows, label], axis=1)
        rivals = tf.gather_nd(scores, where)
        theirs = [tf.gather_nd(side, where) for side in sides]
        winner = tf.argmax(rivals, axis=1, output_type=tf.int32)
        box = [tf.gather_nd(side, tf.stack([rows, winner], axis=1))[:, None] for side in theirs]
        score = tf.reduce_max(tops, axis=1)
        beaten = iou_of_sides(box, theirs) > iou_threshold
        rivals = tf.where(beaten | (tf.range(rivals.shape[1]) == winner[:, None]), 0.0, rivals)
        found = tf.concat([*box, score[:, None], tf.cast(label[:, None], tf.float32)], axis=1)
        return (
            slot + 1,
            tf.tensor_scatter_nd_update(scores, where, rivals),
            tf.tensor_scatter_nd_update(tops, where, tf.reduce_max(rivals, axis=1)),
            tf.where(
                (tf.range(limit) == slot)[:, None] & (score > 0)[:, None, None],
                found[:, None],
                kept,
            ),
        )

    *_, kept = tf.while_loop(
        lambda slot, _scores, tops, _kept: (slot < limit) & (tf.reduce_max(tops) > 0),
        take_best,
        (tf.constant(0), scores, tf.reduce_max(scores, axis=2), tf.zeros([images, limit, 6])),
        parallel_iterations=1,
    )
    return {
        "boxes": kept[..., :4],
        "scores": kept[..., 4],
        "labels": tf.cast(kept[..., 5], tf.int32),
        "count": tf.reduce_sum(tf.cast(kept[..., 4] > 0, tf.int32), axis=1),
    }


def best_pairs(boxes: tf.Tensor, scores: tf.Tensor, candidates: int) -> dict[str, tf.Tensor]:
    """Each image's best pairs of an anchor and a class, for `soften`."""
    images, anchors, classes = scores.shape
    best, pairs = tf.math.top_k(
        tf.reshape(scores, [images, -1]), min(candidates, anchors * classes)
    )
    found = tf.gather(boxes, pairs // classes, batch_dims=1)
    return {"boxes": found, "scores": best, "labels": pairs % classes}


def soften(
    candidates: Mapping[str, np.ndarray], *, sigma: float, score_threshold: float, limit: int
) -> dict[str, np.ndarray]:
    """One image's detections, best first. Each lowers the scores of its class by their overlap."""
    alive = candidates["scores"] > score_threshold
    boxes, scores, labels = (candidates[name][alive] for name in ("boxes", "scores", "labels"))
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    kept: dict[int, float] = {}
    while len(kept) < limit and scores.max(initial=0) > score_threshold:
        best = int(scores.argmax())
        kept[best], scores[best] = scores[best], 0
        rivals = np.flatnonzero(labels == labels[best])
        low = np.maximum(boxes[rivals, :2], boxes[best, :2])
        both = np.prod((np.minimum(boxes[rivals, 2:], boxes[best, 2:]) - low).clip(0), axis=1)
        overlap = both / np.maximum(areas[rivals] + areas[best] - both, 1e-12)
        scores[rivals] *= np.exp(-(overlap**2) / sigma)
    order = np.array(list(kept), int)
    final = np.array(list(kept.values()), np.float32)
    return {"boxes": boxes[order], "scores": final, "labels": labels[order]}
