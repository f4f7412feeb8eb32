"""An experiment's keys and defaults, which are cached so that checking them needs no import."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from muster import MusterError
from muster.data.index_cache import CacheEntry, combined_stamp
from muster.tasks.garden.settings import catalogue

_INTROSPECTION = "muster.tasks.garden.runtime.introspection"

log = logging.getLogger("muster")


@dataclass(frozen=True)
class Schema:
    """All keys are dotted.

    Attributes:
        defaults: The value of each leaf, in use or not. A section that is null counts as one too.
        sections: The keys that have keys below them. Below an `open` one, any key is allowed. Of a
            `oneof`, only the branch that its `type` names is in use.
        config_classes: The name of the task's config class, and of its base classes.
        has_task: Whether a Task is registered for that class.
        has_own_optimizer: Whether that Task overrides `create_optimizer`.
    """

    experiment: str
    defaults: Mapping[str, Any]
    sections: Mapping[str, Literal["closed", "oneof", "open"]]
    config_classes: Sequence[str]
    has_task: bool
    has_own_optimizer: bool


def load_schema(experiment: str) -> Schema:
    catalogue.check_name(experiment)
    return _load(experiment)


@cache
def _load(experiment: str) -> Schema:
    if catalogue.REGISTRY in sys.modules:  # A plug-in may have added to the config classes.
        from muster.tasks.garden.runtime.introspection import describe

        return Schema(**describe(experiment))
    return Schema(**_describe_built_in()[experiment])


@cache
def _describe_built_in() -> Mapping[str, Any]:
    """Another process imports Model Garden, since a TPU must be set up before TensorFlow loads."""
    package = catalogue.find_package()
    folders = ("core", "modeling", "nlp", "vision")
    files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))
    own = Path(__file__).parents[1] / "runtime" / "introspection.py"
    entry = CacheEntry("garden", [str(package), own.read_text("utf-8")], combined_stamp(files))
    if cached := entry.load():
        return dict(cached[0])
    log.info("Reading Model Garden's experiments, which takes a while the first time.")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", _INTROSPECTION]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise MusterError(f"Model Garden, in {package}, cannot be imported: {reason}")
    described = dict(json.loads(done.stdout.splitlines()[-1]))
    entry.save(described, {})
    return described
