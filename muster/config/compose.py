"""Composes a config from overrides, presets and recipes."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from muster.compat.gc_pause import gc_paused
from muster.compat.hydra_internals import Hydra, create_config_search_path, is_basic_launcher
from muster.config import loader, multitask, overrides, unused
from muster.config.run_config import RunConfig, SweepConfig
from muster.config.validate import validate
from muster.config.yaml_files import find_package_line, read_config_text
from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.registry import entries, keys
from muster.runs.folder import RunFolder
from muster.runs.query import references

BUILT_IN = Path(__file__).parents[1] / "conf"
_GLOBAL_PACKAGE = re.compile(r"#\s*@package\s+_global_")

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Composed:
    """The result of composing a config.

    Attributes:
        run: The run's validated config.
        choices: The option (entry, preset or recipe) that was chosen in each group.
        sweep: The `search` section and `sweep_dir`, which are not part of a run's config.
        hydra: The whole config as Hydra composed it, which a launcher needs.
    """

    run: RunConfig
    choices: Mapping[str, str]
    sweep: SweepConfig
    hydra: DictConfig

    @property
    def config(self) -> keys.Config:
        """The run's config in plain values, as config.yaml stores it."""
        return self.run.to_dict()

    @property
    def has_launcher_plugin(self) -> bool:
        return not is_basic_launcher(self.hydra.hydra.launcher)


class SeveralFoldsError(ConfigError):
    """`data.folds` is set without `data.fold`, which only a sweep can run."""


class Composer:
    """Composes configs with Hydra, from Muster's groups and the user's config folders.

    It does not touch Hydra's global instance, so it can be used inside another Hydra app.

    Args:
        config_dir: A folder of the user's presets and recipes.
        config_path: A folder whose primary config replaces Muster's.
        config_name: The name of the primary config.
        recorded: The config of an earlier run, which then supplies every default.
        needs_data: Whether that run's data must still exist.
    """

    def __init__(
        self,
        config_dir: str | None = None,
        config_path: str | None = None,
        config_name: str | None = None,
        recorded: Mapping[str, Any] | None = None,
        needs_data: bool = True,
    ) -> None:
        if version.getbase() is None:
            version.setbase("1.3")
        loader.store_entries()
        self.name = config_name or "config"
        if config_path and not config_name and is_run_folder(config_path):
            # The run's values become defaults, so they can be overridden by group or by key.
            recorded, config_path = RunFolder.open(config_path).config(), None
        self._recorded, self._config_dir, self._needs_data = recorded, config_dir, needs_data
        self._resolve = cache(references.resolve)  # All trials of a sweep get the same run.
        self.folders = [BUILT_IN]
        search_path = create_config_search_path(f"file://{BUILT_IN}")
        sources = [("--config-path", config_path, "main"), ("--config-dir", config_dir, "schema")]
        for flag, location, provider in sources:
            if location is not None:
                folder = Path(location).expanduser().absolute()
                if not folder.is_dir():
                    raise ConfigError(f"{flag} {location}: there is no folder {folder}.")
                self.folders.append(folder)
                search_path.prepend(flag, f"file://{folder}", SearchPathQuery(provider=provider))
        if config_path and not (self.folders[1] / self.name).with_suffix(".yaml").is_file():
            raise ConfigError(f"--config-path {config_path}: there is no {self.name}.yaml in it.")
        if config_dir and not config_name and (self.folders[-1] / "config.yaml").exists():
            log.warning(
                "%s is not read: --config-dir adds presets and recipes. To start from that "
                "file, use --config-path.",
                self.folders[-1] / "config.yaml",
            )
        replaced = {}
        for folder, group in product(self.folders[1:], keys.CHOICES):
            for file in (folder / group).glob("*.yaml"):
                self._check_unique(group, file.stem)
                replaced[BUILT_IN / group / file.name] = file
        self.hydra = Hydra("muster", loader.Loader(search_path, recorded, replaced))

    def options(self, group: str) -> list[str]:
        """Returns the names of a group's entries and presets."""
        return sorted(self.hydra.config_loader.get_group_options(group))

    def presets(self, group: str) -> dict[str, Path]:
        """Returns a group's YAML files, by option name."""
        files = (path for folder in self.folders for path in (folder / group).glob("*.yaml"))
        return {path.stem: path for path in sorted(files, key=lambda path: path.stem)}

    @gc_paused()
    def compose(self, lines: Sequence[str], *, sweeping: bool = False) -> Composed:
        """Composes and validates the config of one run, alone or as a trial of a sweep."""
        config = self.load([overrides.parse_override(line) for line in lines], RunMode.RUN)
        with translate_hydra_errors(self), _hydra_resolver(config):
            resolved = loader.to_plain_dict(config, resolve=True)
        picked = config.hydra.runtime.choices
        choices = {g: picked[g] for g in keys.CHOICES if g != "search" and picked.get(g)}
        tasks = resolved.pop("tasks", None)
        run, sweep = validate(
            resolved, self._recorded, needs_data=self._needs_data, resolve=self._resolve
        )
        if not sweeping and run.open_folds:
            raise SeveralFoldsError(
                f"data.folds={run.open_folds} is several runs. Choose one with data.fold=0, or "
                "train them all with the `muster` command or muster.run_sweep."
            )
        if not sweeping and (changed := unused.changed_sweep_keys(sweep, config)):
            raise ConfigError(f"{changed[0].removesuffix('.name')} is for sweeps: add --multirun.")
        run = multitask.add_subtasks(run, tasks, lines, self._recorded, self._compose_subtask)
        return Composed(run, choices, sweep, config)

    def _compose_subtask(
        self, lines: Sequence[str], recorded: Mapping[str, Any] | None
    ) -> RunConfig:
        composer = Composer(self._config_dir, recorded=recorded, needs_data=self._needs_data)
        composer._resolve = self._resolve
        return composer.compose(lines, sweeping=True).run

    def load(self, parsed: Sequence[Override], mode: RunMode) -> DictConfig:
        """Returns the whole config as Hydra composes it, before validation."""
        parsed = [one for one in parsed if not multitask.is_subtask_override(one.input_line or "")]
        for override in parsed:
            self._check_override(override)
        lines = overrides.to_hydra_lines(parsed)
        if self._recorded:
            unchanged = self._recorded.keys() - {override.key_or_group for override in parsed}
            kept = [group for group in entries.RUN_GROUPS if group in unchanged]
            lines = [f"{g}={entries.find(g, self._recorded[g]['name']).name}" for g in kept] + lines
        with translate_hydra_errors(self):
            config = self.hydra.config_loader.load_configuration(self.name, lines, mode)
        if len(self.folders) > 1:
            unused.check_hydra_section(self._default_hydra, OmegaConf.to_container(config.hydra))
        return config

    def _check_override(self, override: Override) -> None:
        key, line = override.key_or_group, override.input_line
        if key in keys.CHOICES and not (override.is_sweep_override() or override.is_delete()):
            name, options = str(override.value()), self.options(key)
            folder, _, stem = name.rpartition("/")
            if name not in options and not (folder and stem in self.options(f"{key}/{folder}")):
                raise ConfigError(
                    f"{line}: there is no {key} {name!r}.{suggest(name, options, f'{key}=')}\n"
                    f"  Choices: {', '.join(options) or 'none'}"
                )
            recipe = self.presets(key).get(name) if key == "experiment" else None
            if recipe and not _GLOBAL_PACKAGE.match(find_package_line(read_config_text(recipe))):
                raise ConfigError(f"{recipe}: a recipe must begin with `# @package _global_`.")
        group = key.removesuffix(".name")
        if group != key and group in entries.GROUPS:
            raise ConfigError(f"{line}: choose an entry with {group}=NAME.")
        if override.is_hydra_override():
            unused.check_hydra_override(override)

    @cached_property
    def _default_hydra(self) -> Any:
        config = self.hydra.config_loader.load_configuration(None, [], RunMode.RUN)
        return OmegaConf.to_container(config.hydra)

    def _check_unique(self, group: str, name: str) -> None:
        """Rejects two options with the same name, of which Hydra would silently take the first."""
        gives_way = entries.is_replaceable(group, name)
        files = [folder / group / f"{name}.yaml" for folder in self.folders[gives_way:]]
        locations = [os.path.realpath(file) for file in files if file.exists()]
        entry = entries.of_kind(group).get(name) if group in entries.GROUPS else None
        if entry and not (gives_way and entry.is_built_in):
            locations.append(entry.location)
        if len(set(locations)) > 1:
            raise ConfigError(
                f"{group}={name} is defined twice. Rename your file.\n  " + "\n  ".join(locations)
            )


def is_run_folder(folder: str) -> bool:
    return "://" in folder or (Path(folder).expanduser() / "environment.json").is_file()


@contextmanager
def _hydra_resolver(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:...}` resolve against this config."""
    previous = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = previous


@contextmanager
def translate_hydra_errors(composer: Composer) -> Iterator[None]:
    """Translates the errors of Hydra, OmegaConf and YAML into ConfigError."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if (inner := group.removeprefix("experiment/")) != group and inner in keys.CHOICES:
            raise ConfigError(
                f"In a recipe's defaults, write `- override /{inner}: {name}`."
            ) from None
        options = composer.options(group)
        raise ConfigError(
            f"{str(error).splitlines()[0]}.{suggest(name, options)}\n"
            f"  Choices: {', '.join(options) or 'none'}"
        ) from None
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} is required.") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    except (HydraException, yaml.YAMLError, ValueError) as error:
        cause = f"\n  {error.__cause__}" if error.__cause__ else ""
        raise ConfigError(f"{error}{cause}".strip()) from None
