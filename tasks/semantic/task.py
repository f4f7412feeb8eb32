"""The semantic segmentation task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Ge, Le

from muster import (
    Batch,
    ConfigError,
    Count,
    DataError,
    DataSpec,
    Example,
    Examples,
    Facts,
    Losses,
    Metrics,
    Task,
    keras,
    register,
    tf,
    transforms,
)
from muster.bounds import NonNegative
from muster.tasks.common import label_maps, losses, tiles
from muster.tasks.common.base import StandardTask
from muster.tasks.common.label_maps import size_of
from muster.tasks.common.labels.losses import (
    BY_COUNTS,
    ClassWeights,
    are_probabilities,
    weights_by_class,
)
from muster.tasks.common.metrics import refuse_built_in
from muster.tasks.common.transforms import spatial
from muster.tasks.semantic.metrics import MeanIoU


@register.task(
    defaults={
        "model": "semantic_fpn",
        "data": "masks",
        "schedule": "cosine",
        "schedule.warmup_steps": 30,
        "trainer.steps": 600,
        "trainer.batch_size": 8,
    }
)
@dataclass(frozen=True, kw_only=True)
class Semantic(StandardTask):
    """Semantic segmentation, scored by mean IoU (mIoU) at the images' own resolution.

    Args:
        flip: Random horizontal flips in training. `auto` is true, except for the digit scenes.
        scale_jitter: The range of the random scale factor in training, with a random crop.
        class_weights: Loss weights by class name; other classes get 1. `balanced` weights each
            class by the inverse of its share of the training pixels, and `sqrt_balanced` by the
            square root of that.
        dice_weight: Weight of a Dice loss for each class, beside `task.loss`.
        tile_size: For large images: train on random crops, and predict on sliding windows, whose
            longer side is this many of the image's pixels. Each is resized to the model's input.
        tile_overlap: The fraction of a window that its neighbours overlap.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = dict.fromkeys(
        ("mean_iou", "pixel_accuracy", "mean_dice"), "max"
    )
    shorthands: ClassVar[Sequence[str]] = ("flip", "scale_jitter")
    known: ClassVar[DataSpec]

    flip: bool | Literal["auto"] = "auto"
    scale_jitter: spatial.Range = (0.8, 1.4)
    class_weights: ClassWeights = None
    dice_weight: NonNegative = 0.0
    tile_size: Annotated[int, Ge(32)] | None = None
    tile_overlap: Annotated[float, Ge(0), Le(0.9)] = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_built_in(self.chosen_metrics)
        if not self.tile_size:
            self._require_defaults(("tile_overlap",), "task.tile_size")

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        train, count = splits.get("train") or next(iter(splits.values())), len(spec.classes)
        if count < 2 or spec.input_shape[2:] != (3,) or not {"image", "mask"} <= train[0].keys():
            raise DataError(
                "task=semantic needs an `image` and a `mask` in each example, a shape (height, "
                f"width, 3), and two or more classes. The data has {list(spec.classes)}."
            )
        if self.class_weights not in BY_COUNTS or Facts.of(spec).class_counts:
            return spec
        masks = (
            label_maps.read(train[i], spec) for i in range(0, len(train), len(train) // 1000 + 1)
        )
        counts = np.sum([np.bincount(x[x >= 0], minlength=count) for x in masks], axis=0)
        return Facts(class_counts=counts.tolist()).add_to(spec)

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        read, auto = partial(self._read, spec, rng), partial(self._augment, spec)
        fields = transforms.apply(
            self.train_transforms if rng else (), example, spec, rng, read=read, auto=auto
        )
        size = size_of(fields["image"])
        if rng is None and self.eval_transforms:
            moved = transforms.apply(self.eval_transforms, fields, spec, None)
            if size_of(moved["image"]) != size or not np.array_equal(moved["mask"], fields["mask"]):
                raise ConfigError(
                    "task.eval_transforms: they move the image's content, and masks are scored in "
                    "the original."
                )
            fields = moved
        fields = label_maps.resize(fields, spec.input_shape)
        return {
            "input": fields["image"],
            "mask": fields["mask"],
            "size": np.array(size, np.float32),
        }

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        logits, count = self.forward(model, sample, training=False), len(spec.classes)
        if tf.nest.is_nested(logits) or logits.shape[3:] != (count,) or are_probabilities(logits):
            raise ConfigError(
                f"task=semantic needs a model that gives {count} logits for each pixel, at any "
                "stride, such as model=unet."
            )
        weights_by_class(self.class_weights, spec)  # It checks the names.
        return self.knowing(spec)

    def losses(self, batch: Batch, outputs: tf.Tensor) -> Losses:
        logits = label_maps.upsample(outputs, batch["mask"].shape[1:])
        labels = tf.one_hot(tf.cast(batch["mask"], tf.int64), logits.shape[-1])  # 0 where ignored
        weights = tf.reduce_sum(
            labels * (weights_by_class(self.class_weights, self.known) or 1.0), -1
        )
        if self.chosen_loss == "auto":
            values = -tf.reduce_sum(labels * tf.nn.log_softmax(logits), axis=-1)
        else:
            values = losses.compute(self.chosen_loss, labels, logits)
        named = {"class": losses.sum_where(weights, values)}
        return (
            named | {"dice": losses.dice(labels, logits, per_class=True)}
            if self.dice_weight
            else named
        )

    def counts(self, batch: Batch) -> Mapping[str, Count]:
        is_labelled = tf.cast(batch["mask"], tf.float32) >= 0
        return {"class": Count(tf.reduce_sum(tf.cast(is_labelled, tf.float32), axis=[1, 2]))}

    def loss_weights(self) -> Mapping[str, float]:
        return {"dice": self.dice_weight} if self.dice_weight else {}

    def metrics(self, *, training: bool) -> Metrics:
        return (
            {}
            if training
            else {"pixels": MeanIoU(self.to_mask), **self.added_metrics(training=False)}
        )

    def postprocess(self, model: keras.Model, batch: Batch, outputs: tf.Tensor) -> tuple[Any, Any]:
        return batch["index"], {"logits": outputs, "size": batch["size"]}

    def to_mask(self, prediction: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns each pixel's class in the original image, from its row of `postprocess`."""
        if "mask" in prediction:
            return prediction["mask"]
        return label_maps.resize_to_labels(
            prediction["logits"], *prediction["size"].astype(int).tolist()
        )

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray:
        return label_maps.draw(
            example, [label_maps.read(example, spec), self.to_mask(prediction)], spec
        )

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str:
        truth = label_maps.read(example, spec)
        is_right = (truth == self.to_mask(prediction))[truth >= 0]
        share = is_right.sum() / max(len(is_right), 1)
        return f"truth on the left, and the prediction: {share:.1%} of the pixels agree"

    @property
    def is_tiled(self) -> bool:
        return bool(self.tile_size)

    def list_tiles(self, example: Example, spec: DataSpec) -> list[tiles.Corner]:
        shape = tiles.find_shape(self.tile_size, spec)
        return tiles.list_corners(size_of(example["image"]), shape, self.tile_overlap)

    def merge_tiles(
        self, example: Example, spec: DataSpec, corners: Sequence[Any], predictions: Sequence[Any]
    ) -> Mapping[str, np.ndarray]:
        """Each pixel takes the window whose centre is nearest, so no image's logits are kept."""
        mask, shape = (
            np.zeros(size_of(example["image"]), np.int16),
            tiles.find_shape(self.tile_size, spec),
        )
        for corner, prediction in zip(corners, predictions, strict=True):
            earlier = [
                max((x[i] for x in corners if x[i] < corner[i]), default=None) for i in (0, 1)
            ]
            top, left = (
                0 if x is None else (x + n - at) // 2
                for x, n, at in zip(earlier, shape, corner, strict=True)
            )
            target = mask[
                corner[0] + top : corner[0] + shape[0], corner[1] + left : corner[1] + shape[1]
            ]
            target[:] = self.to_mask(prediction)[top:, left:][: target.shape[0], : target.shape[1]]
        return {"mask": mask}

    def _read(self, spec: DataSpec, rng: np.random.Generator | None, example: Example) -> Example:
        fields = {"image": example["image"], "mask": label_maps.read(example, spec)}
        if rng and fields["mask"].shape != (size := size_of(example["image"])):
            raise DataError(f"An image of {size} has a mask of {fields['mask'].shape}.")
        if not self.tile_size:
            return fields
        shape = tiles.find_shape(self.tile_size, spec)
        corner = tiles.draw_corner(example, shape, rng) if rng else example.get("tile", (0, 0))
        return label_maps.cut(fields, corner, shape)

    def _augment(self, spec: DataSpec, example: Example, rng: np.random.Generator) -> Example:
        """Applies the transforms that the task's own settings are short for."""
        context, zoom = transforms.Context(spec), np.exp(rng.uniform(*np.log(self.scale_jitter)))
        scaled = label_maps.resize(
            example, np.maximum(np.multiply(context.size, zoom), 1).astype(int).tolist()
        )
        start = np.round(rng.random(2) * np.subtract(scaled["mask"].shape, context.size))
        example = transforms.warp(
            scaled,
            transforms.window_matrix([*start, *(start + context.size)], context.size),
            context.size,
        )
        flips = Facts.of(spec).mirrors is not False if self.flip == "auto" else self.flip
        return spatial.flip(example, rng, context) if flips else example
