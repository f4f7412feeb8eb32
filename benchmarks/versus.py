"""Muster against the installed Model Garden, in alternation, on the same work.

python benchmarks/versus.py [PART ...] [--device cpu|gpu|tpu] [--rounds N] [--data FOLDER]

detector, classifier  images a second, against the peer and against the bare step
input                 the same for a small model on full-size JPEGs
start                 the detector's launch to its first step, first evaluation and peak memory
trials                a sweep of eight short trials, against eight launches
typo                  the launch to the error for a misspelled key

A ratio is Muster's figure over the other side's: the median of the pairs, then their range.
Targets hold against Model Garden with Muster's environment. docs/results.md has the method.
"""

from __future__ import annotations

import argparse
import compileall
import dataclasses
import itertools
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from common import DATA, ROOT, verdict
from race.contenders import Garden, Muster, Side, Track, musters_environment
from race.workloads import CLASSIFIER, DETECTOR, SMALL, Workload

T = TypeVar("T")
Samples = Mapping[str, Sequence[float]]

MUSTER, BARE, UNCACHED = "Muster", "bare step", "Muster, no image cache"
PEER, STOCK = "Garden, Muster's environment", "Garden, as installed"
RATES = [n / 1000 for n in range(1, 9)]
WINDOWS = 10  # in a round
WARM_UP = 2  # windows, of which the first compiles


@dataclasses.dataclass
class Race:
    """Each part returns whether its targets are met."""

    track: Track
    rounds: int

    def __post_init__(self) -> None:
        self.muster = Muster(self.track)
        self.peers = [Garden(self.track, PEER, musters_environment(self.track))]
        self.peers.append(Garden(self.track, STOCK, {}))

    def detector(self) -> bool:
        return self._near_the_limit("detector", DETECTOR)

    def classifier(self) -> bool:
        return self._near_the_limit("classifier", CLASSIFIER)

    def input(self) -> bool:
        uncached = Muster(self.track, UNCACHED, environment={"MUSTER_IMAGE_CACHE_MB": "0"})
        speeds = self._speeds(SMALL, [self.muster, uncached, *self.peers])
        decoding = {name: own for name, own in speeds.items() if name != MUSTER}
        del speeds[UNCACHED]
        met = _report("input-bound, images/s", speeds, {PEER: (2, None)})
        _report("the same, decoding every image anew", decoding, {})
        return met

    def start(self) -> bool:
        first, evaluation, memory = (defaultdict(list) for _ in range(3))
        for side in _in_turn([self.muster, *self.peers], self.rounds):
            with side.launch(DETECTOR, 5, 1) as launch:
                launch.until(side.reached(1))
                first[side.name].append(launch.seconds)
                launch.until(side.reached(5))
                trained = launch.seconds
                launch.until(side.evaluated)
                evaluation[side.name].append(launch.seconds - trained)
                memory[side.name].append(launch.finish(early=side is not self.muster))
        return (
            _report("launch to first step, s", first, {PEER: (None, 0.4)})
            & _report("first evaluation, s", evaluation, {PEER: (None, 0.5)})
            & _report("peak memory, GiB", memory, {PEER: (None, 1)})
        )

    def trials(self) -> bool:
        """The peer's eight launches are timed once, and Muster's sweep between each two."""
        sweeps, totals = [], defaultdict(float)
        for number, rate in enumerate(RATES):
            for side in self.peers:
                with side.launch(SMALL, 10, 10, [rate]) as launch:
                    launch.until(side.evaluated)
                    totals[side.name] += launch.seconds
            if number % 2 == 0:
                with self.muster.launch(SMALL, 10, 10, RATES) as launch:
                    launch.finish()
                    sweeps.append(launch.seconds)
        seconds = {MUSTER: sweeps} | {name: [total] * len(sweeps) for name, total in totals.items()}
        return _report("eight trials of 10 steps, s", seconds, {PEER: (None, 0.2)})

    def typo(self) -> bool:
        seconds = defaultdict(list)
        for side in _in_turn([self.muster, *self.peers], self.rounds):
            with side.launch(DETECTOR, 5, 1, typo=True) as launch:
                launch.until(side.refused)
                seconds[side.name].append(launch.seconds)
        return _report("launch to a misspelled key's error, s", seconds, {PEER: (None, 0.1)})

    def _near_the_limit(self, label: str, workload: Workload) -> bool:
        bare = Muster(self.track, BARE, program=Path(__file__).parent / "race" / "bare.py")
        speeds = self._speeds(workload, [self.muster, bare, *self.peers])
        return _report(f"{label}, images/s", speeds, {BARE: (0.95, None), PEER: (1, None)})

    def _speeds(self, workload: Workload, sides: Sequence[Side]) -> dict[str, list[float]]:
        """Images a second in each window. Every round is a new launch, since those differ too."""
        speeds: dict[str, list[float]] = {side.name: [] for side in sides}
        sizes: dict[str, int] = {}
        # An accelerator serves one process at a time.
        groups = [sides] if self.track.device == "cpu" else [[side] for side in sides]
        for group in _in_turn(groups, self.rounds):
            self._take_turns(workload, group, speeds, sizes)
        print(f"\nparameters: Muster {sizes[MUSTER]:,}, Garden {sizes[PEER]:,}", end="")
        return speeds

    def _take_turns(
        self,
        workload: Workload,
        sides: Sequence[Side],
        speeds: Mapping[str, list[float]],
        sizes: dict[str, int],
    ) -> None:
        """One side runs for a window while the others are paused, so that drift hits all alike."""
        every = workload.window * (1 if self.track.device == "cpu" else 20)
        with ExitStack() as stack:
            launches, done = {}, {}
            for side in sides:
                # A few steps more, so that no timed one is spared the making of further batches.
                launch = side.launch(workload, (WARM_UP + WINDOWS) * every + 4, every)
                launches[side.name] = stack.enter_context(launch)
                if isinstance(side, Muster):
                    sizes[side.name] = int(launch.until(side.parameters)[1].replace(",", ""))
                launch.until(side.reached(WARM_UP * every))
                launch.pause()
                done[side.name] = itertools.count(WARM_UP + 1)
            for side in _in_turn(sides, WINDOWS):
                (launch := launches[side.name]).resume()
                began = launch.seconds
                launch.until(side.reached(next(done[side.name]) * every))
                speeds[side.name].append(every * workload.batch / (launch.seconds - began))
                launch.pause()
            if PEER in launches and PEER not in sizes:  # It states its size only at the very end.
                launches[PEER].resume()
                sizes[PEER] = round(float(launches[PEER].until(Garden.parameters)[1]) * 1e6)


def _in_turn(sides: Sequence[T], rounds: int) -> Iterator[T]:
    """Forwards and backwards by turns, so that a steady drift favours none."""
    for number in range(rounds):
        yield from reversed(sides) if number % 2 else sides


def _report(
    title: str, samples: Samples, targets: Mapping[str, tuple[float | None, float | None]]
) -> bool:
    """Prints the first side against each other. A target is a least and a greatest ratio."""
    (name, own), *others = samples.items()
    print(f"\n{title}\n      {name}: {statistics.median(own):.4g}")
    met = True
    for name, theirs in others:
        ratios = [mine / their for mine, their in zip(own, theirs, strict=True)]
        ratio = statistics.median(ratios)
        text = f"{name}: {statistics.median(theirs):.4g}; ratio {ratio:.3f}"
        text += f" ({min(ratios):.3f} to {max(ratios):.3f}, {len(ratios)} pairs)"
        if name not in targets:
            print(f"      {text}", flush=True)
            continue
        least, most = targets[name]
        wanted = f"at least {least}" if least else f"at most {most}"
        met &= verdict(f"{text}, target {wanted}", (least or 0) <= ratio <= (most or ratio))
    return met


def main() -> int:
    parts = ("detector", "classifier", "input", "start", "trials", "typo")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument(
        "--device", choices=("cpu", "gpu", "tpu"), default="cpu", help="default: cpu"
    )
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16"), default="float32", help="default: float32"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="default: 3; more give a surer median"
    )
    parser.add_argument("--data", type=Path, default=DATA, help="the real data sets")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no such part: {min(unknown)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in ("bccd", "images", "coco_tiny"):
        if not (given.data / name).is_dir():
            parser.error(f"--data: there is no {given.data / name}. docs/results.md describes it.")
    with tempfile.TemporaryDirectory() as scratch:
        track = Track(given.data.absolute(), Path(scratch), given.device, given.precision)
        compileall.compile_dir(ROOT / "muster", quiet=1)  # as installing does, and did for the peer
        for folder in (path for path in (ROOT / "muster").iterdir() if path.is_symlink()):
            compileall.compile_dir(folder, quiet=1)
        writer = Path(__file__).parent / "race" / "records.py"
        subprocess.run([sys.executable, writer, track.data, scratch], check=True)
        race = Race(track, given.rounds)
        print("Muster's environment:", *(f"{k}={v}" for k, v in race.peers[0].environment.items()))
        met = [getattr(race, part)() for part in given.parts or parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
