from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Ge

from muster import (
    Batch,
    ConfigError,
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
from muster.bounds import Decay, PositiveInt
from muster.data.formats.classification.videos import Video as Frames
from muster.tasks.common.base import ChoosingTask
from muster.tasks.common.labels import losses, metrics, pictures
from muster.tasks.common.labels.losses import label_vector
from muster.tasks.common.labels.metrics import SINGLE_LABEL_SCORES, Goals
from muster.tasks.common.losses import Name as LossName
from muster.tasks.common.metrics import Names as MetricNames
from muster.tasks.common.transforms import lists, mixing
from muster.tasks.common.transforms.crops import CropFraction
from muster.tasks.video import clips

_MULTI_SCORES = ("mean_pr_auc", "pr_auc", "mean_roc_auc", "recall_at_precision_95")
_DRAWN_FRAMES = 6


@register.task(
    defaults={
        "model": "video_convnet",
        "data": "videos",
        "schedule": "cosine",
        "schedule.warmup_steps": 50,
        "trainer.steps": 1000,
        "trainer.batch_size": 16,
    }
)
@dataclass(kw_only=True)
class Video(ChoosingTask):
    """Video classification (action recognition), single-label or multi-label.

    Args:
        stride: Temporal stride between a clip's frames. `auto` spreads a clip over its video.
        crop_area: Range of a random crop's area, as a fraction of the largest crop that fits.
        crop_stretch: The largest factor by which a random crop's aspect ratio changes.
        colour_jitter: Strength of the random contrast and brightness changes in training.
        flip: Random horizontal flips in training. They break labels such as "swipe left".
        label_smoothing: Label smoothing: the fraction of each label spread over all classes.
        eval_clips: Evenly spaced clips of each video in evaluation.
        eval_crops: Evenly spaced crops of each clip. The probabilities of all views are averaged.
        eval_size: Shorter side of the evaluation crops. Null means the training size.
    """

    scores: ClassVar[Goals] = {**SINGLE_LABEL_SCORES, **dict.fromkeys(_MULTI_SCORES, "max")}

    shorthands: ClassVar[Sequence[str]] = ("crop_area", "crop_stretch", "colour_jitter", "flip")

    chosen_loss: LossName = field(default="auto", metadata={"key": "loss"})
    chosen_metrics: MetricNames = field(default=(), metadata={"key": "metric"})
    train_transforms: transforms.Names = field(default=("auto",), metadata={"key": "transforms"})
    eval_transforms: transforms.Names = ()
    stride: PositiveInt | Literal["auto"] = "auto"
    crop_area: tuple[CropFraction, CropFraction] = (0.5, 1.0)
    crop_stretch: Annotated[float, Ge(1)] = 1.25
    colour_jitter: Decay = 0.3
    flip: bool = False
    label_smoothing: Decay = 0.0
    eval_clips: PositiveInt = 1
    eval_crops: PositiveInt = 1
    eval_size: Annotated[int, Ge(16)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_area[0] > self.crop_area[1]:
            raise ConfigError(f"task.crop_area={list(self.crop_area)}: put the smaller first.")
        self._multi_label = False  # The data decides, in `survey`.

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        if len(spec.input_shape) != 4 or spec.input_shape[3] != 3 or not spec.classes:
            raise DataError(f"task=video needs classes and (frames, height, width, 3), not {spec}.")
        self._multi_label = Facts.of(spec).labels == "multi"
        return Facts(monitor="mean_pr_auc" if self._multi_label else "accuracy").add_to(spec)

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        self._multi_label = Facts.of(spec).labels == "multi"  # Prediction does not call `survey`.
        return self

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        """Returns one clip for training, or all views along a new first axis for evaluation."""
        if missing := {"video", "label"} - example.keys():
            raise DataError(f"An example has no {min(missing)!r}, only {', '.join(example)}.")
        video, (count, height, width, _) = example["video"], spec.input_shape
        if isinstance(video, str) or not hasattr(video, "__len__") or not len(video):
            raise DataError(f"An example's 'video' must hold one or more frames, not {video!r}.")
        label = label_vector(example["label"], len(spec.classes))
        if rng is None:
            return {"input": self._views(video, label, spec), "label": label}
        frames = clips.read_frames(video, clips.random_frames(len(video), count, self.stride, rng))
        auto = partial(self._auto, (height, width))
        clip = transforms.apply(
            self.train_transforms, {"image": frames, "label": label}, spec, rng, auto=auto
        )
        if (pixels := clip["image"]).shape[1:3] != (height, width):
            (centre,) = clips.even_boxes(pixels.shape[1:3], (height, width), 1)
            pixels = clips.crop_and_resize(pixels, centre, (height, width))
        mix = {"mix": mixing.mix_of(clip, rng)} if lists.mixes(self.train_transforms) else {}
        return {"input": pixels, "label": clip["label"], **mix}

    def targets(self, model: keras.Model, batch: Batch, *, training: bool) -> Batch:
        return mixing.mix_examples(batch)

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> tf.Tensor:
        """Returns each video's logits. For several views, they give the mean probabilities."""
        pixels = batch["input"]
        if pixels.shape.rank == 5:
            return model(pixels, training=training)
        _, views, *clip = pixels.shape
        accepted = model.inputs[0].shape[1:] if getattr(model, "inputs", None) else None
        if self.eval_size and not tf.TensorShape(accepted).is_compatible_with(clip):
            raise ConfigError(f"task.eval_size={self.eval_size}: the model takes only {accepted}.")
        logits = tf.cast(model(tf.reshape(pixels, [-1, *clip]), training=training), tf.float32)
        return self._average_views(tf.reshape(logits, [-1, views, logits.shape[-1]]))

    def losses(self, batch: Batch, outputs: tf.Tensor) -> Losses:
        loss = losses.mixed_loss(
            batch,
            lambda labels: losses.chosen_loss(
                self.chosen_loss,
                labels,
                outputs,
                self.label_smoothing,
                multi_label=self._multi_label,
            ),
        )
        is_sum = self._multi_label and self.chosen_loss == "auto"
        return {"class": loss / outputs.shape[-1] if is_sum else loss}

    def metrics(self, *, training: bool) -> Metrics:
        if training and (self._multi_label or lists.mixes(self.train_transforms)):
            return {}
        own: Metrics = {"pr": metrics.PrecisionRecall(), "roc": metrics.RocAndRecall()}
        if not self._multi_label:
            own = metrics.single_label_metrics(training=training)
        return {**own, **self.added_metrics(training=training)}

    def postprocess(self, model: keras.Model, batch: Batch, outputs: tf.Tensor) -> tuple[Any, Any]:
        return batch["label"], tf.sigmoid(outputs) if self._multi_label else tf.nn.softmax(outputs)

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray:
        return self.depict(example, spec)

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str | None:
        is_drawn = type(self).picture is Video.picture
        return pictures.write_caption(example, prediction, spec) if is_drawn else None

    def depict(self, example: Example, spec: DataSpec) -> np.ndarray:
        """Draws a few evenly spaced frames."""
        (indices,) = clips.even_frames(len(example["video"]), _DRAWN_FRAMES, "auto", clips=1)
        return pictures.draw_frames(clips.read_frames(example["video"], indices))

    def eval_shape(self, shape: clips.Size) -> clips.Size:
        """Returns the size of the evaluation crops, given that of the training crops."""
        scale = (self.eval_size or min(shape)) / min(shape)
        return round(shape[0] * scale), round(shape[1] * scale)

    def _auto(self, shape: clips.Size, example: Example, rng: np.random.Generator) -> Example:
        """Applies the transforms that the task's own settings describe, to a whole clip at once."""
        frames = example["image"]
        box = clips.random_box(frames.shape[1:3], shape, self.crop_area, self.crop_stretch, rng)
        clip = clips.crop_and_resize(frames, box, shape)
        clip = clips.jitter_colour(clip, self.colour_jitter, rng)
        return {**example, "image": clip[:, :, ::-1] if self.flip and rng.random() < 0.5 else clip}

    def _views(self, video: Frames, label: np.ndarray, spec: DataSpec) -> np.ndarray:
        count, height, width, _ = spec.input_shape
        shape = self.eval_shape((height, width))
        times = clips.even_frames(len(video), count, self.stride, self.eval_clips)
        # One read for all clips, since each read decodes a video that is not cached.
        frames = clips.read_frames(video, [number for clip in times for number in clip])
        example = {"image": frames, "label": label}
        frames = transforms.apply(self.eval_transforms, example, spec, None)["image"]
        boxes = clips.even_boxes(frames.shape[1:3], shape, self.eval_crops)
        crops = np.stack([clips.crop_and_resize(frames, box, shape) for box in boxes])
        return crops.reshape(-1, count, *shape, 3)

    def _average_views(self, logits: tf.Tensor) -> tf.Tensor:
        """Averages in log space, so that a probability that rounds to 0 or 1 has a finite loss."""
        if not self._multi_label:
            return tf.reduce_logsumexp(tf.nn.log_softmax(logits), axis=1)
        positive = tf.reduce_logsumexp(tf.math.log_sigmoid(logits), axis=1)
        return positive - tf.reduce_logsumexp(tf.math.log_sigmoid(-logits), axis=1)
