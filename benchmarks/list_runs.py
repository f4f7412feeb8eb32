"""Times `muster runs` over many run folders: python benchmarks/list_runs.py [--runs 5000]

Each time is that of a new process, imports included. Muster keeps no index, so every listing is
a first one, though the files are in the operating system's cache.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from omegaconf import OmegaConf

from muster.config.compose import Composer
from muster.registry import plugins
from muster.runs import environment

CASES = {
    "muster runs, of one run": ["-m", "muster", "runs", "runs/00000"],
    "muster runs": ["-m", "muster", "runs"],
    "muster runs --where ... --top 10": ["-m", "muster", "runs", "--where=score>0.5", "--top=10"],
    "muster runs --format json": ["-m", "muster", "runs", "--format=json"],
    "muster runs --format csv": ["-m", "muster", "runs", "--format=csv"],
    "muster.list_runs()": ["-c", "import muster; muster.list_runs()"],
}


def write_runs(root: Path, count: int) -> None:
    """Full-size files, in which no two runs share a rate, a weight decay or a seed."""
    plugins.load()
    sampled = ["optimizer.learning_rate=0.111", "trainer.l2=0.222", "seed=333"]
    configs = [
        OmegaConf.to_yaml(Composer().compose(["task=detection", choice, *sampled]).config)
        for choice in ("optimizer=adam", "optimizer=sgd")
    ]
    launch = {"format": 1, **environment.describe(), "data": {"fingerprint": "sample"}}
    rng = random.Random(0)
    for number in range(count):
        config = rng.choice(configs).replace(": 333\n", f": {number}\n")
        for mark in (": 0.111\n", ": 0.222\n"):
            config = config.replace(mark, f": {rng.uniform(0.001, 0.1)}\n")
        result = {
            "format": 1,
            "status": "running" if number % 50 == 1 else "completed",
            "step": 1000,
            "steps": 1000,
            "metrics": {f"AP/{index}": rng.random() for index in range(25)},
            "best": {"metric": "AP", "value": rng.random(), "step": 800, "goal": "max"},
        }
        folder = root / "runs" / f"{number:05d}"
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(config)
        (folder / "environment.json").write_text(json.dumps(launch, indent=1))
        (folder / "result.json").write_text(json.dumps(result, indent=1))


def seconds(arguments: list[str], folder: str) -> tuple[float, float]:
    """One launch's time on the clock, and on the CPU."""
    began, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    after = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return time.perf_counter() - began, after - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_runs(Path(folder), given.runs)
        print(f"{given.runs:,} runs, medians of {given.repeats}, {os.cpu_count()} cores")
        for name, arguments in CASES.items():
            times = [seconds(arguments, folder) for _ in range(given.repeats)]
            clock, cpu = map(statistics.median, zip(*times, strict=True))
            print(f"{name:<34}{clock:5.2f} s, CPU {cpu:.2f} s, load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
