"""Joins the predictions of a config's folds into one file."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path

from muster.runs import storage
from muster.runs.folder import PREDICTIONS_FILE
from muster.sweep.state import SweepState

FOLDER = "out_of_fold"


def gather(state: SweepState) -> None:
    """Writes a file for each config and seed whose folds have all completed."""
    folds = state.header["first_config"]["data"].get("folds")
    by_config: dict[str, dict[int, Path]] = defaultdict(dict)
    for trial in state.with_status("completed"):
        file = state.path / trial.folder / PREDICTIONS_FILE
        if "data.fold" in trial.params and file.exists():
            others = {key: value for key, value in trial.params.items() if key != "data.fold"}
            by_config[json.dumps(others)][trial.params["data.fold"]] = file
    for by_fold in by_config.values():
        if len(files := list(by_fold.values())) == folds:
            path = state.path / FOLDER / f"{files[0].parent.name}.jsonl"
            storage.write_chunks(path, (file.read_bytes() for file in files))
