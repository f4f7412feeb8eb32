"""Knowledge distillation: a trained run's predictions as a second target."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from muster import ConfigError, DataSpec, Facts, load, tf
from muster.bounds import Check, NamesRun
from muster.tasks.common.labels.losses import split_auxiliary


def _resolve_run(location: str) -> str:
    if "://" in location:
        return location
    if not (path := Path(location).expanduser().absolute()).joinpath("config.yaml").is_file():
        raise ValueError(f"there is no run in {path}.")
    return str(path)


RunPath = Annotated[str, NamesRun(), Check(_resolve_run, external=True)]


class Teacher:
    """The best weights of a classification run, on the student's replicas."""

    def __init__(self, run: str, student: DataSpec) -> None:
        loaded = load(run)
        self._model, self._shape = loaded.keras_model, loaded.spec.input_shape
        if hasattr(self._model, "anchors"):
            raise ConfigError(f"task.teacher={run}: this is a detector, and not a classifier.")
        if sorted(loaded.classes) != sorted(student.classes):
            different = min({*loaded.classes} ^ {*student.classes})
            raise ConfigError(
                f"task.teacher={run}: only one of the two has the class {different!r}."
            )
        theirs, ours = Facts.of(loaded.spec), Facts.of(student)
        resizable = theirs.pixels and ours.pixels and self._shape[2:] == student.input_shape[2:]
        if theirs.pixels != ours.pixels or (self._shape != student.input_shape and not resizable):
            raise ConfigError(
                f"task.teacher={run}: it takes other inputs, of the shape {self._shape}, than "
                f"this run's, of {student.input_shape}."
            )
        if (theirs.labels == "multi") != (ours.labels == "multi"):
            raise ConfigError(
                f"task.teacher={run}: only one of the two has several labels an example."
            )
        self._order = [loaded.classes.index(name) for name in student.classes]

    def logits(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the logits for the student's batch, in the order of the student's classes."""
        if inputs.shape[1:] != self._shape:
            inputs = tf.image.resize(inputs, self._shape[:2])
        logits = split_auxiliary(self._model(inputs, training=False))[0]
        return tf.gather(tf.cast(logits, tf.float32), self._order, axis=1)


def soft_loss(
    teacher: tf.Tensor, student: tf.Tensor, temperature: float, multi_label: bool
) -> tf.Tensor:
    """Returns the KL divergence of softened predictions, times T² to keep the gradient's scale."""
    if multi_label:  # Each class is a softmax over yes and no.
        teacher, student = (tf.stack([x, tf.zeros_like(x)], axis=-1) for x in (teacher, student))
    target, predicted = (tf.nn.log_softmax(x / temperature) for x in (teacher, student))
    divergence = tf.exp(target) * (target - predicted)
    return temperature**2 * tf.reduce_sum(divergence, axis=list(range(1, divergence.shape.rank)))
