"""The reinforcement task, with PPO's losses, and its model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from muster.contracts import (
    Batch,
    ConfigError,
    DataSpec,
    Example,
    Examples,
    FedTask,
    Losses,
    Predict,
    Task,
    keras,
    tf,
)
from muster.contracts.bounds import NonNegative, Positive, PositiveInt
from muster.registry import register
from muster.tasks.reinforcement.environments import Environment

_SIDE_BY_SIDE = 32  # episodes in an evaluation


@register.model
def actor_critic(spec: DataSpec, /, *, widths: Sequence[PositiveInt] = (64, 64)) -> keras.Model:
    """For task=reinforcement: two perceptrons, for the actions' logits and the state's value.

    Args:
        widths: Of the hidden layers of each.
    """
    if not spec.classes:
        raise ConfigError("model=actor_critic needs actions, which it takes as the data's classes.")
    inputs = keras.Input(spec.input_shape, name="observations")
    scaled = keras.layers.Rescaling(1 / 255 if spec.facts.get("pixels") else 1.0, name="rescale")
    flat = keras.layers.Flatten(name="flatten")(scaled(inputs))

    def perceptron(name: str, outputs: int, last_gain: float) -> tf.Tensor:
        x, orthogonal = flat, keras.initializers.Orthogonal
        for number, width in enumerate(widths):
            x = keras.layers.Dense(
                width, "tanh", kernel_initializer=orthogonal(2**0.5), name=f"{name}/dense{number}"
            )(x)
        last = orthogonal(last_gain)
        return keras.layers.Dense(outputs, kernel_initializer=last, name=f"{name}/output")(x)

    # The actor starts all but undecided.
    logits, value = perceptron("actor", len(spec.classes), 0.01), perceptron("critic", 1, 1.0)
    return keras.Model(inputs, {"logits": logits, "value": value})


@register.task(
    defaults={
        "model": "actor_critic",
        "data": "gym",
        "optimizer": "adam_ppo",
        "schedule": "polynomial",
        "trainer": "ppo",
        "trainer.steps": 3000,
        "trainer.batch_size": 256,
        "trainer.clip_norm": 0.5,
        "trainer.log_every": 200,
    }
)
@dataclass(frozen=True, kw_only=True)
class Reinforcement(FedTask):
    """Learns to act in an environment, by proximal policy optimisation.

    Args:
        clip: How far an action's probability may move, as a share, and still gain from it.
        value_weight: Factor on the squared error of the state's value.
        entropy_weight: Factor on the bonus for staying undecided.
    """

    scores: ClassVar[Mapping[str, Literal["max", "min"]]] = {
        "mean_return": "max",
        "min_return": "max",
    }

    clip: Positive = 0.2
    value_weight: NonNegative = 0.5
    entropy_weight: NonNegative = 0.01

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        if "environment" not in spec.facts:
            raise ConfigError("task=reinforcement needs an environment: use data=gym.")
        if not splits.keys() & {"validation"}:
            raise ConfigError("task=reinforcement has only the episodes of its validation split.")
        return spec

    def prepare(self, example: Example, spec: DataSpec, rng: np.random.Generator | None) -> Example:
        numbers = dict.fromkeys(["log_probability", "advantage", "return"], np.float32(0))
        return {"input": np.zeros(spec.input_shape, np.float32), "action": np.int32(0), **numbers}

    def for_model(self, model: keras.Model, spec: DataSpec, sample: Batch) -> Task:
        outputs = self.forward(model, sample, training=False)
        shapes = tf.nest.map_structure(lambda output: output.shape[1:], outputs)
        wanted = {"logits": tf.TensorShape([len(spec.classes)]), "value": tf.TensorShape([1])}
        if not isinstance(shapes, Mapping) or shapes != wanted:
            raise ConfigError(
                f"task=reinforcement needs a model such as model=actor_critic, with the outputs "
                f"`logits` ({len(spec.classes)} for each example) and `value` (1), not {shapes}."
            )
        return self

    def losses(self, batch: Batch, outputs: Mapping[str, tf.Tensor]) -> Losses:
        log_odds = tf.nn.log_softmax(outputs["logits"])
        chosen = tf.reduce_sum(log_odds * tf.one_hot(batch["action"], log_odds.shape[1]), axis=1)
        ratio, advantage = tf.exp(chosen - batch["log_probability"]), batch["advantage"]
        held = tf.clip_by_value(ratio, 1 - self.clip, 1 + self.clip)
        return {
            "policy": -tf.minimum(ratio * advantage, held * advantage),
            "value": (outputs["value"][:, 0] - batch["return"]) ** 2,
            "entropy": -tf.reduce_sum(tf.exp(log_odds) * log_odds, axis=1),
        }

    def loss_weights(self) -> Mapping[str, float]:
        return {"value": self.value_weight, "entropy": -self.entropy_weight}

    def evaluate(self, predict: Predict, spec: DataSpec, examples: Examples) -> dict[str, float]:
        seeds = [examples[index]["seed"] for index in range(len(examples))]
        played = [
            _play(predict, spec, seeds[first : first + _SIDE_BY_SIDE])
            for first in range(0, len(seeds), _SIDE_BY_SIDE)
        ]
        returns, lengths = np.concatenate(played, axis=1)
        return {
            "mean_return": returns.mean(),
            "min_return": returns.min(),
            "mean_length": lengths.mean(),
        }


def _play(predict: Predict, spec: DataSpec, seeds: Sequence[int]) -> np.ndarray:
    """The return and the length of each seed's episode, always taking the likeliest action."""
    with ExitStack() as stack:
        recipe = spec.facts["environment"]
        environments = [stack.enter_context(closing(Environment(recipe))) for _ in seeds]
        seen = np.array([own.reset(seed) for own, seed in zip(environments, seeds, strict=True)])
        totals, playing = np.zeros((2, len(seeds))), set(range(len(seeds)))
        while playing:
            actions = predict({"input": seen})["logits"].argmax(axis=1)
            for number in sorted(playing):
                seen[number], reward, *over = environments[number].step(actions[number])
                totals[:, number] += (reward, 1)
                playing -= {number} if any(over) else set()
    return totals
