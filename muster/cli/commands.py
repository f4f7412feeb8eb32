"""Picks the command. A first word without `=` names one; otherwise Muster trains."""

from __future__ import annotations

import importlib
import os
import sys
from typing import NoReturn

from muster.contracts import ConfigError
from muster.contracts.collector import in_bulk
from muster.contracts.errors import suggest
from muster.engine import cluster

# Each command's module is imported only when it is used.
COMMANDS = {
    "list": ("listing.command", "[GROUP [ENTRY]]", "show the groups, or an entry's settings"),
    "resume": ("recorded.resume", "RUN [KEY=VALUE ...]", "go on with a run, or extend it"),
    "evaluate": ("recorded.evaluate", "RUN [KEY=VALUE ...]", "score a run's checkpoint"),
    "inspect": ("inspection.command", "[KEY=VALUE ...]", "check the data before training"),
    "predict": ("predict.command", "RUN FILES ...", "apply a run's model to files"),
    "export": ("export.command", "RUN", "write a SavedModel or a LiteRT file"),
    "runs": ("runs.command", "[PATH ...]", "list, compare and tag runs"),
    "report": ("report.command", "[PATH ...]", "write one HTML page about runs"),
}


def dispatch(argv: list[str]) -> int:
    """Runs the command, and returns the exit status."""
    target = "training.command"
    if argv and "=" not in argv[0] and not argv[0].startswith(("-", "~")):
        word, *argv = argv
        if word not in COMMANDS:
            raise ConfigError(
                f"There is no command {word!r}.{suggest(word, COMMANDS)}\n"
                f"  Commands: {', '.join(COMMANDS)}. To train, give settings: task=detection"
            )
        target = COMMANDS[word][0]
    module, function = target.split(".")
    with in_bulk():
        command = getattr(importlib.import_module(f"muster.cli.{module}"), function)
    status: int = command(argv)
    return status


def leave(status: int) -> NoReturn:
    """Ends the process."""
    if status and cluster.joined():
        # TensorFlow's shutdown would wait for workers that may be gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
