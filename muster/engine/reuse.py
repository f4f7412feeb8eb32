"""Implements `reuse=true`: finds an earlier run with the same config, code, data and parents."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from muster.compat import remote
from muster.config.run_config import RunConfig
from muster.contracts import ConfigError
from muster.engine import parents, resume
from muster.engine.datasets import data_sources
from muster.engine.distribute.runtime import Runtime
from muster.engine.experiment import Experiment
from muster.engine.run_builder import RunBuilder
from muster.runs import environment, plugin_code, settings, storage, superseded
from muster.runs.folder import RunFolder
from muster.runs.query import index
from muster.runs.query.summary import RunSummary, read_run

log = logging.getLogger("muster")


class Lookup(NamedTuple):
    """What a run is to do.

    Attributes:
        config: Its `run_dir` is that of a run to resume, if there is one.
        experiment: The data, which need not be read again.
        result: That of a completed run, if there is nothing to train.
    """

    config: RunConfig
    experiment: Experiment
    result: dict[str, Any] | None


def compute_key(experiment: Experiment, named: Sequence[parents.Parent]) -> str:
    """Hashes all that decides a run's result, apart from the machine and the libraries."""
    config = settings.flatten_config(resume.resolve_auto(experiment, threads=0).config.to_dict())
    by_key = {parent["key"]: parent["weights_sha256"] for parent in named if parent["key"]}
    for key, value in config.items():
        if isinstance(value, str) and (os.path.isabs(value) or remote.is_url(value)):
            is_data = "data" in key.split(".")[:3:2]  # The fingerprint covers those files.
            config[key] = by_key.get(key) or (value if is_data else _hash_file(value))
    code = [environment.hash_source(), sorted(plugin_code.hash_plugins().values(), key=str)]
    return storage.hash_json([config, code, resume.summarise_data(experiment), by_key])


def look_up(config: RunConfig, builder: RunBuilder) -> Lookup:
    """Finds the earlier run, and brings it to `run_dir` in place of any other run there."""
    if config.strategy.name == "multi_worker":
        raise ConfigError("reuse=true: strategy=multi_worker cannot do this. Use one run_dir.")
    experiment, key = _read(config, builder)
    target, found = config.run_dir, None
    is_taken = bool(target and RunFolder(storage.to_path(target)).has_history)
    if target and is_taken and _matches(target, key, config):
        found = target
    elif target and remote.is_url(target):
        if is_taken:
            raise ConfigError(
                f"{target} holds a run with other settings, code, data or parents, and a folder in "
                "a bucket cannot be renamed. Choose another run_dir."
            )
    else:
        earlier = builder.find_earlier_runs(_list_search_paths(target))
        found = _choose(earlier, key, config)
        if target:
            source = Path(found) if found else None
            found = superseded.replace(Path(target), source, is_taken=is_taken)
    if not found:
        return Lookup(config, experiment, None)
    run_dir = storage.absolute(found)
    config, result = dataclasses.replace(config, run_dir=run_dir), _read_result(run_dir)
    is_done = result["status"] == "completed"
    action = "Reusing" if is_done else "Continuing"
    log.info("%s %s, which has the same config, code, data and parents.", action, run_dir)
    return Lookup(config, experiment, result | {"reused": True} if is_done else None)


def is_up_to_date(folder: str, config: RunConfig, builder: RunBuilder) -> bool:
    return _matches(folder, _read(config, builder)[1], config)


def _read(config: RunConfig, builder: RunBuilder) -> tuple[Experiment, str]:
    is_built_in = data_sources.are_built_in(config)
    with nullcontext() if is_built_in else Runtime.create(config).activate():
        experiment = builder.load_experiment(dataclasses.replace(config, run_dir=None))
    return experiment, compute_key(experiment, parents.describe_named(config))


def _read_result(run_dir: str) -> dict[str, Any]:
    return RunFolder(storage.to_path(run_dir)).result() | {"run_dir": run_dir}


def _list_search_paths(target: str | None) -> list[str]:
    """A trial also looks in the sweeps that its own has superseded."""
    places = [Path(target), Path(target).parent] if target else []
    renamed = [str(path) for place in places for path in superseded.list_earlier(place)]
    return [*renamed, *filter(os.path.isdir, index.DEFAULT_PATHS)]


def _choose(runs: Sequence[RunSummary], key: str, config: RunConfig) -> str | None:
    """Prefers a completed run, and then the one that has got furthest."""
    same = [run for run in runs if run.reuse_key == key and run.status != "running"]
    same.sort(key=lambda run: (run.status != "completed", -(run.step or 0)))
    return next((run.path for run in same if _matches(run.path, key, config)), None)


def _matches(path: str, key: str, config: RunConfig) -> bool:
    run = read_run(path, ["result.json"])
    if run.reuse_key != key or run.status == "damaged":
        return False
    if config.threads not in ("auto", run.settings.get("threads")):
        return False
    if run.status == "completed" and not storage.list_names(run.folder.checkpoints):
        return False
    # No setting names the runs that a plug-in has opened, so the key cannot cover them.
    opened = [parent for parent in run.parents if not parent.key]
    return all(parents.find_weights(x.run, str(x.weights_sha256)) for x in opened)


def _hash_file(path: str) -> str:
    if not os.path.isfile(path):
        return path
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
