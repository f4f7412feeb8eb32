"""Settings that Hydra would accept and a run would ignore. They are refused."""

from __future__ import annotations

from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from muster.contracts import ConfigError
from muster.registry import entries, keys, values

# Muster makes the run's folder and log itself, so these parts of Hydra's config have no effect.
_UNUSED_HYDRA = {
    "run": "Use run_dir.",
    "sweep": "Use sweep_dir.",
    "output_subdir": "A run's settings are in its config.yaml.",
    "job_logging": "A run's log is its run.log.",
    "hydra_logging": "A run's log is its run.log.",
    "verbose": "A run's log is its run.log.",
    "callbacks": "",
    "mode": "Use --multirun.",
    "sweeper._target_": "Use search=.",
    "sweeper.max_batch_size": "Use search.workers.",
    "job.chdir": "Relative paths start where the command was typed.",
    "job.env_set": "Set the variables in the shell.",
}


def sweep_settings(sweep: keys.Config, config: DictConfig) -> list[str]:
    """The keys that only a sweep reads, of those that have been changed."""
    defaults = keys.params({"search": entries.find("search", "grid")})
    unused = [
        key
        for key, value in keys.flatten(sweep).items()
        if value != (values.plain(defaults[key].default) if key in defaults else "grid")
    ]
    unused += ["hydra/launcher"] * (config.hydra.runtime.choices["hydra/launcher"] != "basic")
    return unused + ["hydra.sweeper.params"] * bool(config.hydra.sweeper.params)


def refuse_sweep_settings(sweep: keys.Config, config: DictConfig) -> None:
    if unused := sweep_settings(sweep, config):
        raise ConfigError(f"{unused[0].removesuffix('.name')} is for sweeps: add --multirun.")


def refuse_override(override: Override) -> None:
    """For an override of Hydra's own config, of which only launchers and search paths apply."""
    part = override.key_or_group.replace("/", ".").removeprefix("hydra.") + "."
    if not part.startswith(("launcher.", "searchpath.")):
        advice = {f"{name}.": text for name, text in _UNUSED_HYDRA.items()}
        near = (advice[name] for name in advice if part.startswith(name) or name.startswith(part))
        raise _unused(str(override.input_line), next(near, ""))


def refuse_written(stock: Any, composed: Any) -> None:
    """For Hydra's own config as the user's YAML files have left it."""
    for part, advice in _UNUSED_HYDRA.items():
        expected, found = stock, composed
        for name in part.split("."):
            expected, found = expected[name], found.get(name)
        if found != expected:
            raise _unused(f"hydra.{part}", advice)


def _unused(what: str, advice: str) -> ConfigError:
    return ConfigError(f"{what}: Muster does not use this part of Hydra. {advice}")
