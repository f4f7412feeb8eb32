"""Scores an export that a run has written, for `muster evaluate --export`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster.config.compose import Composer
from muster.config.run_config import TaskName
from muster.contracts import ConfigError, DataError
from muster.engine.evaluate import load_split
from muster.inference import export_folder, scoring
from muster.inference.export import EXACT_RUNTIME, load_signature
from muster.inference.loading import InferenceConfig
from muster.inference.predictor import Predictor
from muster.registry.component import Component
from muster.runs import checkpoints
from muster.runs.folder import RunFolder, read_versioned_json

log = logging.getLogger("muster")


def evaluate_export(
    run: RunFolder, folder: Path, split: str | None, overrides: Sequence[str]
) -> dict[str, Any]:
    """The run supplies the data and the metrics, and the export its own task settings."""
    folder = folder.parent if folder.is_file() else folder
    record = _read_record(folder)
    recorded = run.config()
    task = _find_task(run, record, folder)
    section = f"tasks.{task}." if task else ""
    (recorded["tasks"][task] if task else recorded)["task"] = record["task"]
    lines = [line.lstrip("+").removeprefix(section) for line in overrides]
    if others := [line for line in lines if not line.startswith(("data.", "data="))]:
        raise ConfigError(f"{others[0]}: an export's settings are fixed. Only data.* can change.")
    fixed = ["strategy=one_device", "threads=auto", "trainer.loss_scale=dynamic", *EXACT_RUNTIME]
    config = Composer(recorded=recorded).compose([*fixed, *(section + x for x in lines)]).run
    bundle, split = load_split(run, task, config.tasks[task], split)

    settings = {**record.get("settings", {}), "name": record["kind"]}
    exporter = Component.from_dict("export_format", settings, "format.").build()
    predictor = Predictor(InferenceConfig(run, config, "best", task))
    last = checkpoints.load_best_or_last(run.checkpoints, "last", with_state=False).weights
    if record["weights_sha256"] not in (predictor.weights_sha256, checkpoints.hash_arrays(last)):
        log.warning("%s has other weights than this run's best or last checkpoint.", folder)
    if record.get("thresholds") and predictor.serving.finds_objects:
        log.info("The export drops detections below its threshold, which lowers AP and AR.")
    signatures = exporter.signatures(predictor.serving).items()
    calls = [(signature, load_signature(exporter, folder, name)) for name, signature in signatures]
    score = scoring.score(predictor, bundle, "The export", calls)
    return {
        "export": str(folder.absolute()),
        "kind": record["kind"],
        "step": record["step"],
        "split": split,
        "examples": score.examples,
        "metrics": score.metrics,
        "bytes": export_folder.measure_size(folder),
        "latency_ms": score.latency_ms,
        "weights_sha256": record["weights_sha256"],
    }


def _read_record(folder: Path) -> dict[str, Any]:
    if not (path := folder / export_folder.MARKER).is_file():
        inner = sorted(str(x.parent) for x in folder.glob(f"*/{export_folder.MARKER}"))
        hint = f" Name one such as {inner[-1]}." if inner else ""
        raise ConfigError(f"--export {folder}: `muster export` did not write this.{hint}")
    record = read_versioned_json(path)
    if missing := {"kind", "task", "step", "weights_sha256", "classes"} - record.keys():
        raise DataError(f"{path} is damaged: it has no {min(missing)!r}.")
    return record


def _find_task(run: RunFolder, record: dict[str, Any], folder: Path) -> TaskName:
    recorded = run.config()
    sections: dict[TaskName, Any] = recorded.get("tasks") or {None: recorded}
    for name, section in sections.items():
        is_same = section["task"]["name"] == record["task"]["name"]
        is_same &= list(run.data(name).spec.classes) == record["classes"]
        if is_same and record.get("task_name", name) == name:
            return name
    raise ConfigError(f"--export {folder}: it has another task or other classes than this run.")
