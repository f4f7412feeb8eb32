"""Launches the command as a user would, and measures it."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"


@dataclass(frozen=True)
class Cost:
    """Of one launch."""

    seconds: float
    peak_gib: float


def start(*argv: object) -> subprocess.Popen[bytes]:
    """Starts `run.py`, with only its warnings and errors shown."""
    program = [sys.executable, str(ROOT / "run.py"), *map(str, argv)]
    return subprocess.Popen(program, stdout=subprocess.DEVNULL)


def run(*argv: object) -> Cost:
    """Runs `run.py` to a successful end."""
    began, process = time.monotonic(), start(*argv)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: run.py {' '.join(map(str, argv))}")
    return Cost(time.monotonic() - began, peak_gib(usage))


def peak_gib(usage: resource.struct_rusage) -> float:
    """The most memory that a process has held."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30


def read(path: Path) -> dict[str, Any]:
    """A JSON file."""
    return dict(json.loads(path.read_text()))


def verdict(text: str, met: bool) -> bool:
    """Prints a finding, with whether it meets its target."""
    print(f"{'ok  ' if met else 'MISS'}  {text}  (load {os.getloadavg()[0]:.1f})", flush=True)
    return met
