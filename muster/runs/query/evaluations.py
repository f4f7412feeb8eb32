"""Finds the results that `muster evaluate` has saved for a run's best checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from muster.contracts import DataError
from muster.runs import settings, storage
from muster.runs.folder import convert, read_versioned_json
from muster.runs.storage import AnyPath

if TYPE_CHECKING:
    from muster.runs.query.summary import RunSummary

FOLDER = "evaluations"

_SCORING_KEY = re.compile(r"(tasks\.[^.]+\.)?(task(\.|$)|eval_batches$)")
_DATA_KEY = re.compile(r"(tasks\.[^.]+\.)?data(\.|$)")
_SPLIT_KEYS = ("data.group", "data.folds", "data.fold")  # The first release has none of them.


class SavedEvaluation(NamedTuple):
    """One folder in `evaluations/`.

    Attributes:
        is_on_own_data: Whether it read the data that the run was trained with, split the same way.
        settings: Its config, by command-line key.
        trained_on: How many of its examples the run has trained on, if that is known.
    """

    folder: AnyPath
    metrics: dict[str, Any]
    fingerprint: str
    is_on_own_data: bool
    settings: dict[str, Any]
    trained_on: int | None
    time: str


class _Result(msgspec.Struct):
    metrics: dict[str, Any]
    data_fingerprint: str
    config: dict[str, Any]
    trained_on: int | None = None
    time: str = ""


def list_matching(run: RunSummary, split: str) -> list[SavedEvaluation]:
    """Returns those of the best checkpoint that changed no setting of the task, newest first."""
    return sorted(_read_matching(run, split), key=lambda saved: saved.time, reverse=True)


def _read_matching(run: RunSummary, split: str) -> Iterator[SavedEvaluation]:
    root, names = run.folder.path / FOLDER, []
    with suppress(OSError):
        names = storage.list_names(root)
    for name in (name for name in names if name.startswith(f"{split}-step-{run.best_step}-")):
        try:
            path = root / name / "result.json"
            result = convert(read_versioned_json(path), _Result, path)
            used = settings.flatten_config(result.config)
        except (DataError, AttributeError):
            continue
        before = dict.fromkeys(_SPLIT_KEYS) | run.settings
        changed = [key for key, value in used.items() if before.get(key, value) != value]
        if not any(map(_SCORING_KEY.match, changed)):
            is_multitask = "tasks" in result.config  # Its fingerprint is of another kind.
            changed = [x for x in changed if _DATA_KEY.match(x) and x != "data.path"]
            is_own = not changed and (is_multitask or result.data_fingerprint == run.fingerprint)
            yield SavedEvaluation(
                *(root / name, result.metrics, result.data_fingerprint, is_own, used),
                *(result.trained_on, result.time),
            )
