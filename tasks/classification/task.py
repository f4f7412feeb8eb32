from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np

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
from muster.bounds import Decay, Fraction, Natural, NonNegative, Positive
from muster.data.io import images
from muster.data.splits import FROZEN_FEATURES
from muster.tasks.classification import distillation
from muster.tasks.common.base import StandardTask
from muster.tasks.common.labels import losses, metrics, pictures
from muster.tasks.common.labels.losses import BY_COUNTS, ClassWeights, label_vector, split_auxiliary
from muster.tasks.common.labels.metrics import SINGLE_LABEL_SCORES, Goals
from muster.tasks.common.transforms import colour, crops, lists, mixing, randaugment, spatial
from muster.tasks.common.transforms.crops import CropFraction
from muster.tasks.common.transforms.randaugment import Magnitude

_PHOTO_CROP = 0.35
_PLAIN = ((), ("auto",))
_AUGMENTATIONS = ("flip", "randaugment", "mixup", "cutmix", "shift", "cutout")
_IMAGE_SETTINGS = ("flip", "min_crop", "eval_crop", "randaugment", "cutmix", "shift", "cutout")


@register.task(
    defaults={
        "model": "convnet",
        "data": "images",
        "schedule": "cosine",
        "schedule.warmup_steps": 30,
        "trainer.steps": 3000,
        "trainer.batch_size": 64,
        "trainer.log_every": 100,
    }
)
@dataclass(frozen=True, kw_only=True)
class Classification(StandardTask):
    """Image classification, single-label or multi-label.

    Args:
        label_smoothing: Label smoothing: the fraction of each label spread over all classes.
        class_weights: Loss weights by class name; other classes get 1. `balanced` weights each
            class by its inverse frequency in the training data.
        flip: Random horizontal flips in training. `auto` flips photos that are read from files.
        min_crop: Minimum area of a random resized crop, as a fraction of the image. `auto` is 0.35
            for photos that are read from files, and otherwise 1.
        eval_crop: Fraction of each side that the centre crop keeps in evaluation.
        eval_interpolation: How that crop is resized.
        augment: Whether photos get a flip and a crop where those are `auto`.
        randaugment: Number of RandAugment operations for each training image. 0 is off.
        randaugment_magnitude: RandAugment's magnitude.
        mixup: Mixup's alpha: blends pairs of examples by a ratio from Beta(alpha, alpha). 0 is off.
        cutmix: CutMix's alpha: pastes in a patch instead. With both on, each batch picks one.
        shift: Random translation in training, by up to this many pixels, padded with black.
        cutout: Cutout: the side of a random grey square in training, as a fraction of the image's.
        auxiliary_weight: Weight of the loss on the model's output named `auxiliary`.
        teacher: Knowledge distillation: a classification run with the same classes, whose
            predictions on each training batch are a second target.
        distillation_weight: The weight of that loss. The labels' loss gets the rest of 1.
        distillation_temperature: What both models' logits are divided by in that loss.
    """

    scores: ClassVar[Goals] = {**SINGLE_LABEL_SCORES, "mean_pr_auc": "max", "pr_auc": "max"}
    shorthands: ClassVar[Sequence[str]] = (*_AUGMENTATIONS, "min_crop")
    known: ClassVar[DataSpec]
    _teacher: ClassVar[distillation.Teacher | None] = None  # `for_training` sets it on a copy.

    label_smoothing: Decay = 0.0
    class_weights: ClassWeights = None
    flip: bool | Literal["auto"] = "auto"
    min_crop: CropFraction | Literal["auto"] = "auto"
    eval_crop: CropFraction = 1.0
    eval_interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    augment: bool = True
    randaugment: Natural = 0
    randaugment_magnitude: Magnitude = 5.0
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    shift: Natural = 0
    cutout: Fraction = 0.0
    auxiliary_weight: NonNegative = 0.4
    teacher_run: distillation.RunPath | None = field(default=None, metadata={"key": "teacher"})
    distillation_weight: Fraction = 0.5
    distillation_temperature: Positive = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher_run:
            self._require_defaults(
                ("distillation_weight", "distillation_temperature"), "task.teacher"
            )
        if not self.randaugment and self.randaugment_magnitude != type(self).randaugment_magnitude:
            raise ConfigError("task.randaugment_magnitude: this needs task.randaugment=2 or so.")

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        if len(spec.classes) < 2:
            raise DataError(f"Classification needs two or more classes, not {list(spec.classes)}.")
        first_split = next(iter(splits.values()))
        example = first_split[0]
        if missing := {"input", "label"} - example.keys():
            raise DataError(f"An example needs {min(missing)!r}, but has {list(example)}.")
        facts, source = Facts.of(spec), example["input"]
        is_image = facts.pixels
        if is_image is None:
            is_array = isinstance(source, np.ndarray)
            is_image = not is_array or (source.dtype == np.uint8 and source.ndim == 3)
        for name in _IMAGE_SETTINGS:
            if not is_image and getattr(self, name) not in (getattr(type(self), name), False):
                raise ConfigError(f"task.{name}: this needs 8-bit images, and the data has none.")
        if self.shift and self.shift >= min(spec.input_shape[:2]):
            raise ConfigError(f"task.shift={self.shift}: the images are {spec.input_shape[:2]}.")
        counts = facts.class_counts
        if self.class_weights in BY_COUNTS and counts is None:
            train, classes = splits.get("train", first_split), len(spec.classes)
            vectors = (label_vector(train[i]["label"], classes) for i in range(len(train)))
            counts = sum(vectors, np.zeros(classes)).tolist()
        labels = facts.labels or "single"
        monitor = "mean_pr_auc" if labels == "multi" else None
        facts = Facts(labels=labels, pixels=is_image, monitor=monitor, class_counts=counts)
        return facts.add_to(spec)

    def list_guessed_settings(self, spec: DataSpec) -> Mapping[str, object]:
        guesses = {"task.flip": (self.flip, True), "task.min_crop": (self.min_crop, _PHOTO_CROP)}
        applies = self.augment and Facts.of(spec).photos and "auto" in self.train_transforms
        return {
            key: value for key, (given, value) in guesses.items() if applies and given == "auto"
        }

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        outputs, auxiliary = split_auxiliary(super().forward(model, sample, training=False))
        if auxiliary is None and self.auxiliary_weight != type(self).auxiliary_weight:
            raise ConfigError("task.auxiliary_weight: the model has no output named `auxiliary`.")
        shape = tf.nest.map_structure(lambda output: output.shape, outputs)
        if tf.nest.is_nested(outputs) or shape[1:] != (len(spec.classes),):
            raise ConfigError(
                f"task=classification needs a model with {len(spec.classes)} logits, such as "
                f"model=convnet, but this one gives {shape}."
            )
        if losses.are_probabilities(outputs):
            raise ConfigError("task=classification needs logits. Drop the model's last activation.")
        losses.weights_by_class(self.class_weights, spec)  # It checks the names.
        return self.knowing(spec)

    def for_training(self, model: keras.Model, spec: DataSpec) -> Task:
        if self.teacher_run is None:
            return self
        task = copy.copy(self)
        object.__setattr__(task, "_teacher", distillation.Teacher(self.teacher_run, spec))
        return task

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        if FROZEN_FEATURES in example:
            label = label_vector(example["label"], len(spec.classes))
            return {FROZEN_FEATURES: example[FROZEN_FEATURES], "label": label}
        is_image = spec.facts.get("pixels")  # `Facts.of` would cost a tenth of a small example.
        name = "image" if is_image else "input"

        def read(source: Example) -> Example:
            return {
                name: source["input"],
                "label": label_vector(source["label"], len(spec.classes)),
            }

        names, auto = (
            self.train_transforms if rng else self.eval_transforms,
            partial(self._auto, spec),
        )
        result = transforms.apply(names, example, spec, rng, read=read, auto=auto)
        prepared = {"input": self._fit(result, spec, rng) if is_image else result["input"]}
        if rng and self._mixes:
            prepared["mix"] = mixing.mix_of(result, rng)
        return prepared | {"label": result["label"]}

    def find_feature_extractor(self, model: keras.Model) -> Callable[[Batch], tf.Tensor] | None:
        """A linear probe's features change only with its images, which a subclass may need."""
        is_varied = any(getattr(self, name) not in ("auto", False) for name in _AUGMENTATIONS)
        is_varied |= self.min_crop not in ("auto", 1) or tuple(self.train_transforms) not in _PLAIN
        is_default = "auto" in (self.flip, self.min_crop) and "auto" in self.train_transforms
        is_varied |= bool(is_default and self.augment and Facts.of(self.known).photos)
        if is_varied or self.teacher_run or type(self) is not Classification:
            return None
        extract = getattr(model, "extract_features", None)
        return (
            (lambda batch: extract(batch["input"]))
            if hasattr(model, "apply_head") and extract
            else None
        )

    def targets(self, model: keras.Model, batch: Batch, *, training: bool) -> Batch:
        if batch["label"].dtype.is_integer and batch["label"].shape.rank == 1:  # from tf.data
            batch = {**batch, "label": tf.one_hot(batch["label"], len(self.known.classes))}
        batch = mixing.mix_examples(batch)
        if training and self._teacher:
            return {**batch, "teacher": self._teacher.logits(batch["input"])}
        return batch

    def forward(self, model: keras.Model, batch: Batch, *, training: bool) -> Any:
        if FROZEN_FEATURES in batch:
            return model.apply_head(batch[FROZEN_FEATURES], training=training)
        outputs = super().forward(model, batch, training=training)
        return outputs if training else split_auxiliary(outputs)[0]

    def losses(self, batch: Batch, outputs: Any) -> Losses:
        logits, auxiliary = split_auxiliary(outputs)
        named_losses = {"class": self._cross_entropy(batch, logits)}
        if auxiliary is not None:
            loss = self._cross_entropy(batch, auxiliary)
            named_losses["auxiliary_class"] = self.auxiliary_weight * loss
        if "teacher" in batch and self._teacher:
            weight, temperature = self.distillation_weight, self.distillation_temperature
            soft = distillation.soft_loss(
                batch["teacher"], logits, temperature, self._is_multi_label
            )
            named_losses |= {
                "class": (1 - weight) * named_losses["class"],
                "distillation": weight * soft,
            }
        return named_losses

    def metrics(self, *, training: bool) -> Metrics:
        if training and (self._is_multi_label or self._mixes):
            return {}  # A mixed image has no single correct class.
        own: Metrics = {"curves": metrics.PrecisionRecall()}
        if not self._is_multi_label:
            own = metrics.single_label_metrics(training=training)
        return {**own, **self.added_metrics(training=training)}

    def postprocess(self, model: keras.Model, batch: Batch, outputs: Any) -> tuple[Any, Any]:
        logits = split_auxiliary(outputs)[0]
        return batch["label"], tf.sigmoid(logits) if self._is_multi_label else tf.nn.softmax(logits)

    def picture(self, example: Example, prediction: Any, spec: DataSpec) -> np.ndarray | None:
        if not Facts.of(spec).pixels:
            return None
        pixels = np.asarray(images.load(Classification.prepare(self, example, spec, None)["input"]))
        return pictures.draw_frames(pixels[None])

    def write_caption(self, example: Example, prediction: Any, spec: DataSpec) -> str | None:
        is_drawn = Facts.of(spec).pixels and type(self).picture is Classification.picture
        return pictures.write_caption(example, prediction, spec) if is_drawn else None

    @property
    def _is_multi_label(self) -> bool:
        return Facts.of(self.known).labels == "multi"

    @cached_property
    def _mixes(self) -> bool:
        return bool(self.mixup or self.cutmix or lists.mixes(self.train_transforms))

    def _cross_entropy(self, batch: Batch, logits: tf.Tensor) -> tf.Tensor:
        by_class = losses.weights_by_class(self.class_weights, self.known)
        loss = partial(
            losses.chosen_loss,
            self.chosen_loss,
            logits=logits,
            smoothing=self.label_smoothing,
            weights=None if by_class is None else tf.constant(by_class, tf.float32),
            multi_label=self._is_multi_label,
        )
        return losses.mixed_loss(batch, loss)

    def _auto(self, spec: DataSpec, example: Example, rng: np.random.Generator) -> Example:
        """Applies the transforms that the task's own settings are short for."""
        if "image" in example:
            example = self._crop_and_flip(example, rng, transforms.Context(spec))
        if self.randaugment:
            count, magnitude = self.randaugment, self.randaugment_magnitude
            example = randaugment.randaugment(example, rng, operations=count, magnitude=magnitude)
        if self.shift:
            example = spatial.shift(example, rng, pixels=self.shift)
        if self.cutout:
            example = colour.cutout(example, rng, size=self.cutout)
        if self.mixup or self.cutmix:
            return {**example, "mix": mixing.draw_mix_parameters(self.mixup, self.cutmix, rng)}
        return example

    def _crop_and_flip(
        self, example: Example, rng: np.random.Generator, context: transforms.Context
    ) -> Example:
        photos = self.augment and bool(context.spec.facts.get("photos"))
        area = (_PHOTO_CROP if photos else 1.0) if self.min_crop == "auto" else self.min_crop
        flip = photos if self.flip == "auto" else self.flip
        if area < 1:
            return crops.random_resized_crop(example, rng, context, min_area=area, flip=flip)
        flips = flip and rng.random() < 0.5
        if self.randaugment or getattr(example["image"], "shape", ()) != context.spec.input_shape:
            example = crops.random_crop(example, rng, context)
        return spatial.mirror(example, context) if flips else example

    def _fit(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> np.ndarray:
        """Crops the centre, unless a training transform has given the image the input's size."""
        pixels, size = example["image"], spec.input_shape[:2]
        if getattr(pixels, "shape", ())[:2] != size or (rng is None and self.eval_crop < 1):
            is_bicubic = self.eval_interpolation == "bicubic"
            pixels = crops.crop(example, size, self.eval_crop**2, bicubic=is_bicubic)["image"]
        if pixels.shape == spec.input_shape:
            return np.asarray(pixels)
        image = images.load(pixels)
        return np.atleast_3d(np.asarray(image.convert("L") if spec.input_shape[2] == 1 else image))
