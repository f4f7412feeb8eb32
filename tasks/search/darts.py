"""DARTS: gradient descent on the weights of the operations, beside that on their own weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from muster.contracts import Action, ConfigError, Driver, Gradients, Run, Step, Trainer, tf
from muster.contracts.bounds import NonNegative
from muster.models.cells.genotype import Genotype
from muster.registry import register
from muster.tasks.classification.task import Classification
from muster.tasks.search.common import DEFAULTS, Search, files_of

_PROBE = 0.01  # How far the weights move for the finite difference.


@register.trainer(name="darts")
@dataclass(frozen=True, kw_only=True)
class DartsTrainer(Search):
    """For task=darts: updates the architecture on reserved data, then the weights on the rest.

    Args:
        order: With 2, the architecture's gradient looks one step of the weights ahead.
        architecture_optimizer: Any optimizer's `name` and settings.
        architecture_schedule: Any schedule's.
        architecture_l2: As `l2`, for the architecture.
    """

    order: Literal[1, 2] = 1
    architecture_optimizer: register.OptimizerSection = field(
        default_factory=lambda: {"name": "adam", "learning_rate": 3e-3, "beta_1": 0.5}
    )
    architecture_schedule: register.ScheduleSection = field(
        default_factory=lambda: {"name": "constant"}
    )
    architecture_l2: NonNegative = 1e-3

    def check(self, settings: Mapping[str, Any]) -> None:
        if self.order == 1:
            return
        plain = settings["optimizer.name"] == "sgd" and not settings["optimizer.nesterov"]
        if not plain or self.lr_scale:
            raise ConfigError(
                "trainer.order=2 differentiates through a step of optimizer=sgd, without "
                "optimizer.nesterov or trainer.lr_scale."
            )
        if settings["precision"] != "float32":
            raise ConfigError(
                "trainer.order=2 needs precision=float32: 16 bits lose its finite difference."
            )

    def actions(self) -> Mapping[str, Action]:
        architecture = Action(
            variables="^architecture/",
            optimizer=self.architecture_optimizer,
            schedule=self.architecture_schedule,
            l2=self.architecture_l2,
            reserved=True,
        )
        return {"architecture": architecture}

    def step(self, step: Step) -> None:
        architecture = step.action("architecture")
        if self.order == 1:
            architecture.apply(architecture.gradients(architecture.task_losses))
        else:
            architecture.apply(second_order(step, architecture))
        step.apply(step.gradients(step.task_losses))

    def driver(self, run: Run) -> Driver:
        return _Genotypes(run) if hasattr(run.model, "alphas") else Driver()


def second_order(step: Step, architecture: Step) -> Gradients:
    """The architecture's gradient at the weights that the next step would give."""
    alphas = architecture.variables
    with step.trial(step.gradients(step.task_losses, update_stats=False)):
        ahead = architecture.gradients(architecture.task_losses, [*alphas, *step.variables])
    own = set(map(id, alphas))
    direction = [(g, v) for g, v in ahead if id(v) not in own]
    h = tf.math.divide_no_nan(_PROBE, tf.linalg.global_norm([g for g, _ in direction]))
    above, below = _either_side(step, direction, h, alphas)
    factor = tf.math.divide_no_nan(step.rate, 2 * h)
    return [
        (g - factor * (above.get(id(v), 0.0) - below.get(id(v), 0.0)), v)
        for g, v in ahead
        if id(v) in own
    ]


def _either_side(
    step: Step, direction: Gradients, h: tf.Tensor, alphas: Sequence[tf.Variable]
) -> list[dict[int, tf.Tensor]]:
    """The training loss's gradients for the architecture, with the weights moved by h and -h."""
    origins, found = [tf.identity(variable) for _, variable in direction], []
    for distance in (h, -h):
        for (gradient, variable), origin in zip(direction, origins, strict=True):
            variable.assign(origin + distance * gradient)
        gradients = step.gradients(step.task_losses, alphas, update_stats=False)
        found.append({id(variable): gradient for gradient, variable in gradients})
    for (_, variable), origin in zip(direction, origins, strict=True):
        variable.assign(origin)
    return found


class _Genotypes(Driver):
    def __init__(self, run: Run) -> None:
        self._model = run.model

    def before_evaluation(self, steps: int) -> Mapping[str, bytes]:
        weights = np.array([tf.nn.softmax(table.numpy()) for table in self._model.alphas])
        return files_of(Genotype.strongest(weights, self._model.operations))


@register.task(defaults={**DEFAULTS, "trainer": "darts", "trainer.steps": 200})
@dataclass(frozen=True, kw_only=True)
class Darts(Classification):
    """Searches for cells by DARTS, and writes them to genotype.json."""

    trainer_kind: ClassVar[type[Trainer]] = DartsTrainer
