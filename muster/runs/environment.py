"""Describes the software and the machine that a run was launched on."""

from __future__ import annotations

import datetime
import hashlib
import importlib.metadata
import os
import platform
import re
import socket
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

# These flags undo any of the user's git settings that `git apply` could not read.
_DIFF = (
    *("diff", "HEAD", "--binary", "--no-color", "--no-ext-diff", "--no-textconv"),
    *("--src-prefix=a/", "--dst-prefix=b/"),
)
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
    """Returns the versions of Python and of the packages that a result depends on."""
    installed = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            installed[package] = importlib.metadata.version(package)
    return installed


@cache
def hash_source() -> str:
    """Returns a hash of Muster's own code, which changes more often than its version number."""
    root, sha = Path(__file__).parents[1], hashlib.sha256()
    for folder, _, names in sorted(os.walk(root, followlinks=True)):
        for file in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            sha.update(os.fsencode(file.relative_to(root)) + file.read_bytes())
    return sha.hexdigest()


def read_uncommitted() -> bytes:
    """Returns the current folder's changes to tracked files, as a patch for `git apply`."""
    return _run_git(*_DIFF) or b""


def describe(patch: bytes) -> dict[str, Any]:
    """`patch` is the result of `read_uncommitted`."""
    git: dict[str, Any] | None = None
    if commit := _run_git("rev-parse", "HEAD"):
        git = {"commit": commit.decode().strip(), "dirty": bool(patch)}
        git |= {"diff_sha256": hashlib.sha256(patch).hexdigest()} if patch else {}
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "platform": platform.platform(),
        "cpu": _describe_cpu(),
        "working_folder": os.getcwd(),
        "versions": versions(),
        "muster_sha256": hash_source(),
        "git": git,
    }


def _describe_cpu() -> str:
    """TensorFlow picks its kernels by the CPU's model, which can change the rounding."""
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def _run_git(*arguments: str) -> bytes | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
