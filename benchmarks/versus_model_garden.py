"""Compares Muster's speed and memory with the installed Model Garden's, on the same workloads.

detector, classifier  training throughput
input_bound           throughput of a small model on full-size JPEGs, with and without the cache
startup               the detector's time to its first step, first evaluation and peak memory
sweep                 a sweep of eight short trials, against eight launches
config_error          time from launch to the error for a misspelled key
garden_step           `task=garden`'s training throughput on the classifier's YAML file
garden_sweep          `sweep`, with `task=garden` on Model Garden's own YAML file
as_installed          only if named: `detector`, without giving Model Garden Muster's environment

A ratio is Muster's value divided by Model Garden's, as the median of interleaved pairs of launches.
docs/results.md describes the method.
"""

from __future__ import annotations

import argparse
import compileall
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from harness.benchmark import Benchmark, positive_int
from harness.measurement import Measurement, Measurements, Target
from harness.process import ROOT
from model_garden.launchers import (
    GardenTask,
    Launcher,
    ModelGarden,
    Muster,
    Setup,
    muster_environment,
)
from model_garden.workloads import CLASSIFIER, DETECTOR, INPUT_BOUND, Workload

T = TypeVar("T")

PARTS = ("detector", "classifier", "input_bound", "startup", "sweep", "config_error")
PARTS += ("garden_step", "garden_sweep")
TARGETS = {
    "detector": Target(at_least=1),
    "classifier": Target(at_least=1),
    "cached": Target(at_least=2),
    "first_evaluation": Target(at_most=0.5),
    "peak_memory": Target(at_most=1),
    "sweep": Target(at_most=0.2),
    "garden_step": Target(at_least=0.95),  # as fast, but for noise
    "garden_sweep": Target(at_most=0.5),
}
LEARNING_RATES = [n / 1000 for n in range(1, 9)]
WARMUP_WINDOWS = 2  # The first one includes tracing.
TIMED_WINDOWS = 4


class Comparison:
    """Has a method for each part of the benchmark."""

    def __init__(self, setup: Setup, pairs: int) -> None:
        self._setup, self._pairs = setup, pairs
        self._muster = Muster(setup, "muster")
        self._garden = ModelGarden(setup, "garden", muster_environment(setup))
        self._parameters: Measurements = {}

    def detector(self) -> Measurements:
        return self._compare_throughput("detector", DETECTOR, self._garden)

    def classifier(self) -> Measurements:
        return self._compare_throughput("classifier", CLASSIFIER, self._garden)

    def as_installed(self) -> Measurements:
        garden = ModelGarden(self._setup, "garden")
        return self._compare_throughput("as_installed", DETECTOR, garden)

    def input_bound(self) -> Measurements:
        uncached = Muster(self._setup, "uncached", {"MUSTER_IMAGE_CACHE_MB": "0"})
        speeds = self._measure_throughput(INPUT_BOUND, [self._muster, self._garden, uncached])
        return (
            compare("uncached", "images/s", speeds["uncached"], speeds["garden"])
            | compare("cached", "images/s", speeds["muster"], speeds["garden"])
            | self._parameters
        )

    def startup(self) -> Measurements:
        first_step, evaluation, memory = (defaultdict(list) for _ in range(3))
        for launcher in interleave([self._muster, self._garden], self._pairs):
            with launcher.launch(DETECTOR, steps=5, log_every=1) as process:
                process.wait_for(launcher.step_line(1))
                first_step[launcher.name].append(process.seconds)
                process.wait_for(launcher.step_line(5))
                trained = process.seconds
                process.wait_for(launcher.evaluation_line)
                evaluation[launcher.name].append(process.seconds - trained)
                memory[launcher.name].append(process.finish(kill=launcher is self._garden))
        return (
            compare("first_step", "s", **first_step)
            | compare("first_evaluation", "s", **evaluation)
            | compare("peak_memory", "GiB", **memory)
        )

    def sweep(self) -> Measurements:
        return self._compare_sweep("sweep", self._muster)

    def garden_step(self) -> Measurements:
        speeds = self._measure_throughput(
            CLASSIFIER, [GardenTask(self._setup, "muster"), self._garden]
        )
        return compare("garden_step", "images/s", **speeds)

    def garden_sweep(self) -> Measurements:
        return self._compare_sweep("garden_sweep", GardenTask(self._setup, "muster"))

    def config_error(self) -> Measurements:
        seconds = defaultdict(list)
        for launcher in interleave([self._muster, self._garden], self._pairs):
            with launcher.launch(DETECTOR, steps=5, log_every=1, misspell=True) as process:
                process.wait_for(launcher.config_error_line)
                seconds[launcher.name].append(process.seconds)
        return compare("config_error", "s", **seconds)

    def _compare_sweep(self, name: str, launcher: Launcher) -> Measurements:
        """Times Model Garden's eight launches once, with Muster's sweeps spread between them."""
        muster, garden = [], 0.0
        for launches, rate in enumerate(LEARNING_RATES, 1):
            with self._garden.launch(INPUT_BOUND, 10, 10, [rate]) as process:
                process.wait_for(self._garden.evaluation_line)
                garden += process.seconds
            while len(muster) < self._pairs * launches // len(LEARNING_RATES):
                with launcher.launch(INPUT_BOUND, 10, 10, LEARNING_RATES) as process:
                    process.finish()
                    muster.append(process.seconds)
        results = compare(name, "s", muster, [garden] * len(muster))
        return results | {f"{name}/garden": Measurement(garden, "s")}

    def _compare_throughput(self, name: str, workload: Workload, garden: Launcher) -> Measurements:
        speeds = self._measure_throughput(workload, [self._muster, garden])
        return compare(name, "images/s", **speeds) | self._parameters

    def _measure_throughput(
        self, workload: Workload, launchers: Sequence[Launcher]
    ) -> dict[str, list[float]]:
        """Returns each launcher's images per second in each of its launches."""
        speeds = defaultdict(list)
        # An accelerator serves one process at a time.
        groups = [launchers] if self._setup.device == "cpu" else [[one] for one in launchers]
        for group in interleave(groups, self._pairs):
            for name, speed in self._time_windows(workload, group).items():
                speeds[name].append(speed)
        return speeds

    def _time_windows(
        self, workload: Workload, launchers: Sequence[Launcher]
    ) -> Mapping[str, float]:
        """Launches each program once, and returns its images per second.

        They take turns to run a window of steps while the others are paused, so that a change in
        the machine's speed affects all alike.
        """
        window = workload.window * (1 if self._setup.device == "cpu" else 20)
        # With a few more steps, the last timed step still shares the CPU with prefetching.
        steps = (WARMUP_WINDOWS + TIMED_WINDOWS) * window + 4
        with ExitStack() as stack:
            processes, seconds = {}, defaultdict(list)
            for launcher in launchers:
                process = stack.enter_context(launcher.launch(workload, steps, window))
                processes[launcher.name] = process
                if launcher is self._muster:
                    count = process.wait_for(Muster.parameters_line)[1].replace(",", "")
                    self._parameters["parameters/muster"] = Measurement(int(count))
                process.wait_for(launcher.step_line(WARMUP_WINDOWS * window))
                process.pause()
            for launcher in interleave(launchers, TIMED_WINDOWS):
                process, timed = processes[launcher.name], seconds[launcher.name]
                process.resume()
                start = process.seconds
                process.wait_for(launcher.step_line((WARMUP_WINDOWS + len(timed) + 1) * window))
                timed.append(process.seconds - start)
                process.pause()
            if "garden" in processes and "parameters/garden" not in self._parameters:
                processes["garden"].resume()  # It prints its parameter count only at the very end.
                millions = float(processes["garden"].wait_for(ModelGarden.parameters_line)[1])
                self._parameters["parameters/garden"] = Measurement(round(millions * 1e6))
        images = TIMED_WINDOWS * window * workload.batch_size
        return {name: images / sum(timed) for name, timed in seconds.items()}


def interleave(items: Sequence[T], rounds: int) -> Iterator[T]:
    """Yields the items forwards and backwards in turn, so that a steady drift favours none."""
    for number in range(rounds):
        yield from reversed(items) if number % 2 else items


def compare(name: str, unit: str, muster: Sequence[float], garden: Sequence[float]) -> Measurements:
    """Summarises both programs' samples, and the ratio within each pair."""
    ratios = [ours / theirs for ours, theirs in zip(muster, garden, strict=True)]
    return {
        f"{name}/muster": Measurement.median(muster, unit),
        f"{name}/garden": Measurement.median(garden, unit),
        f"{name}/ratio": Measurement.median(ratios, target=TARGETS.get(name)),
    }


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    for name in ("bccd", "images", "coco_tiny"):
        if not (options.data / name).is_dir():
            sys.exit(f"--data: there is no {options.data / name}. docs/results.md describes it.")
    # Installing a package compiles its bytecode, and did so for Model Garden.
    package = ROOT / "muster"
    for folder in (package, *filter(Path.is_symlink, package.iterdir())):
        compileall.compile_dir(folder, quiet=1)
    writer = Path(__file__).parent / "model_garden" / "write_tfrecords.py"
    subprocess.run([sys.executable, writer, options.data, scratch], check=True)
    setup = Setup(options.data, scratch, options.device, options.precision)
    return getattr(Comparison(setup, options.pairs), part)()


if __name__ == "__main__":
    benchmark = Benchmark(
        "versus_model_garden", __doc__, PARTS, optional_parts=["as_installed"], data=True
    )
    default = "default: %(default)s"
    benchmark.add_argument("--pairs", type=positive_int, default=5, help=default)
    benchmark.add_argument("--device", choices=("cpu", "gpu", "tpu"), default="cpu", help=default)
    benchmark.add_argument(
        "--precision", choices=("float32", "bfloat16"), default="float32", help=default
    )
    benchmark.run(measure)
