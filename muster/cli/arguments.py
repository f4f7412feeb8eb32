"""Parses the flags that commands share, and loads the plug-ins that they name."""

from __future__ import annotations

import argparse
import logging
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from muster.cli.project import find_project
from muster.compat.gc_pause import gc_paused
from muster.contracts import ConfigError
from muster.contracts.errors import suggest, truncate_list
from muster.registry import keys, plugins
from muster.runs import plugin_code, settings, trust
from muster.runs.folder import RunFolder
from muster.runs.query import references
from muster.runs.storage import AnyPath

if TYPE_CHECKING:
    from muster.config.compose import Composer

log = logging.getLogger("muster")


_MODEL_GARDEN_FLAGS = {
    "config_file": "task.config=FILE",
    "params_override": "task.params.KEY=VALUE",
    "model_dir": "run_dir=DIR, or task.model_dir=DIR to continue its run",
}
RUN_HELP = "a run folder, best:SWEEP or tag:NAME"
DESCRIBE = "\0describe"
"""Given only this argument, which no shell can pass, a command raises `ParserFound`."""


class ParserFound(Exception):  # noqa: N818 (it is no error)
    def __init__(self, parser: Parser) -> None:
        self.parser = parser


class Parser(argparse.ArgumentParser):
    """Accepts flags and overrides in any order, and raises ConfigError for a mistake."""

    def __init__(self, command: str = "", description: str = "", **options: Any) -> None:
        prog = f"muster {command}".strip()
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses the arguments, and adds those of the current folder's project."""
        if argv == [DESCRIBE]:
            raise ParserFound(self)
        arguments, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            word, flags = flag.lstrip("-"), [x[2:] for x in self.flags() if x.startswith("--")]
            hint = suggest(word, flags, "--")
            if word in _MODEL_GARDEN_FLAGS:
                hint = f" For Model Garden's flag, use task=garden {_MODEL_GARDEN_FLAGS[word]}."
            is_setting = (
                "." in word or word in (*keys.CHOICES, *keys.TOP_LEVEL) or "=" in unknown[0]
            )
            if flag.startswith("-") and not hint:
                hint = (
                    f" Settings take no dashes: {word}=VALUE."
                    if is_setting
                    else f" See `{self.prog} --help`."
                )
            raise ConfigError(f"{unknown[0]}: {self.prog} has no such argument.{hint}")
        if hasattr(arguments, "plugin"):
            project = find_project()
            named = {os.path.basename(plugin.rstrip("/")) for plugin in arguments.plugin}
            others = [
                x
                for x in project.plugins
                if os.path.basename(x) not in named or x in arguments.plugin
            ]
            arguments.plugin = [*others, *arguments.plugin]
            if getattr(arguments, "config_dir", "") is None:
                arguments.config_dir = project.config_dir
        return arguments

    def add_repeatable(self, flag: str, metavar: str, help: str) -> None:
        self.add_argument(flag, action="append", default=[], metavar=metavar, help=help)

    def flags(self) -> Mapping[str, argparse.Action]:
        return self._option_string_actions

    def add_checkpoint(self) -> None:
        text = "which weights to use"
        self.add_argument("--checkpoint", choices=("best", "last"), default="best", help=text)

    def add_force(self) -> None:
        text = "write over files that Muster did not write"
        self.add_argument("--force", action="store_true", help=text)

    def add_plugins(self) -> None:
        text = "import your own components; may be repeated"
        self.add_repeatable("--plugin", "FILE_OR_MODULE", text)

    def add_config_sources(self) -> None:
        self.add_plugins()
        self.add_argument("--config-dir", "-cd", metavar="DIR", help="your presets and recipes")
        text = "start from DIR/config.yaml, or from a run folder"
        self.add_argument("--config-path", "-cp", metavar="DIR", help=text)
        self.add_argument("--config-name", "-cn", metavar="NAME", help="another primary config")

    def add_overrides(self) -> None:
        text = "config overrides"
        self.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=text)


def parse_run_arguments(
    argv: Sequence[str], program: str, *, with_force: bool = False
) -> argparse.Namespace:
    """Parses the overrides and config flags of one run, for a program that takes no others."""
    parser = Parser(add_help=False)
    parser.prog = program
    parser.add_config_sources()
    parser.add_overrides()
    if with_force:
        parser.add_force()
    return parser.read(argv)


@gc_paused()
def make_composer(arguments: argparse.Namespace) -> Composer:
    """Loads the plug-ins, and returns a Composer for the flags of `add_config_sources`."""
    from muster.config.compose import Composer, is_run_folder  # Some commands never need Hydra.

    plugins.load(arguments.plugin)
    arguments.config_path = arguments.config_path and references.resolve(arguments.config_path)
    if arguments.config_path and is_run_folder(arguments.config_path):
        load_run_plugins(RunFolder.open(arguments.config_path), arguments.plugin)
    return Composer(arguments.config_dir, arguments.config_path, arguments.config_name)


def load_run_plugins(folder: RunFolder, requested: list[str], *, compares: bool = True) -> None:
    """Loads the requested plug-ins and those of a run's latest launch, and names any changes."""
    environment = folder.environment()
    load_recorded_plugins(folder.path, [environment, *environment["resumes"]][-1], requested)
    if compares:
        plugin_code.compare_with_run(folder)
    if edits := settings.list_edits(folder.path):
        log.warning(
            "%s has been edited since the run: %s.",
            folder.path / "config.yaml",
            truncate_list(edits),
        )


def load_recorded_plugins(root: AnyPath, launch: Mapping[str, Any], requested: list[str]) -> None:
    """Loads the requested plug-ins, and then the launch's others if its folder is trusted."""
    plugins.load(requested)
    loaded = {os.path.basename(plugin) for plugin in (*requested, *plugins.in_use())}
    missing = [plugin for plugin in launch["plugins"] if os.path.basename(plugin) not in loaded]
    if missing and not trust.is_signed(launch):
        log.warning(
            "This folder was made elsewhere, so its plug-ins are not imported. If you trust their "
            "code, add: %s%s",
            shlex.join(word for plugin in missing for word in ("--plugin", plugin)),
            plugin_code.describe_copies(root, launch, missing),
        )
        return
    for plugin in missing:
        log.info("Importing the recorded plug-in %s.", plugin)
        try:
            plugins.load([plugin])
        except ConfigError as error:
            raise ConfigError(
                f"{error}\n  The run used it. Say where it is with --plugin."
                + plugin_code.describe_copies(root, launch, [plugin])
            ) from None


def launch_record(argv: Sequence[str], **extra: Any) -> dict[str, Any]:
    """Returns the record of how a run was launched, for environment.json."""
    launch = {"program": sys.argv[0], "command": list(argv), "plugins": plugins.in_use(), **extra}
    return launch | {"seal": trust.sign_launch(launch | {"working_folder": os.getcwd()})}
