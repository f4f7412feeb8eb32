"""The only place that applies gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

from muster.compat import keras_internals, tf_internals
from muster.compat.tf_function import tf_function
from muster.contracts import ConfigError, Gradients, keras, tf
from muster.engine.distribute.runtime import Runtime
from muster.engine.experiment import Experiment
from muster.engine.model import variables
from muster.engine.model.build import ModelSet, describe_wrong_type
from muster.engine.optim.clipping import clip_gradients
from muster.engine.optim.loss_scale import LossScale
from muster.engine.optim.param_groups import ParamGroup, assign_groups, find_lr_multipliers
from muster.engine.optim.switches import Switches
from muster.engine.optim.weight_averaging import WeightAverages
from muster.registry.component import Component


class Updater:
    """The optimizers, with gradient clipping before them and weight averaging after them.

    Attributes:
        groups: The parameter group of each update, by the update's name.
        rates: The learning rate of each update, which is assigned before each step.
        loss_scale: None unless the run computes in float16.
        averages: The EMA, SWA and Lookahead weights.
    """

    def __init__(self, experiment: Experiment, models: ModelSet, runtime: Runtime) -> None:
        self._trainer = trainer = experiment.trainer
        # Under other strategies, an optimizer synchronises the replicas, which XLA cannot compile.
        self._compiles = runtime.xla and runtime.devices.is_one_device
        self.groups = assign_groups(experiment, models)
        self._names = {id(variable): name for name, variable in models.trainable.items()}
        self._switches = Switches(trainer.switched(models.first.model))
        multipliers = find_lr_multipliers(experiment, models)
        # Variables share an optimizer if they have one update, one switch and one learning rate.
        alike = defaultdict(list)
        for update, group in self.groups.items():
            for name, v in models.trainable.items():
                if name in group.names:
                    alike[update, self._switches.index_of(v), multipliers.get(name, 1.0)].append(v)
        with runtime.devices.strategy.scope():
            self.rates = {
                update: tf.Variable(0.0, trainable=False, name="learning_rate")
                for update in self.groups
            }
            self._count = tf.Variable(0, trainable=False, dtype=tf.int64, name="updates")
            is_float16 = runtime.precision == "float16"
            self.loss_scale = LossScale(trainer.loss_scale) if is_float16 else None
            self.averages = WeightAverages(trainer, models)
            self._optimizers: list[tuple[Any, set[int]]] = []
            for (update, _, multiplier), params in alike.items():
                rate = _variable_rate_class()(self.rates[update], multiplier)
                optimizer = _build_optimizer(self.groups[update].update.optimizer, rate, params)
                self._optimizers.append((optimizer, set(map(id, params))))

    @property
    def first_optimizer(self) -> Any:
        return self._optimizers[0][0]

    def set_count(self, updates: int) -> None:
        """Sets the number of updates so far, on which the weight averages depend."""
        self._count.assign(updates)

    def state(self) -> variables.NamedVariables:
        """Returns every variable that a resume must restore, apart from the model's."""
        scale = [self.loss_scale.factor, self.loss_scale.good_steps] if self.loss_scale else []
        state = variables.by_name([self._count, *scale], "step/")
        for number, (optimizer, _) in enumerate(self._optimizers):
            state |= variables.by_name(optimizer.variables(), f"optimizer/{number}/")
        state |= {f"average/{name}": mean for name, mean in self.averages.means.items()}
        return state | {f"slow/{name}": slow for name, slow in self.averages.slow.items()}

    def apply(
        self, group: ParamGroup, gradients: Gradients, active: tf.Tensor | None
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Makes one update on a replica, from gradients that are already summed over replicas.

        Returns:
            The global norm before clipping, and the norm of each variable if those are logged.
        """
        update = partial(self._apply, group, self._check_variables(group, gradients))
        function = tf_function(update, jit_compile=True) if self._compiles else update
        return function([gradient for gradient, _ in gradients], active)

    def _apply(
        self,
        group: ParamGroup,
        params: list[tf.Variable],
        values: list[tf.Tensor],
        active: tf.Tensor | None,
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        values = [self._switches.mask(*pair, active) for pair in zip(values, params, strict=True)]
        norm, variable_norms = tf.linalg.global_norm(values), {}
        if self._trainer.log_gradients:
            names = (self._names[id(variable)] for variable in params)
            variable_norms = dict(zip(names, map(tf.norm, values), strict=True))
        values = clip_gradients(values, norm, self._trainer)

        is_finite = tf.math.is_finite(norm) if self.loss_scale else None
        for optimizer, its_params, its_values in self._split_by_optimizer(params, values):
            conditions = [is_finite, self._switches.is_on(its_params[0], active)]
            _update_if(conditions, partial(_apply_gradients, optimizer, its_params), its_values)
        if group.update.name is None:
            _update_if([is_finite], self._update_averages, ())
        return norm, variable_norms

    def apply_temporarily(
        self, group: ParamGroup, gradients: Gradients
    ) -> list[tuple[tf.Variable, tf.Tensor]]:
        """Updates without clipping or averaging. Returns each changed variable's old value."""
        saved, params = [], self._check_variables(group, gradients)
        for optimizer, its_params, values in self._split_by_optimizer(
            params, [g for g, _ in gradients]
        ):
            saved += [(v, tf.identity(v)) for v in (*its_params, *optimizer.variables())]
            _apply_gradients(optimizer, its_params, values)
        return saved

    def _check_variables(self, group: ParamGroup, gradients: Gradients) -> list[tf.Variable]:
        for _, variable in gradients:
            if (name := self._names.get(id(variable))) is None:
                raise ConfigError(
                    f"Cannot update {variable.name}: it is frozen, or not the model's."
                )
            if name not in group.names:
                raise ConfigError(f"Cannot update {name} here: it belongs to another action.")
        return [variable for _, variable in gradients]

    def _split_by_optimizer(
        self, params: Sequence[tf.Variable], values: Sequence[tf.Tensor]
    ) -> list[tuple[Any, list[tf.Variable], list[tf.Tensor]]]:
        return [
            (optimizer, [params[i] for i in indices], [values[i] for i in indices])
            for optimizer, ids in self._optimizers
            if (indices := [i for i, variable in enumerate(params) if id(variable) in ids])
        ]

    def _update_averages(self, _: object) -> None:
        self.averages.update(tf.identity(self._count))
        self._count.assign_add(1)


def _apply_gradients(
    optimizer: Any, params: Sequence[tf.Variable], values: Sequence[tf.Tensor]
) -> None:
    pairs = list(zip(values, params, strict=True))
    optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False)


def _update_if(
    conditions: Sequence[tf.Tensor | None], update: Callable[[Any], None], values: Any
) -> None:
    """Calls `update(values)` if all conditions that are not None hold.

    `apply_gradients` may call `merge_call`, which is illegal inside a replica's `tf.cond`. The
    branch is then taken across the replicas.
    """

    def branch(condition: tf.Tensor, action: Callable[[], Any]) -> None:
        tf.cond(condition, lambda: (action(), None)[1], lambda: None)

    def across_replicas(strategy: tf.distribute.Strategy, condition: Any, values: Any) -> None:
        branch(
            strategy.experimental_local_results(condition)[0],
            lambda: strategy.extended.call_for_each_replica(update, args=(values,)),
        )

    if not (present := [condition for condition in conditions if condition is not None]):
        update(values)
    elif tf_internals.optimizer_needs_merge_call():
        arguments = (reduce(tf.logical_and, present), values)
        tf.distribute.get_replica_context().merge_call(across_replicas, args=arguments)
    else:
        branch(reduce(tf.logical_and, present), lambda: update(values))


def _build_optimizer(component: Component, rate: Any, params: list[tf.Variable]) -> Any:
    optimizer = component.build(rate)
    if not isinstance(optimizer, keras.optimizers.legacy.Optimizer | keras.optimizers.Optimizer):
        raise ConfigError(
            f"{component} returned {describe_wrong_type(optimizer, 'keras optimizer')}"
        )
    keras_internals.build_optimizer(optimizer, params)
    if keras_internals.learning_rate_argument(optimizer) is not rate:
        raise ConfigError(
            f"{component} must hand its first argument to Keras as the learning rate."
        )
    if getattr(optimizer, "use_ema", False):
        raise ConfigError(
            f"{component}: Keras's own average is never evaluated. Use trainer.average."
        )
    return optimizer


@cache
def _variable_rate_class() -> type:
    class VariableRate(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
        """Reads the learning rate from the engine's variable, and ignores the optimizer's step."""

        def __init__(self, rate: tf.Variable, multiplier: float) -> None:
            self._rate, self._multiplier = rate, multiplier

        def __call__(self, step: object) -> tf.Tensor:
            return self._rate * self._multiplier

    return VariableRate
