"""Resolves `best:SWEEP` and `tag:NAME`, which can stand wherever a run's folder can."""

from __future__ import annotations

import logging
import os

from muster.contracts import ConfigError
from muster.contracts.errors import suggest, truncate_list
from muster.runs import storage
from muster.runs.folder import SWEEP_FILE, RunFolder
from muster.runs.query import index
from muster.runs.query.summary import RunSummary, SweepSummary, read_sweep

BEST, TAG = "best:", "tag:"

log = logging.getLogger("muster")


def is_reference(text: str) -> bool:
    """A folder whose name happens to start like one is still that folder."""
    return text.startswith((BEST, TAG)) and not os.path.exists(text)


def open_run(text: str) -> RunFolder:
    """Opens the run that a path or a reference names."""
    return RunFolder.open(resolve(text))


def resolve(text: str) -> str:
    """Returns the folder of a reference's one run, and any other text as it is."""
    if not is_reference(text):
        return text
    if text.startswith(BEST):
        path = find_best_trials(text)[0]
    elif len(paths := [run.path for run in find_tagged(text)]) > 1:
        raise ConfigError(
            f"{text}: {len(paths)} runs have this tag: {truncate_list(paths)}. Name one by its "
            "folder, or remove the others' tag with `muster runs RUN --untag`."
        )
    else:
        path = paths[0]
    log.info("%s is %s.", text, path)
    return path


def resolve_all(text: str) -> list[str]:
    """Returns the folders of all the runs of a reference, and any other text as it is."""
    if not is_reference(text):
        return [text]
    return find_best_trials(text) if text.startswith(BEST) else [x.path for x in find_tagged(text)]


def find_tagged(reference: str, paths: list[str] | None = None) -> list[RunSummary]:
    """Returns the runs of `tag:NAME`, by default among those under runs/ and sweeps/."""
    tag, runs = reference.removeprefix(TAG), index.find_runs(paths or [])
    if tagged := [run for run in runs if tag in run.tags]:
        return tagged
    hint = suggest(tag, sorted({tag for run in runs for tag in run.tags}), TAG)
    searched = " or ".join(paths or index.DEFAULT_PATHS)
    raise ConfigError(f"{reference}: no run in {searched} has this tag.{hint}")


def find_best_trials(reference: str) -> list[str]:
    """Returns the folders of the winning config's trials in `best:SWEEP`, the best first."""
    sweep = _open_sweep(reference)
    if sweep.objectives:
        front = truncate_list(f"{number:03d}" for number in sweep.pareto_front)
        raise ConfigError(
            f"{reference}: this search has several objectives. Name one of the trials on its "
            f"Pareto front: {front}."
        )
    if not sweep.best_trials:
        raise ConfigError(
            f"{reference}: no trial is the best, since no config has completed all of its runs, or "
            f"they were scored in different ways. See `muster runs {sweep.path}`."
        )
    if sweep.status != "completed":
        log.warning("%s: the sweep is %s, so its best may yet change.", reference, sweep.status)
    return [os.path.join(sweep.path, f"{number:03d}") for number in sweep.best_trials]


def _open_sweep(reference: str) -> SweepSummary:
    name = os.path.expanduser(reference.removeprefix(BEST))
    for path in (name, os.path.join("sweeps", name)) if name else ():
        if storage.exists(storage.to_path(path) / SWEEP_FILE):
            return read_sweep(path.rstrip("/"))
    raise ConfigError(f"{reference}: name a sweep's folder, which holds a {SWEEP_FILE}.")
