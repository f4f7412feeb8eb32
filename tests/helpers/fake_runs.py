"""Writes run and sweep folders without training, and runs the command in this process."""

import json
from pathlib import Path

import numpy as np
import pytest

import muster
from muster.per_example import Ratio
from muster.runs import per_example, storage
from muster.runs.folder import RunFolder


def config_with(settings=None):
    config = {
        "task": {"name": "detection", "scale_jitter": [0.8, 1.25]},
        "model": {"name": "retinanet", "channels": 48},
        "data": {"name": "boxes", "path": None, "holdout": None, "holdout_seed": 0},
        "optimizer": {"name": "adam", "learning_rate": 0.001},
        "schedule": {"name": "cosine"},
        "strategy": {"name": "auto"},
        "trainer": {"name": "standard", "steps": 100},
        "seed": 0,
    }
    for key, value in (settings or {}).items():
        group, _, name = key.partition(".")
        if isinstance(config.get(group), dict):
            config[group][name or "name"] = value
        else:
            config[key] = value
    return config


def result_with(score, status="completed", metric="AP", goal="max", **more):
    best = {"metric": metric, "value": score, "step": None if score is None else 50, "goal": goal}
    metrics = {} if score is None else {metric: score}
    return {
        "status": status,
        "step": 100,
        "steps": 100,
        "metrics": metrics,
        "best": best,
        "best_metrics": metrics,
    } | more


def append_row(folder, row):
    storage.append(folder.metrics, storage.to_json(row))


def make_run(path, score=0.5, settings=None, *, launch=None, data="pets", **result):
    folder = RunFolder(Path(path).absolute())
    folder.write_config(config_with(settings))
    environment = {
        "command": ["task=detection"],
        "plugins": [],
        "started": "2026-01-01T00:00:00+00:00",
        "working_folder": "/project",
        "data": {"fingerprint": data},
        "resumes": [],
    }
    folder.write_environment(environment | (launch or {}))
    folder.write_result(result_with(score, **result))
    for step in (50, 100) if score is not None else ():
        append_row(
            folder, {"step": step, "split": "train", "loss": 50 / step, "learning_rate": 0.01}
        )
        append_row(folder, {"step": step, "split": "validation", result.get("metric", "AP"): score})
    return folder


def make_scored_run(path, correct, settings=None, *, ids=None, groups=None, **options):
    """A classifier's run with per-example results. `correct` has a boolean for each example."""
    folder = make_run(path, float(np.mean(correct)), settings, metric="accuracy", **options)
    statistics = [Ratio.of_values("accuracy", correct)]
    examples = per_example.ScoredExamples("", len(correct), ids, groups, statistics)
    per_example.write(folder.path / per_example.FILE, 50, [examples])
    return folder


def make_fold(path, score, fold, settings=None, **options):
    data = {"data": {"fingerprint": "pets", "holdout": f"hash ({fold:08d})"}}
    settings = {"data.folds": 5, "data.fold": fold, **(settings or {})}
    sizes = {"train": 80, "validation": 20}
    return make_run(path, score, settings, launch=data, examples=sizes, **options)


def add_evaluation(folder, split, metrics, *, step=50, data="pets", changes=None, **more):
    """Saves a result as `muster evaluate` does."""
    config = folder.config()
    del config["data"]["holdout_method"]
    for key, value in (changes or {}).items():
        config[key.partition(".")[0]][key.partition(".")[2]] = value
    result = {"format": 1, "metrics": metrics, "data_fingerprint": data, "config": config}
    result |= more
    name = f"{split}-step-{step}-{storage.hash_json(result)[:8]}"
    storage.write_json(folder.path / "evaluations" / name / "result.json", result)


def trial(number, params, status="completed", scores=None, error=None):
    return {
        "number": number,
        "folder": f"{number:03d}",
        "overrides": ["task=detection", *(f"{key}={value}" for key, value in params.items())],
        "params": params,
        "status": status,
        "score": scores and scores[0],
        "scores": scores,
        "step": scores and 100,
        "error": error,
    }


def make_sweep(path, trials, **more):
    """Writes sweep.json, and a run folder for each trial that has scores."""
    Path(path).mkdir(parents=True)
    for entry in (entry for entry in trials if entry["scores"]):
        make_run(
            Path(path, entry["folder"]), entry["score"], entry["params"], status=entry["status"]
        )
    sweep = {
        "format": 1,
        "status": "completed",
        "command": ["-m", "task=detection"],
        "plugins": [],
        "search": {"name": "grid"},
        "swept": list(trials[0]["params"]),
        "objectives": [{"metric": "AP", "goal": "max"}],
        "trials": trials,
        "best": None,
    }
    Path(path, "sweep.json").write_text(json.dumps(sweep | more))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Calls the command in an empty folder, checks its exit status, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            muster.main(arguments)
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return call
