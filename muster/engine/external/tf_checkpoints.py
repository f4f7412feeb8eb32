"""Tells a TensorFlow checkpoint from Muster's own, without loading TensorFlow."""

from __future__ import annotations

from muster.config.run_config import RunConfig
from muster.contracts import ConfigError
from muster.contracts.external import ExternalTask
from muster.runs import storage


def is_tf_checkpoint(location: str) -> bool:
    """Returns whether it is a checkpoint's prefix, or a folder of checkpoints."""
    path = storage.to_path(location)
    if path.is_dir():
        return any(name.endswith(".index") for name in storage.list_names(path))
    return storage.exists(storage.to_path(f"{location}.index"))


def check_warm_start(config: RunConfig) -> None:
    location = config.trainer.build().warm_start
    is_external = isinstance(config.task.build(), ExternalTask)
    if location and not is_external and is_tf_checkpoint(location):
        raise ConfigError(
            f"trainer.warm_start={location}: this is a TensorFlow checkpoint, which fits only the "
            "model that wrote it.\n  If that is Model Garden's, use task=garden "
            'task.experiment=NAME. See "Coming from Model Garden" in the manual.'
        )
