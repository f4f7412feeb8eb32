"""Describes a run's parents: the runs that it starts from, learns from or copies a design of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from muster.config.run_config import RunConfig
from muster.contracts import DataError
from muster.runs import checkpoints, storage
from muster.runs.folder import RunFolder

Parent = dict[str, Any]
"""An item of `parents` in environment.json."""


def describe_named(config: RunConfig) -> list[Parent]:
    """Returns the parents that the settings name. A file outside any run is none."""
    found = []
    for key, (folder, reference) in config.named_runs.items():
        if parent := _describe(folder):
            found.append({"key": key, "reference": reference, **parent})
    return found


def describe_loaded(loaded: Mapping[str, str], named: Sequence[Parent]) -> list[Parent]:
    """Returns the other runs that components have opened with `muster.load`."""
    known = {parent["weights_sha256"] for parent in named}
    return [
        {"key": None, "reference": None, **find_weights(folder, sha)}
        for folder, sha in loaded.items()
        if sha not in known
    ]


def find_weights(folder: str, sha256: str) -> Parent:
    """Describes the run's best or last weights if they have this hash, and else no weights."""
    candidates = (_describe(folder, which) for which in ("best", "last"))
    return next((x for x in candidates if x.get("weights_sha256") == sha256), {})


def _describe(location: str, which: str = "best") -> Parent:
    path = storage.to_path(location)
    is_file = path.is_file()
    is_checkpoint = not is_file and storage.exists(path / checkpoints.MARKER)
    run = RunFolder(path.parent.parent if is_checkpoint else path.parent if is_file else path)
    parent: Parent = {"run": str(run.path), "launch_id": None, "step": None, "weights_sha256": None}
    with suppress(DataError):
        parent["launch_id"] = run.launch_id()
    if not (is_checkpoint or parent["launch_id"]):
        return {}
    with suppress(DataError):
        if is_checkpoint:
            checkpoint = checkpoints.load(path, with_state=False)
        else:
            checkpoint = checkpoints.load_best_or_last(run.checkpoints, which, with_state=False)
        parent["step"] = checkpoint.progress["step"]
        parent["weights_sha256"] = checkpoints.hash_arrays(checkpoint.weights)
    return parent if parent["launch_id"] else parent | {"run": location}
