"""Describes the software and the machine that a run was launched on."""

from __future__ import annotations

import datetime
import importlib.metadata
import os
import platform
import socket
import subprocess
from contextlib import suppress
from typing import Any

_PACKAGES = (
    "tf-muster",
    "tensorflow",
    "tf-keras",
    "tf-models-official",
    "hydra-core",
    "numpy",
    "pillow",
    "hotcoco",
    "tensorflow-addons",
)


def versions() -> dict[str, str]:
    """Of Python, and of the packages that a result depends on."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def describe() -> dict[str, Any]:
    """The time, host, working folder, versions and git commit."""
    commit = _git("rev-parse", "HEAD")
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "platform": platform.platform(),
        "working_folder": os.getcwd(),
        "versions": versions(),
        "git": commit and {"commit": commit, "dirty": bool(_git("status", "-uno", "--porcelain"))},
    }


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            capture_output=True,
            check=True,
            timeout=10,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
