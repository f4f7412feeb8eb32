"""Non-maximum suppression with static shapes, which XLA compiles."""

from __future__ import annotations

from muster.contracts import tf
from muster.tasks.detection.boxes import iou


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

    Taking the best box of any class, `limit` times, gives what suppressing each class in full
    and then merging gives. But it compares only the boxes that are kept with the others.

    Args:
        boxes: [image, anchor, 4].
        scores: [image, anchor, class].
        candidates: How many of each class's best boxes take part.
        score_threshold: Scores must be above this.
        iou_threshold: A box that overlaps a better one of its class by more is dropped.
        limit: Detections for each image.

    Returns:
        `boxes`, `scores` and `labels`, best first and padded with zeros, and their `count`.
    """
    images, anchors, _ = scores.shape
    scores, origins = tf.math.top_k(tf.transpose(scores, [0, 2, 1]), min(candidates, anchors))
    scores = tf.where(scores > score_threshold, scores, 0.0)
    rows = tf.range(images)

    def take_best(
        slot: tf.Tensor, scores: tf.Tensor, tops: tf.Tensor, kept: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        label = tf.argmax(tops, axis=1, output_type=tf.int32)
        where = tf.stack([rows, label], axis=1)
        rivals = tf.gather_nd(scores, where)
        rival_boxes = tf.gather(boxes, tf.gather_nd(origins, where), batch_dims=1)
        winner = tf.argmax(rivals, axis=1, output_type=tf.int32)
        box, score = tf.gather(rival_boxes, winner, batch_dims=1), tf.reduce_max(rivals, axis=1)
        beaten = iou(box[:, None], rival_boxes) > iou_threshold
        rivals = tf.where(beaten | (tf.range(rivals.shape[1]) == winner[:, None]), 0.0, rivals)
        found = tf.concat([box, score[:, None], tf.cast(label[:, None], tf.float32)], axis=1)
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
        (tf.constant(0), scores, scores[..., 0], tf.zeros([images, limit, 6])),
        parallel_iterations=1,
    )
    return {
        "boxes": kept[..., :4],
        "scores": kept[..., 4],
        "labels": tf.cast(kept[..., 5], tf.int32),
        "count": tf.reduce_sum(tf.cast(kept[..., 4] > 0, tf.int32), axis=1),
    }
