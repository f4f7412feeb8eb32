"""DETR's objective: each object is matched to one query, and the others must say "no object"."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from muster import Batch, ConfigError, Count, DetectionObjective, Losses, keras, tf
from muster.tasks.common.losses import giou
from muster.tasks.detection import boxes
from muster.tasks.detection.objectives import hungarian

_WEIGHTS = {"class": 1.0, "box": 5.0, "giou": 2.0}  # in the matching's costs, and in the loss


class SetObjective(DetectionObjective):
    """The outputs are [image, layer, query, ...]: `scores`, and `boxes` as (x, y, width, height).

    Args:
        queries: Their number.
        no_object_weight: Weight of an unmatched query's cross-entropy.
        auxiliary: Whether there are layers before the last. Their losses are summed.
    """

    def __init__(self, queries: int, no_object_weight: float, auxiliary: bool) -> None:
        self._queries, self._no_object_weight = queries, no_object_weight
        self._prefixes = ("", "auxiliary_") if auxiliary else ("",)

    def check_objects(self, most: int) -> None:
        if most > self._queries:
            raise ConfigError(
                f"model.queries={self._queries}: a training image can have {most} objects, and "
                "each needs a query. Raise it, or use task.tile_size with task.max_objects."
            )

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> Any:
        return model([batch["input"], _find_extent(batch)], training=training)

    def losses(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> Losses:
        log_scores, predicted = tf.nn.log_softmax(outputs["scores"]), outputs["boxes"]
        truth = batch["boxes"] / tf.tile(_find_extent(batch), [1, 2])[:, None]
        labels, no_object = tf.cast(batch["labels"], tf.int64), log_scores.shape[-1] - 1
        matches = self.match(labels, truth, tf.exp(log_scores), predicted)
        is_matched, matched = matches >= 0, boxes.gather_matched(truth, matches)
        none = tf.constant(no_object, tf.int64)
        classes = tf.where(is_matched, boxes.gather_matched(labels, matches), none)
        entropy = -tf.reduce_sum(tf.one_hot(classes, no_object + 1) * log_scores, axis=-1)
        terms = {
            "class": entropy * tf.where(is_matched, 1.0, self._no_object_weight),
            **{k: tf.where(is_matched, x, 0.0) for k, x in _compare(matched, predicted).items()},
        }
        layers = {"": slice(-1, None), "auxiliary_": slice(-1)}
        return {
            prefix + name: tf.reduce_sum(values[:, layers[prefix]], axis=[1, 2])
            for prefix in self._prefixes
            for name, values in terms.items()
        }

    def match(
        self, labels: tf.Tensor, truth: tf.Tensor, scores: tf.Tensor, predicted: tf.Tensor
    ) -> tf.Tensor:
        """Returns [image, layer, query]: the index of the query's object, or -1."""
        scores, predicted = tf.stop_gradient(scores), tf.stop_gradient(predicted)
        (images, layers, queries, _), objects = scores.shape, labels.shape[1]
        costs = _compare(truth[:, :, None, None], predicted[:, None])  # [image, object, ...]
        by_class = tf.transpose(scores, [0, 3, 1, 2])
        costs["class"] = -tf.gather(by_class, tf.maximum(labels, 0), batch_dims=1)
        total = tf.transpose(sum(_WEIGHTS[name] * x for name, x in costs.items()), [0, 2, 1, 3])
        counts = tf.broadcast_to(_count_objects(labels)[:, None], [images, layers])
        owners = hungarian.solve(
            tf.reshape(total, [images * layers, objects, queries]), tf.reshape(counts, [-1])
        )
        return tf.reshape(owners, [images, layers, queries])

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        objects = tf.minimum(_count_objects(batch["labels"]), self._queries)
        weights = objects + self._no_object_weight * (self._queries - objects)
        counts = {"class": Count(weights), "box": Count(objects), "giou": Count(objects)}
        return {prefix + name: x for prefix in self._prefixes for name, x in counts.items()}

    def loss_weights(self) -> Mapping[str, float]:
        return {prefix + name: x for prefix in self._prefixes for name, x in _WEIGHTS.items()}

    def decode(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Each query stands for its most likely class alone."""
        scores = tf.nn.softmax(outputs["scores"][:, -1])[..., :-1]
        scores *= tf.one_hot(tf.argmax(scores, axis=-1), scores.shape[-1])
        extent = tf.tile(_find_extent(batch), [1, 2])[:, None]
        return _to_corners(outputs["boxes"][:, -1]) * extent, scores


def _find_extent(batch: Batch) -> tf.Tensor:
    """Returns each image's height and width in the input, without the padding."""
    sides = tf.constant(batch["input"].shape[1:3].as_list(), tf.float32)
    return tf.minimum(tf.round(batch["size"] * batch["scale"]), sides)


def _count_objects(labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(labels >= 0, tf.float32), axis=1)


def _to_corners(centred: tf.Tensor) -> tf.Tensor:
    x, y, width, height = tf.unstack(centred, axis=-1)
    return tf.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2], axis=-1)


def _compare(truth: tf.Tensor, predicted: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns the L1 and GIoU losses between corners and predictions, which broadcast."""
    top, left, bottom, right = tf.unstack(truth, axis=-1)
    centred = tf.stack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top], -1)
    distance = tf.reduce_sum(tf.abs(centred - predicted), axis=-1)
    return {"box": distance, "giou": giou(truth, _to_corners(predicted))}
