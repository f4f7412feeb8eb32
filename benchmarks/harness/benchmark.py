"""The command line of every benchmark: it runs the chosen parts and records their results."""

from __future__ import annotations

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from harness.measurement import RESULTS, Measurement, Measurements, format_number, save_part
from harness.process import DATA, ROOT

# Changes to these paths cannot affect a measurement.
_UNMEASURED = (":!docs", ":!README.md", ":!benchmarks/results", ":!benchmarks/templates")
_INPUT_VARIABLES = ("MUSTER_IMAGE_CACHE_MB", "MUSTER_IMAGE_CACHE_DIR", "MUSTER_INPUT_MB")


class Benchmark(argparse.ArgumentParser):
    """A benchmark's argument parser and runner.

    A run is standard if every option has its default and the checkout has no uncommitted changes.
    Only standard runs write results/NAME.json, which the documentation is rendered from. All others
    write results/nonstandard/NAME.json, which git ignores.

    Args:
        name: Names the results file.
        description: The text of `--help`.
        parts: What can be measured separately.
        optional_parts: More parts, which run only when they are named.
        data: Whether to offer `--data`.
        keep: Whether to offer `--keep`.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parts: Iterable[str],
        *,
        optional_parts: Iterable[str] = (),
        data: bool = False,
        keep: bool = False,
    ) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self._name, self._default_parts = name, list(parts)
        self._parts = [*self._default_parts, *optional_parts]
        self.add_argument("parts", nargs="*", metavar="PART", help=", ".join(self._parts))
        if data:
            self.add_argument("--data", type=_absolute, default=DATA, help="default: %(default)s")
        if keep:
            self.add_argument("--keep", type=_absolute, help="keep the runs in this folder")

    def run(self, measure: Callable[[str, argparse.Namespace, Path], Measurements]) -> NoReturn:
        """Calls `measure(part, options, scratch_folder)` for each part, and saves what it returns.

        Exits with status 1 if any measurement misses its target.
        """
        options = self.parse_args()
        if unknown := set(options.parts) - set(self._parts):
            self.error(f"there is no part {min(unknown)}. Choose from: {', '.join(self._parts)}")
        commit = _git("rev-parse", "--short", "HEAD")
        if reasons := self._deviations(options, commit):
            print(f"This run is not standard, so the docs will not use it: {'; '.join(reasons)}")
        passed = True
        for part in options.parts or self._default_parts:
            print(f"\n{part}", flush=True)
            with tempfile.TemporaryDirectory() as temporary:
                scratch = vars(options).get("keep") or Path(temporary)
                scratch.mkdir(parents=True, exist_ok=True)
                measurements = measure(part, options, scratch)
            for name, measurement in measurements.items():
                print(_format_line(name, measurement))
                passed &= measurement.passed
            # The code may have been edited while the part ran.
            reasons = reasons or self._deviations(options, commit)
            path = RESULTS / f"{self._name}.json"
            provenance = {"cpu": describe_cpu(), "commit": commit}
            if reasons:
                path, provenance["nonstandard"] = RESULTS / "nonstandard" / path.name, reasons
            save_part(path, part, measurements, provenance)
            print(f"      saved to {path} (load average {os.getloadavg()[0]:.1f})", flush=True)
        sys.exit(0 if passed else 1)

    def _deviations(self, options: argparse.Namespace, commit: str | None) -> list[str]:
        """Returns the reasons why this run is not standard."""
        reasons = [
            f"--{name}={value}"
            for name, value in vars(options).items()
            if name != "parts" and value != self.get_default(name)
        ]
        reasons += [f"{name} is set" for name in _INPUT_VARIABLES if name in os.environ]
        if commit is None:
            return [*reasons, "this is not a git checkout"]
        changed = _git("diff", "--name-only", commit, "--", *_UNMEASURED)
        changed = changed or _git("ls-files", "--others", "--exclude-standard", "--", *_UNMEASURED)
        if changed:
            reasons.append(f"{changed.splitlines()[0]} differs from commit {commit}")
        return reasons


def positive_int(text: str) -> int:
    """An argparse type for sizes."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def describe_cpu() -> str:
    """Returns the CPU's model and the cores in use, as in "AMD EPYC (2 cores)"."""
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    name = model[1].strip() if model else platform.machine()
    return f"{name} ({cores} core{'' if cores == 1 else 's'})"


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def _git(*arguments: str) -> str | None:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def _format_line(name: str, measurement: Measurement) -> str:
    line = f"{name}: {measurement}"
    if measurement.spread:
        low, high = map(format_number, measurement.spread)
        line += f" ({low} to {high}, {measurement.samples} samples)"
    if target := str(measurement.target):
        line += f", target {target}"
    return f"{'' if measurement.passed else 'MISS':<6}{line}"
