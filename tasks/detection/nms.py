"""Non-maximum suppression (NMS) with static shapes, and Soft-NMS on the host and in exports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from muster import register, tf
from muster.bounds import Fraction, Positive
from muster.data.structures.boxes import box_areas
from muster.tasks.detection.boxes import iou as box_iou
from muster.tasks.detection.boxes import iou_unstacked

_MIN_TILE, _MAX_TILE = 128, 1024


class Limits(NamedTuple):
    """The task's settings that every NMS gets."""

    score_threshold: float
    max_detections: int
    candidates: int


@register.nms
def hard(
    boxes: tf.Tensor, scores: tf.Tensor, limits: Limits, /, *, iou: Fraction = 0.5
) -> dict[str, tf.Tensor]:
    """Standard NMS within each class, on the device.

    Args:
        iou: A box is dropped if its IoU with a better one is above this.
    """
    threshold, limit, top_k = limits
    return multiclass_nms(
        boxes, scores, top_k=top_k, score_threshold=threshold, iou_threshold=iou, limit=limit
    )


@register.nms(
    on_host=lambda found, limits, sigma: soft_nms(found, sigma, *limits[:2]),
    in_graph=lambda found, limits, sigma: soft_nms_in_graph(found, sigma, *limits[:2]),
    score_threshold=0.001,
)
def soft(
    boxes: tf.Tensor, scores: tf.Tensor, limits: Limits, /, *, sigma: Positive = 0.5
) -> dict[str, tf.Tensor]:
    """Gaussian Soft-NMS. The device picks the candidates, and the host rescores them.

    Args:
        sigma: An overlapping box's score is multiplied by exp(-IoU² / sigma).
    """
    return top_candidates(boxes, scores, limits.candidates)


@register.nms(name="none")
def keep_all(boxes: tf.Tensor, scores: tf.Tensor, limits: Limits, /) -> dict[str, tf.Tensor]:
    """No suppression, for a detector such as DETR: the highest scores are the detections."""
    found = top_candidates(boxes, scores, limits.max_detections)
    is_kept = found["scores"] > limits.score_threshold
    return {
        "boxes": tf.where(is_kept[..., None], found["boxes"], 0.0),
        "scores": tf.where(is_kept, found["scores"], 0.0),
        "labels": found["labels"],
        "count": tf.cast(tf.reduce_sum(tf.cast(is_kept, tf.float32), axis=1), tf.int32),
    }


def multiclass_nms(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    *,
    top_k: int,
    score_threshold: float,
    iou_threshold: float,
    limit: int,
) -> dict[str, tf.Tensor]:
    """Runs NMS on the `top_k` boxes of each class, and keeps `limit` detections per image.

    `scores` are [image, anchor, class]. `boxes` are [image, anchor, 4], or one for each class.
    Returns `boxes`, `scores` and `labels`, sorted by score and zero-padded, and their `count`.
    """
    images, anchors, classes = scores.shape
    scores, indices = tf.math.top_k(tf.transpose(scores, [0, 2, 1]), min(top_k, anchors))
    if boxes.shape.rank == 4:
        boxes = tf.reshape(boxes, [images, anchors * classes, 4])
        indices = indices * classes + tf.range(classes)[:, None]
    scores = tf.where(scores > score_threshold, scores, 0.0)
    return grouped_nms(boxes, indices, scores, iou_threshold, limit)


def grouped_nms(
    boxes: tf.Tensor, indices: tf.Tensor, scores: tf.Tensor, iou_threshold: float, limit: int
) -> dict[str, tf.Tensor]:
    """Runs NMS within groups, such as classes, in one round for each box that it keeps.

    `indices` and `scores` are [image, group, candidate], where a score of 0 marks padding. The
    indices point into `boxes`, [image, box, 4].

    Taking the top box of any group, `limit` times, gives the same result as running NMS on each
    group in full and merging, but computes IoUs only for the boxes that are kept.
    """
    images = scores.shape[0]
    rows = tf.range(images)
    # Gathered once, so that each iteration copies whole rows instead of single numbers.
    coordinates = tf.unstack(tf.gather(boxes, indices, batch_dims=1), axis=-1)

    def keep_top_box(
        slot: tf.Tensor, scores: tf.Tensor, top_scores: tf.Tensor, kept: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        label = tf.argmax(top_scores, axis=1, output_type=tf.int32)
        group = tf.stack([rows, label], axis=1)
        group_scores = tf.gather_nd(scores, group)
        group_boxes = [tf.gather_nd(values, group) for values in coordinates]
        top = tf.argmax(group_scores, axis=1, output_type=tf.int32)
        box = [tf.gather_nd(x, tf.stack([rows, top], axis=1))[:, None] for x in group_boxes]
        score = tf.reduce_max(top_scores, axis=1)
        suppressed = iou_unstacked(box, group_boxes) > iou_threshold
        is_top = tf.range(group_scores.shape[1]) == top[:, None]
        group_scores = tf.where(suppressed | is_top, 0.0, group_scores)
        detection = tf.concat([*box, score[:, None], tf.cast(label[:, None], tf.float32)], axis=1)
        is_slot = (tf.range(limit) == slot)[:, None] & (score > 0)[:, None, None]
        return (
            slot + 1,
            tf.tensor_scatter_nd_update(scores, group, group_scores),
            tf.tensor_scatter_nd_update(top_scores, group, tf.reduce_max(group_scores, axis=1)),
            tf.where(is_slot, detection[:, None], kept),
        )

    *_, kept = tf.while_loop(
        lambda slot, _scores, top_scores, _kept: (slot < limit) & (tf.reduce_max(top_scores) > 0),
        keep_top_box,
        (tf.constant(0), scores, tf.reduce_max(scores, axis=2), tf.zeros([images, limit, 6])),
        parallel_iterations=1,
    )
    return {
        "boxes": kept[..., :4],
        "scores": kept[..., 4],
        "labels": tf.cast(kept[..., 5], tf.int32),
        "count": tf.reduce_sum(tf.cast(kept[..., 4] > 0, tf.int32), axis=1),
    }


def tiled_nms(
    boxes: tf.Tensor, scores: tf.Tensor, groups: tf.Tensor, iou_threshold: float, limit: int
) -> tf.Tensor:
    """Returns the zero-padded boxes that `grouped_nms` keeps, in a few rounds however many.

    `boxes` are [image, box, 4], `scores` [image, box] with 0 for padding, and `groups` [box].
    Each round settles the next tile of candidates in order of score, until every image has `limit`.

    `tf.image.non_max_suppression_padded` has no groups, so it would fill `limit` in each of them.
    """
    images, count = scores.shape
    size = min(max(2 ** (limit - 1).bit_length(), _MIN_TILE), _MAX_TILE, count)
    rounds = -(-count // size)
    # A candidate is a row of its box, its group and its score.
    groups = tf.broadcast_to(tf.cast(groups, tf.float32), scores.shape)
    rows = _top_rows(tf.concat([boxes, tf.stack([groups, scores], axis=-1)], axis=-1), count)
    rows = tf.pad(rows, [[0, 0], [0, rounds * size - count], [0, 0]])
    tiles = tf.transpose(tf.reshape(rows, [images, rounds, size, 6]), [1, 0, 2, 3])

    def settle_tile(number: tf.Tensor, _: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, ...]:
        tile = tf.gather(tiles, number)
        is_free = (tile[..., -1] > 0) & ~tf.reduce_any(_overlaps(kept, tile, iou_threshold), axis=1)
        survives = _survivors(is_free, _overlaps(tile, tile, iou_threshold))
        kept = _top_rows(tf.concat([kept, tf.where(survives[..., None], tile, 0.0)], 1), limit)
        return number + 1, tf.reduce_any((kept[:, -1, -1] == 0) & (tile[:, -1, -1] > 0)), kept

    *_, kept = tf.while_loop(
        lambda number, wants_more, _kept: (number < rounds) & wants_more,
        settle_tile,
        (tf.constant(0), tf.constant(True), tf.zeros([images, limit, 6])),
        parallel_iterations=1,
    )
    return kept[..., :4]


def _top_rows(rows: tf.Tensor, count: int) -> tf.Tensor:
    """Sorts each image's candidates by score, with ties in their order, and keeps `count`."""
    return tf.gather(rows, tf.math.top_k(rows[..., -1], count).indices, batch_dims=1)


def _overlaps(first: tf.Tensor, second: tf.Tensor, iou_threshold: float) -> tf.Tensor:
    """Returns [image, first, second]: whether two candidates of one group overlap too much."""
    *first_box, first_group, _ = (x[:, :, None] for x in tf.unstack(first, axis=-1))
    *second_box, second_group, _ = (x[:, None] for x in tf.unstack(second, axis=-1))
    return (iou_unstacked(first_box, second_box) > iou_threshold) & (first_group == second_group)


def _survivors(is_free: tf.Tensor, overlaps: tf.Tensor) -> tf.Tensor:
    """Returns which of a sorted tile's free candidates no earlier survivor overlaps.

    A suppressed box suppresses nothing, so this is a fixed point. It takes as many passes as the
    longest chain of boxes in which each suppresses the next.
    """
    position = tf.range(is_free.shape[1], dtype=tf.float32)
    suppresses = tf.cast(overlaps & (position[:, None] < position), tf.float32)

    def suppress(survives: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        suppressors = tf.matmul(tf.cast(survives, tf.float32)[:, None], suppresses)[:, 0]
        now = is_free & (suppressors == 0)
        return now, tf.reduce_any(now != survives)

    start = is_free, tf.constant(True)
    return tf.while_loop(lambda _, changed: changed, suppress, start, parallel_iterations=1)[0]


def top_candidates(boxes: tf.Tensor, scores: tf.Tensor, top_k: int) -> dict[str, tf.Tensor]:
    """Returns each image's `top_k` pairs of an anchor and a class, as the input of Soft-NMS."""
    images, anchors, classes = scores.shape
    scores, pairs = tf.math.top_k(tf.reshape(scores, [images, -1]), min(top_k, anchors * classes))
    boxes = tf.gather(boxes, pairs // classes, batch_dims=1)
    return {"boxes": boxes, "scores": scores, "labels": pairs % classes}


def soft_nms(
    candidates: Mapping[str, np.ndarray], sigma: float, score_threshold: float, limit: int
) -> dict[str, np.ndarray]:
    """Returns one image's detections after Gaussian Soft-NMS within each class, sorted by score."""
    valid = candidates["scores"] > score_threshold
    boxes, scores, labels = (candidates[name][valid] for name in ("boxes", "scores", "labels"))
    areas = box_areas(boxes)
    kept: dict[int, float] = {}
    while len(kept) < limit and scores.max(initial=0) > score_threshold:
        top = int(scores.argmax())
        kept[top], scores[top] = scores[top], 0
        same = np.flatnonzero(labels == labels[top])
        low = np.maximum(boxes[same, :2], boxes[top, :2])
        intersection = np.prod((np.minimum(boxes[same, 2:], boxes[top, 2:]) - low).clip(0), axis=1)
        ious = intersection / np.maximum(areas[same] + areas[top] - intersection, 1e-12)
        scores[same] *= np.exp(-(ious**2) / sigma)
    order, scores = np.array(list(kept), int), np.array(list(kept.values()), np.float32)
    return {"boxes": boxes[order], "scores": scores, "labels": labels[order]}


def soft_nms_in_graph(
    candidates: Mapping[str, tf.Tensor], sigma: float, score_threshold: float, limit: int
) -> dict[str, tf.Tensor]:
    """Works as `soft_nms` on a batch of one image, and pads its result as `multiclass_nms` does."""
    boxes, scores, labels = (candidates[name][0] for name in ("boxes", "scores", "labels"))
    slots = tf.range(limit)

    def keep_top_box(slot: tf.Tensor, scores: tf.Tensor, *kept: tf.Tensor) -> list[tf.Tensor]:
        top = tf.argmax(scores, output_type=tf.int32)
        ious = box_iou(tf.gather(boxes, top)[None], boxes)
        ious = tf.where(labels == tf.gather(labels, top), ious, 0.0)
        decayed = scores * tf.exp(-tf.square(ious) / sigma)
        return [
            slot + 1,
            tf.where(tf.range(scores.shape[0]) == top, 0.0, decayed),
            tf.where(slots == slot, top, kept[0]),
            tf.where(slots == slot, tf.reduce_max(scores), kept[1]),
        ]

    count, _, order, scores = tf.while_loop(
        lambda slot, scores, *_: (slot < limit) & (tf.reduce_max(scores) > score_threshold),
        keep_top_box,
        [tf.constant(0), scores, tf.zeros_like(slots), tf.zeros(slots.shape)],
    )
    boxes = tf.gather(boxes, order) * tf.cast(scores > 0, tf.float32)[:, None]
    kept = {"boxes": boxes, "scores": scores, "labels": tf.gather(labels, order), "count": count}
    return {name: values[None] for name, values in kept.items()}
