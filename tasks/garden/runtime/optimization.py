"""The experiment's optimizer and schedule, and what its `train_step` gets in their place."""

from __future__ import annotations

from typing import Any

from official.modeling import optimization

from muster import ConfigError, Gradients, keras, tf
from muster.tasks.garden.runtime.configs import build_config
from muster.tasks.garden.settings import translation
from muster.tasks.garden.settings.params import Params


def build_optimizer(params: Params, learning_rate: Any) -> Any:
    """Muster keeps the EMA and scales the loss, so this optimizer has neither wrapper."""
    config = build_config(params).trainer.optimizer_config
    config = config.replace(ema=None, learning_rate={"type": "constant"})
    try:
        return optimization.OptimizerFactory(config).build_optimizer(learning_rate)
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"optimizer=garden: Model Garden cannot build its {config.optimizer.type} "
            f"({error}). Choose one from `muster list optimizer`."
        ) from None


class GardenSchedule:
    """The experiment's learning rate, as a multiple of its peak."""

    includes_warmup = True

    def __init__(self, params: Params, warmup_steps: float) -> None:
        kind = params.get(f"{translation.WARMUP}.type") or "linear"
        warmup = {"type": kind, kind: {"warmup_steps": warmup_steps}}
        config = build_config(params).trainer.optimizer_config.replace(
            optimizer={"type": "sgd"}, warmup=warmup if warmup_steps else {"type": None}
        )
        self._peak = translation.find_peak_rate(params)
        try:
            self._rate = optimization.OptimizerFactory(config).build_learning_rate()
            self(tf.constant(0, tf.int64))
        except (TypeError, ValueError) as error:
            section = config.learning_rate.as_dict()
            raise ConfigError(f"{translation.SCHEDULE}={section}: {error}") from None

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        rate = self._rate(step) if callable(self._rate) else self._rate
        return tf.cast(rate, tf.float64) / self._peak


class GradientRecorder:
    """Takes the optimizer's place in a `train_step`, and keeps what it is asked to apply.

    Args:
        clip_norm: Model Garden's AdamW clips each replica's gradients before it sums them.
    """

    def __init__(self, clip_norm: float | None) -> None:
        self._clip_norm = clip_norm
        self.applied: list[Gradients] = []

    def apply_gradients(self, pairs: Any, *_: Any, **__: Any) -> None:
        gradients, variables = zip(*pairs, strict=True)
        if self._clip_norm:
            gradients, _norm = tf.clip_by_global_norm(gradients, self._clip_norm)
        self.applied.append(list(zip(gradients, variables, strict=True)))


class ScalingRecorder(GradientRecorder):
    """A step scales its loss only for an instance of `LossScaleOptimizer`, so this poses as one."""

    def __init__(self, clip_norm: float | None, scale: tf.Tensor) -> None:
        super().__init__(clip_norm)
        self._scale = scale

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return keras.mixed_precision.LossScaleOptimizer

    def get_scaled_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss * tf.cast(self._scale, loss.dtype)

    def get_unscaled_gradients(self, gradients: Any) -> list[Any]:
        return [x if x is None else tf.scalar_mul(1 / self._scale, x) for x in gradients]
