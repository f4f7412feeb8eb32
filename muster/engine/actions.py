"""A trainer's actions: further updates in each step, and the reserved split that they may read.

A GAN's discriminator and DARTS's architecture parameters are trained this way.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

from muster.config.run_config import RunConfig
from muster.contracts import Action, ConfigError, DataError, FedTask, Trainer
from muster.contracts.seeds import make_rng
from muster.data.splits import random_split
from muster.data.tf_dataset import TFDataAdapter
from muster.engine.task_bundle import RESERVED, TaskBundle
from muster.registry.component import Component


@dataclass(frozen=True, kw_only=True)
class Update:
    """One optimizer update of a step: the main one, or an action's.

    Attributes:
        name: The action's name. None for the main update.
        variables: A pattern for its variables. The main update takes all that are left.
        split: The split that its batches come from.
        only_losses: The task's losses that it minimises. If empty, all but `skipped_losses`.
    """

    name: str | None = None
    optimizer: Component
    schedule: Component
    l2: float
    variables: str | None = None
    split: str = "train"
    only_losses: frozenset[str] = frozenset()
    skipped_losses: frozenset[str]

    def minimises(self, loss: str) -> bool:
        return loss in self.only_losses if self.only_losses else loss not in self.skipped_losses


def list_updates(config: RunConfig, trainer: Trainer) -> list[Update]:
    """Returns the main update, followed by one for each of the trainer's actions."""
    actions = trainer.actions()
    claimed = frozenset(loss for action in actions.values() for loss in action.losses)
    optimizer, schedule = config.optimizer.bind(config.task), config.schedule.bind(config.task)
    main = Update(optimizer=optimizer, schedule=schedule, l2=trainer.l2, skipped_losses=claimed)
    updates = [main]
    for name, action in actions.items():
        if not re.fullmatch(r"[A-Za-z_][\w-]*", name) or name in ("loss", "gradient_norm"):
            raise ConfigError(f"An action cannot be called {name!r}. Choose a plain name.")
        if config.members:
            raise ConfigError(f"The trainer's action {name!r} needs a single task.")
        if action.reserved and not trainer.reserved():
            raise ConfigError(f"The action {name!r} reads reserved data, and none is reserved.")
        schedule = _component(name, action, main.schedule)
        if schedule.settings["total_steps"] == "auto":
            length = {key: main.schedule.settings[key] for key in ("total_steps", "total_epochs")}
            schedule = schedule.replace(**length)
        update = Update(
            name=name,
            optimizer=_component(name, action, main.optimizer),
            schedule=schedule,
            l2=action.l2,
            variables=action.variables,
            split=RESERVED if action.reserved else "train",
            only_losses=frozenset(action.losses),
            skipped_losses=claimed,
        )
        updates.append(update)
    return updates


def _component(name: str, action: Action, default: Component) -> Component:
    """Returns the action's optimizer or schedule, or the run's where it names none."""
    group = default.entry.kind
    if (section := getattr(action, group)) is None:
        return default
    try:
        return Component.from_dict(group, section)
    except ConfigError as error:
        raise ConfigError(f"The {group} of the action {name!r}: {error}") from None


def reserve_split(bundle: TaskBundle, config: RunConfig) -> TaskBundle:
    """Moves the share of the training data that the trainer reserves, if any, to its own split."""
    if not (share := config.trainer.build().reserved()):
        return bundle
    if config.members or isinstance(bundle.task, FedTask) or not 0 < share < 1:
        raise ConfigError(
            f"{config.trainer} can reserve only a share below 1 of a single task's data."
        )
    train = bundle.splits["train"]
    if isinstance(train, TFDataAdapter) or len(train) < 2:
        raise DataError(
            f"{config.trainer} sets part of the training data aside, so that must be two or more "
            "examples, and no tf.data.Dataset."
        )
    rng = make_rng(bundle.config.data_settings.holdout_seed, RESERVED)
    kept, reserved = random_split(train, share, rng)
    return dataclasses.replace(bundle, splits={**bundle.splits, "train": kept, RESERVED: reserved})
