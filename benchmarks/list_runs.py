"""Times `muster runs` and `muster.list_runs` on many run folders.

Each time is that of a new process, including its imports. Muster keeps no index of runs, so every
listing reads all folders, though the files are in the operating system's cache.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from harness.benchmark import Benchmark, positive_int
from harness.measurement import Measurement, Measurements, Target
from harness.process import ROOT, read_json, run_muster

MUSTER_RUNS = [ROOT / "run.py", "runs"]
COMMANDS = {
    "startup": [*MUSTER_RUNS, "runs/00000"],
    "table": MUSTER_RUNS,
    "json": [*MUSTER_RUNS, "--format=json"],
    "csv": [*MUSTER_RUNS, "--format=csv"],
    "filtered": [*MUSTER_RUNS, "--where=score>0.5", "--top=10"],
    "dataframe": ["-c", "import muster; muster.list_runs()"],
}
# Placeholders, which each copy of a run replaces with values of its own.
LEARNING_RATE, L2, SEED = "0.00111222", "0.00333444", "555666777"


def write_runs(root: Path, count: int) -> None:
    """Copies the files of two real runs. Every five copies differ only in their seeds."""
    settings = [f"optimizer.learning_rate={LEARNING_RATE}", f"trainer.l2={L2}", f"seed={SEED}"]
    settings += ["task=detection", "trainer.steps=1"]
    templates = []
    for optimizer in ("adam", "sgd"):
        run_muster(*settings, f"optimizer={optimizer}", f"run_dir={root / optimizer}")
        files = [root / optimizer / "config.yaml", *(root / optimizer).glob("*.json")]
        templates.append({file.name: file.read_text() for file in files})
    result, rng = read_json(root / "adam" / "result.json"), random.Random(0)
    for number in range(count):
        (folder := root / "runs" / f"{number:05d}").mkdir(parents=True)
        if number % 5 == 0:
            values = {LEARNING_RATE: rng.uniform(0.001, 0.1), L2: rng.uniform(0.001, 0.1)}
            template = rng.choice(templates)
        for name, text in template.items():
            for placeholder, value in (values | {SEED: number}).items():
                text = text.replace(placeholder, str(value))
            (folder / name).write_text(text)
        cache = read_json(folder / ".config.json")
        cache["yaml_sha256"] = hashlib.sha256((folder / "config.yaml").read_bytes()).hexdigest()
        (folder / ".config.json").write_text(json.dumps(cache, indent=1))
        result["status"] = "running" if number % 50 == 1 else "completed"
        result["metrics"] = {name: rng.random() for name in result["metrics"]}
        result["best_metrics"] = result["metrics"]
        result["best"]["value"] = rng.random()
        (folder / "result.json").write_text(json.dumps(result, indent=1))


def time_command(arguments: list[str | Path], folder: Path) -> float:
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    write_runs(scratch, options.runs)
    results = {"runs": Measurement(options.runs)}
    for name, arguments in COMMANDS.items():
        seconds = [time_command(arguments, scratch) for _ in range(options.repeats)]
        results[name] = Measurement.median(seconds, "s")
    grouped = [*MUSTER_RUNS, "--group"]
    ratios = [time_command(grouped, scratch) / time_command(MUSTER_RUNS, scratch) for _ in range(5)]
    results["grouped"] = Measurement.median(ratios, target=Target(at_most=1.5))
    by_format = [results.pop(name).value for name in ("table", "json", "csv")]
    return results | {"all_formats": Measurement.median(by_format, "s")}


if __name__ == "__main__":
    benchmark = Benchmark("list_runs", __doc__, ["listing"])
    benchmark.add_argument("--runs", type=positive_int, default=5000, help="default: %(default)s")
    benchmark.add_argument("--repeats", type=positive_int, default=3, help="default: %(default)s")
    benchmark.run(measure)
