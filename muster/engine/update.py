"""The one place that applies gradients."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from muster.contracts import ConfigError, Gradients, Trainer, keras, tf
from muster.engine import variables
from muster.engine.averages import Averages
from muster.engine.network import Network, wrong_kind
from muster.engine.runtime import Runtime
from muster.engine.scaling import LossScale
from muster.engine.variables import Named
from muster.registry import entries


class Updater:
    """The optimizer, with clipping before it and averaging after it.

    Attributes:
        rate: The learning rate, which is set from outside before each step.
        loss_scale: None unless the run computes in float16.
        averages: The copies of the weights.
    """

    def __init__(
        self, config: Mapping[str, Any], trainer: Trainer, network: Network, runtime: Runtime
    ) -> None:
        if not network.trainable:
            cause = f"trainer.freeze={trainer.freeze} leaves" if trainer.freeze else "The model has"
            raise ConfigError(f"{cause} no variable to train.")
        self._trainer = trainer
        self._names = {id(variable): name for name, variable in network.trainable.items()}
        with runtime.devices.strategy.scope():
            self.rate = tf.Variable(0.0, trainable=False, name="learning_rate")
            self._count = tf.Variable(0, trainable=False, dtype=tf.int64, name="updates")
            self.loss_scale = (
                LossScale(trainer.loss_scale) if runtime.precision == "float16" else None
            )
            self.averages = Averages(trainer, network)
            self._groups = [
                (_optimizer(config, _live_rate()(self.rate, factor), group), set(map(id, group)))
                for factor, group in _by_rate_factor(network, trainer.lr_scale).items()
            ]

    def state(self) -> Named:
        """Every variable that a resume must restore, apart from the model's."""
        scale = [self.loss_scale.factor, self.loss_scale.good_steps] if self.loss_scale else []
        state = variables.by_name([self._count, *scale], "step/")
        for number, (optimizer, _) in enumerate(self._groups):
            state |= variables.by_name(optimizer.variables(), f"optimizer/{number}/")
        state |= {f"average/{name}": mean for name, mean in self.averages.means.items()}
        return state | {f"slow/{name}": slow for name, slow in self.averages.slow.items()}

    def apply(self, gradients: Gradients) -> dict[str, tf.Tensor]:
        """On a replica: one update from gradients that are already summed over replicas.

        Returns:
            The figures to log, among them the gradient's norm before clipping.
        """
        values, targets = [g for g, _ in gradients], [v for _, v in gradients]
        if strays := [v.name for v in targets if id(v) not in self._names]:
            raise ConfigError(f"Cannot update {strays[0]}: it is frozen, or not the model's.")
        figures = {"gradient_norm": tf.linalg.global_norm(values)}
        if self._trainer.log_gradients:
            figures |= {f"gradient_norm/{self._names[id(v)]}": tf.norm(g) for g, v in gradients}
        if self._trainer.clip_each_norm:
            values = [tf.clip_by_norm(value, self._trainer.clip_each_norm) for value in values]
        if self._trainer.clip_norm:
            values, _ = tf.clip_by_global_norm(values, self._trainer.clip_norm)

        def update(values: Sequence[tf.Tensor]) -> None:
            for optimizer, members in self._groups:
                pairs = [(g, v) for g, v in zip(values, targets, strict=True) if id(v) in members]
                if pairs:
                    optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False)
            self.averages.update(tf.identity(self._count))
            self._count.assign_add(1)

        if self.loss_scale is None:
            update(values)
            return figures
        finite = tf.math.is_finite(figures["gradient_norm"])
        figures["loss_scale"] = tf.identity(self.loss_scale.factor)
        _only_if(finite, update, values)
        self.loss_scale.update(finite)
        return figures


def _only_if(condition: tf.Tensor, update: Callable[[Any], None], values: Any) -> None:
    """An optimizer brings the replicas together, which it cannot do inside one replica's branch."""

    def branch(condition: tf.Tensor, action: Callable[[], Any]) -> None:
        tf.cond(condition, lambda: (action(), None)[1], lambda: None)

    def together(strategy: tf.distribute.Strategy, condition: Any, values: Any) -> None:
        branch(
            strategy.experimental_local_results(condition)[0],
            lambda: strategy.extended.call_for_each_replica(update, args=(values,)),
        )

    if tf.__internal__.distribute.strategy_supports_no_merge_call():
        branch(condition, lambda: update(values))
    else:
        tf.distribute.get_replica_context().merge_call(together, args=(condition, values))


def _by_rate_factor(network: Network, factors: Mapping[str, float]) -> dict[float, list[Any]]:
    """Sorts the variables by the first pattern that each matches, or else by its model's wish."""
    trainable = network.trainable
    factor_of: dict[str, float] = {}
    for pattern, factor in factors.items():
        left = [name for name in trainable if name not in factor_of]
        factor_of |= dict.fromkeys(variables.matching(left, pattern, "trainer.lr_scale"), factor)
    for part in network.parts.values():
        for pattern, factor in getattr(part.model, "lr_scale", dict)().items():
            wished = (new for own, new in part.names.items() if re.search(pattern, own))
            factor_of = dict.fromkeys(wished, factor) | factor_of
    groups = defaultdict(list)
    for name, variable in trainable.items():
        groups[factor_of.get(name, 1.0)].append(variable)
    return groups


def _optimizer(config: Mapping[str, Any], rate: Any, group: list[tf.Variable]) -> Any:
    """The configured optimizer, with its slots built so that tracing creates no variable."""
    optimizer = entries.build(config, "optimizer", rate)
    label = f"optimizer={config['optimizer']['name']}"
    if isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        optimizer._create_all_weights(group)
        given = optimizer._hyper.get("learning_rate")
    elif isinstance(optimizer, keras.optimizers.Optimizer):
        optimizer.build(group)
        optimizer._built = True
        given = optimizer._learning_rate
    else:
        raise ConfigError(f"{label} returned {wrong_kind(optimizer, 'keras optimizer')}")
    if given is not rate:
        raise ConfigError(f"{label} must hand its first argument to Keras as the learning rate.")
    if getattr(optimizer, "use_ema", False):
        raise ConfigError(f"{label}: Keras's own average is never evaluated. Use trainer.average.")
    return optimizer


@cache
def _live_rate() -> type:
    class LiveRate(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
        """Reads the engine's rate, whatever step the optimizer believes it is at."""

        def __init__(self, rate: tf.Variable, factor: float) -> None:
            self._rate, self._factor = rate, factor

        def __call__(self, step: object) -> tf.Tensor:
            return self._rate * self._factor

    return LiveRate
