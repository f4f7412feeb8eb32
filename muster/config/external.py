"""Refuses the settings that need Muster's own batches or losses, under an `ExternalTask`."""

from __future__ import annotations

from muster.config.run_config import RunConfig
from muster.contracts import ConfigError, Trainer
from muster.registry import register
from muster.registry.values import format_value

_HOOKS = ("step", "actions", "reserved", "switched", "driver")
_UNUSABLE = {
    "input_workers": "reads its data through tf.data",
    "log_inputs": "reads its data through tf.data, so the host never sees a batch",
    "pictures": "draws its own pictures, if any",
    "picture_threshold": "draws its own pictures, if any",
}


def check(config: RunConfig, trainer: Trainer) -> None:
    task = config.task
    if config.model.task_method is None:
        raise ConfigError(f"{config.model}: {task} builds its own model.")
    if any(getattr(type(trainer), hook) is not getattr(Trainer, hook) for hook in _HOOKS):
        raise ConfigError(f"{config.trainer}: {task} has its own training step.")
    for name, reason in _UNUSABLE.items():
        if (value := getattr(trainer, name)) not in (0, getattr(Trainer, name)):
            raise ConfigError(f"trainer.{name}={value}: {task} {reason}.")
    if trainer.average != "none" and register.part("average", trainer.average).settings["batches"]:
        raise ConfigError(
            f"trainer.average={trainer.average}: {task} cannot measure batch norm's statistics "
            "again. Add trainer.average.batches=0."
        )
    for name in ("partition", "eval_partition"):
        if config.strategy.entry.is_built_in and (value := config.strategy.settings.get(name)):
            raise ConfigError(f"strategy.{name}={format_value(value)}: {task} lays out its inputs.")
