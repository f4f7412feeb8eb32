"""The arguments that `muster predict`, `muster export` and `muster.load` share."""

from __future__ import annotations

import os
from collections.abc import Sequence

from muster.cli import arguments
from muster.contracts import ConfigError
from muster.runs.folder import SWEEP_FILE, RunFolder
from muster.runs.query import references


def make_parser(command: str, description: str) -> arguments.Parser:
    parser = arguments.Parser(command, description)
    parser.add_argument("run", metavar="RUN", help=arguments.RUN_HELP)
    parser.add_checkpoint()
    parser.add_argument("--task", metavar="NAME", help="which task of a multitask run")
    add_threshold(parser, "keep only the classes or objects that reach this score")
    parser.add_plugins()
    return parser


def add_threshold(parser: arguments.Parser, purpose: str) -> None:
    choices = "a number, f1, precision:P or recall:R, with class_ before a name for one by class"
    parser.add_argument("--threshold", metavar="GOAL", help=f"{purpose}: {choices}")


def open_run(run: str, plugins: Sequence[str]) -> RunFolder:
    """Opens a run's folder, and loads its plug-ins."""
    if os.path.isfile(os.path.join(run, SWEEP_FILE)):
        raise ConfigError(f"{run} is a sweep. Name a trial, such as {run}/000, or best:{run}.")
    folder = references.open_run(run)
    arguments.load_run_plugins(folder, list(plugins))
    return folder
