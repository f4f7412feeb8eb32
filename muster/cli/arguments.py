"""The flags of each command."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from muster.config.compose import Composer, is_run
from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.registry import plugins
from muster.runs.folder import RunFolder

log = logging.getLogger("muster")


class Parser(argparse.ArgumentParser):
    """Takes flags and overrides in any order, and reports mistakes as Muster does."""

    def __init__(self, command: str = "", description: str = "", **options: Any) -> None:
        super().__init__(
            prog=f"muster {command}".strip(), description=description, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = suggest(flag, self._option_string_actions)
            if flag.startswith("-") and not hint:
                hint = f" Settings take no dashes: {flag.lstrip('-')}=VALUE."
            raise ConfigError(f"{unknown[0]}: {self.prog} has no such argument.{hint}")
        return arguments

    def add_plugins(self) -> None:
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="FILE_OR_MODULE",
            help="import your own components; may be repeated",
        )

    def add_config_sources(self) -> None:
        self.add_plugins()
        self.add_argument("--config-dir", "-cd", metavar="DIR", help="your presets and recipes")
        self.add_argument(
            "--config-path",
            "-cp",
            metavar="DIR",
            help="start from DIR/config.yaml, such as a run's",
        )
        self.add_argument("--config-name", "-cn", metavar="NAME", help="another primary config")

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="in Hydra's grammar")


def composer(arguments: argparse.Namespace) -> Composer:
    """Loads the plug-ins, and sets Hydra up, as the flags of `add_config_sources` ask."""
    plugins.load(arguments.plugin)
    if arguments.config_path and is_run(arguments.config_path):
        load_plugins_of(RunFolder.open(arguments.config_path), arguments.plugin)
    return Composer(arguments.config_dir, arguments.config_path, arguments.config_name)


def load_plugins_of(folder: RunFolder, named: list[str]) -> None:
    """Loads the plug-ins of a run's latest launch."""
    environment = folder.environment()
    load_recorded_plugins([environment, *environment["resumes"]][-1]["plugins"], named)


def load_recorded_plugins(recorded: list[str], named: list[str]) -> None:
    """Loads the plug-ins that are named, and the recorded ones that they do not replace."""
    replaced = {os.path.basename(plugin) for plugin in named}
    wanted = [plugin for plugin in recorded if os.path.basename(plugin) not in replaced]
    plugins.load(named)
    loaded = {os.path.basename(plugin) for plugin in plugins.in_use()}
    for plugin in (plugin for plugin in wanted if os.path.basename(plugin) not in loaded):
        log.info("Importing the recorded plug-in %s.", plugin)
        try:
            plugins.load([plugin])
        except ConfigError as error:
            raise ConfigError(
                f"{error}\n  The run used it. Say where it is with --plugin."
            ) from None


def origin(argv: Sequence[str], **more: Any) -> dict[str, Any]:
    """What environment.json records of how a run was launched."""
    return {"program": sys.argv[0], "command": list(argv), "plugins": plugins.in_use(), **more}
