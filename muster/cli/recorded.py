"""Commands on a run that exists: `resume` and `evaluate`."""

from __future__ import annotations

import argparse
import logging
import os
from typing import Any

from muster.cli import arguments, terminal, training
from muster.config.compose import Composer
from muster.contracts import ConfigError
from muster.registry import plugins
from muster.runs.files import to_json
from muster.runs.folder import RunFolder

log = logging.getLogger("muster")


def resume(argv: list[str]) -> int:
    """`muster resume RUN`."""
    parser = _parser(
        "resume", "Goes on from the newest whole checkpoint. trainer.steps=N extends the run."
    )
    given = parser.read(argv)
    folder = RunFolder.open(given.run)
    config = _config(folder, given, [])
    origin = arguments.origin(["resume", *argv])
    return training.exit_status(training.train(config | {"run_dir": str(folder.place)}, origin))


def evaluate(argv: list[str]) -> int:
    """`muster evaluate RUN`."""
    parser = _parser("evaluate", "Scores a checkpoint. data.path=DIR scores it on other data.")
    parser.add_argument("--checkpoint", choices=("best", "last"), default="best")
    parser.add_argument("--split", help="train, validation (the default) or test")
    parser.add_argument("--json", action="store_true", help="print only the outcome, as JSON")
    given = parser.read(argv)
    folder = RunFolder.open(given.run)
    config = _config(folder, given, ["strategy=auto"])
    from muster.engine import score

    with terminal.Display(quiet=given.json) as display:
        outcome = score.evaluate(folder, config, given.split, given.checkpoint, display)
    if given.json:
        print(to_json(outcome, indent=1).decode(), end="")
    else:
        terminal.show_figures(outcome["metrics"])
        if "saved_in" in outcome:
            terminal.say(f"saved in {outcome['saved_in']}")
    return 0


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


def _parser(name: str, description: str) -> arguments.Parser:
    parser = arguments.Parser(name, description)
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_plugins()
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="your presets")
    return parser


def _config(folder: RunFolder, given: argparse.Namespace, defaults: list[str]) -> dict[str, Any]:
    """The run's own config, with the overrides."""
    environment = folder.environment()
    load_recorded_plugins([environment, *environment["resumes"]][-1]["plugins"], given.plugin)
    recorded = folder.config()
    keys = {line.partition("=")[0].lstrip("+") for line in given.overrides}
    if "run_dir" in keys:
        raise ConfigError("run_dir: a run stays in its folder. Move or copy the folder instead.")
    groups = {key.partition(".")[0] for key in keys}
    lines = [line for line in defaults if line.partition("=")[0] not in groups] + given.overrides
    return Composer(given.config_dir, recorded=recorded).compose(lines).config
