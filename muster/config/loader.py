"""Hydra's loader, with the registry as its config groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from muster.config.user_yaml import Repository
from muster.contracts import ConfigError
from muster.registry import entries, keys
from muster.registry.entries import GROUPS, Entry


def store_entries() -> None:
    """Makes each registered entry an option of its Hydra group."""
    for group in GROUPS:
        for entry in entries.of_kind(group).values():
            ConfigStore.instance().store(
                group=group, name=entry.name, node=_node(entry), package="_global_"
            )


def _node(entry: Entry) -> dict[str, Any]:
    """An option holds only its name and its choices: `Loader` adds the default values.

    Were they in the node, the order of the defaults list would decide between a task's
    default and a preset's value, and one of the user's settings could lose.
    """
    node: dict[str, Any] = {entry.kind: {"name": entry.name}}
    picks = [(group, name) for group, name in entry.defaults.items() if group in GROUPS]
    for group, _ in picks:
        if GROUPS.index(group) <= GROUPS.index(entry.kind):
            later = ", ".join(GROUPS[GROUPS.index(entry.kind) + 1 :]) or "no other group"
            raise ConfigError(
                f"The {entry.kind} {entry.name!r} cannot choose the {group}, only: {later}."
            )
    if picks:
        node["defaults"] = ["_self_", *({f"override /{group}": name} for group, name in picks)]
    return node


class Loader(ConfigLoaderImpl):
    """Completes what Hydra composes with the defaults of the chosen entries."""

    def __init__(self, search_path: ConfigSearchPath, recorded: Mapping[str, Any] | None) -> None:
        super().__init__(search_path)
        self.repository = Repository(search_path)
        self._recorded = recorded

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        config = super().load_configuration(
            config_name, overrides, run_mode, from_shell, validate_sweep_overrides
        )
        if run_mode is RunMode.MULTIRUN or config_name is None:
            return config  # Swept groups are still open. Each trial is composed again.
        if "search" not in config:  # The user's own primary config need not name one.
            OmegaConf.update(config, "search.name", "grid", force_add=True)
        typed = [line.partition("=")[0].lstrip("+") for line in overrides]
        if outranked := _outranked_choices(config, typed):
            return self.load_configuration(
                config_name, [*outranked, *overrides], run_mode, from_shell
            )
        missing = keys.missing_values(job_of(config, resolve=False), typed, self._recorded)
        with open_dict(config):
            for key, value in missing.items():
                group, _, name = key.rpartition(".")
                (config[group] if group else config)[name] = value
        return config


def _outranked_choices(config: DictConfig, typed: list[str]) -> list[str]:
    """Hydra lets the task's choice for a group beat a model's. The more specific should win."""
    chosen = keys.chosen(job_of(config, resolve=False))
    task, picked = chosen.pop("task"), config.hydra.runtime.choices
    return [
        f"{group}={name}"
        for entry in chosen.values()
        for group, name in entry.defaults.items()
        if group in GROUPS and group not in typed
        if name != picked.get(group) == task.defaults.get(group)
    ]


def job_of(config: DictConfig, *, resolve: bool) -> keys.Config:
    """The config as plain values, without Hydra's own section."""
    job: keys.Config = {}
    for key in config.keys() - {"hydra"}:
        node = config._get_node(key)
        if OmegaConf.is_config(node):
            job[str(key)] = OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve)
        else:
            job[str(key)] = config[key] if resolve else cast(Any, node)._value()
    return dict(sorted(job.items()))
