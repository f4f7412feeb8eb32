"""`muster resume RUN`."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from muster.cli import arguments
from muster.cli.commands import train
from muster.config.compose import Composer
from muster.config.run_config import RunConfig
from muster.contracts import ConfigError, DataError
from muster.runs.folder import SWEEP_FILE, RunFolder
from muster.runs.query import references


def command(argv: list[str]) -> int:
    args = make_parser(
        "resume", "Continues a run or a sweep. trainer.steps=N or search.trials=N extends it."
    ).read(argv)
    args.run = references.resolve(args.run)
    if os.path.isfile(os.path.join(args.run, SWEEP_FILE)):
        from muster.cli.commands import sweep

        return sweep.resume(Path(os.path.abspath(args.run)), args)
    if os.path.isfile(os.path.join(args.run, "000", "environment.json")):
        raise DataError(
            f"{args.run} holds trials, but its {SWEEP_FILE} is gone. Resume each alone."
        )
    folder = RunFolder.open(args.run)
    run_dir = args.run if "://" in args.run else str(folder.path)
    config = dataclasses.replace(compose_recorded(folder, args, compares=False), run_dir=run_dir)
    return train.exit_status(train.train(config, arguments.launch_record(["resume", *argv])))


def make_parser(command: str, description: str) -> arguments.Parser:
    """Returns a parser with the arguments that `compose_recorded` reads."""
    parser = arguments.Parser(command, description)
    parser.add_argument("run", metavar="RUN", help=arguments.RUN_HELP)
    parser.add_overrides()
    parser.add_plugins()
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="your presets")
    return parser


def compose_recorded(
    folder: RunFolder,
    args: argparse.Namespace,
    defaults: Sequence[str] = (),
    *,
    compares: bool = True,
) -> RunConfig:
    """Returns the run's config with the user's overrides, and `defaults` for untouched groups.

    Training itself `compares` the plug-ins with the recorded ones, so a resume need not.
    """
    arguments.load_run_plugins(folder, args.plugin, compares=compares)
    keys = {line.partition("=")[0].lstrip("+") for line in args.overrides}
    if "run_dir" in keys:
        raise ConfigError("run_dir: a run stays in its folder. Move or copy the folder instead.")
    if "reuse" in keys:
        raise ConfigError("reuse: this is for training and for `muster export`.")
    groups = {key.partition(".")[0] for key in keys}
    lines = [line for line in defaults if line.partition("=")[0] not in groups] + args.overrides
    return Composer(args.config_dir, recorded=folder.config()).compose(lines).run
