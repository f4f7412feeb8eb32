"""Builds Model Garden's config object for a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import official.common.registry_imports  # noqa: F401 (It registers the experiments.)
from official.core import exp_factory

from muster import ConfigError, tf
from muster.tasks.garden.settings import translation
from muster.tasks.garden.settings.params import Params, unflatten


def build_config(params: Params, *more: Mapping[str, Any]) -> Any:
    """Returns the `ExperimentConfig`, with `more` changes where it has such keys."""
    config, known = exp_factory.get_exp_config(params.schema.experiment), params.schema.defaults
    further = ({k: v for k, v in x.items() if k in known and params.is_active(k)} for x in more)
    try:
        for changes in (params.changes, *further):
            config.override(unflatten(changes), is_strict=True)
        config.validate()
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"task.experiment={params.schema.experiment}: {error.args[0]}") from None
    return config


def translate_back(settings: Mapping[str, Any], precision: str) -> dict[str, Any]:
    """Returns the run's values under Model Garden's names, since a Task may read them."""
    own = {**settings, "precision": precision}
    own["trainer.eval_batch_size"] = own["trainer.eval_batch_size"] or own["trainer.batch_size"]
    theirs = {key: own[name] for key, name in translation.RENAMED.items() if own[name] is not None}
    return theirs | {"runtime.num_gpus": len(tf.config.get_visible_devices("GPU"))}
