"""Caches dataset indexes on disk, so that the next launch need not parse the files again.

An entry is an `.npz` file of plain arrays and one JSON value, so loading it runs no code. An entry
that is corrupt, stale or from another version of the readers is ignored, and so is a cache folder
that cannot be written.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from muster.compat.gc_pause import gc_paused
from muster.compat.remote import is_url
from muster.contracts import ConfigError, DataError, limits
from muster.contracts.buckets import BucketPath, to_data_path
from muster.data.io import text
from muster.data.io.arrays import load_npz

FOLDER_VARIABLE = "MUSTER_CACHE_DIR"
FORMAT = 1

_MAX_UNUSED_SECONDS = 30 * 86400
# Some file systems keep times to two seconds, so a newer file could change again unnoticed.
_MIN_AGE_NS = 2 * 10**9


def find_folder() -> str:
    """Returns the user's cache folder, or "" if there is to be none."""
    folder = os.environ.get(FOLDER_VARIABLE, platformdirs.user_cache_dir("muster"))
    if is_url(folder):
        raise ConfigError(f"{FOLDER_VARIABLE}={folder}: the cache needs a local folder.")
    return os.path.expanduser(folder)


def file_stamp(path: Path) -> str | None:
    """Returns a string that changes when the file does, or None if the file is too new to tell."""
    try:
        if isinstance(path, BucketPath):
            return repr(path.info())
        status = os.stat(path)
    except OSError:
        return "absent"
    if abs(time.time_ns() - status.st_mtime_ns) < _MIN_AGE_NS:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def combined_stamp(paths: Iterable[Path]) -> str | None:
    """Returns one stamp for the names and contents of many files, or None if any is too new."""
    sha = hashlib.sha256()
    for path in paths:
        if (stamp := file_stamp(path)) is None:
            return None
        sha.update(os.fsencode(f"{path}\0{stamp}\0"))
    return sha.hexdigest()


class CacheEntry:
    """One file of the cache, which `kind` and the `repr` of `key` identify.

    It is valid while `state`, the stamp of the files it describes, is unchanged. None disables it.
    """

    def __init__(self, kind: str, key: object, state: str | None = "") -> None:
        folder = find_folder()
        name = f"{kind}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npz"
        self._path = Path(folder, "indexes", name)
        self.enabled = bool(folder) and state is not None
        settings = [os.getenv(text.ENCODING_VARIABLE), *(x.value for x in limits.DATA_LIMITS)]
        self._header = {"format": FORMAT, "state": [state, _source_hash(), *settings]}

    def load(self) -> tuple[Any, dict[str, np.ndarray]] | None:
        """Returns the saved value and arrays, or None if they are missing or stale."""
        if self.enabled and os.path.isfile(self._path):
            with suppress(DataError, KeyError, ValueError, RecursionError), gc_paused():
                arrays = load_npz(self._path)
                if json.loads(arrays.pop("header").tobytes()) == self._header:
                    with suppress(OSError):
                        os.utime(self._path)
                    return json.loads(arrays.pop("value").tobytes()), arrays
        return None

    def save(self, value: Any, arrays: Mapping[str, np.ndarray]) -> None:
        """Replaces the file atomically, and deletes the entries that have long been unused."""
        if not self.enabled:
            return
        content: dict[str, Any] = dict(arrays)
        for name, part in (("header", self._header), ("value", value)):
            content[name] = np.frombuffer(json.dumps(part).encode(), np.uint8)
        temporary = self._path.with_suffix(f".{secrets.token_hex(4)}.npz")
        with suppress(OSError):
            try:
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                np.savez(temporary, **content)
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)
            _delete_unused(self._path.parent, int(time.time() // 60))


class PerFileCache:
    """Caches a JSON value for each of many files, until that one file changes."""

    def __init__(self, kind: str, paths: Iterable[Path]) -> None:
        self._stamps = {str(path): file_stamp(path) for path in paths}
        ends = [to_data_path(pick(self._stamps, default=".")).absolute() for pick in (min, max)]
        self._entry = CacheEntry(kind, os.path.commonpath([f"/{end}" for end in ends]))
        self._values: dict[str, list[Any]] = (self._entry.load() or ({},))[0]
        self._changed = False

    def get(self, path: Path, part: str = "") -> Any:
        """Returns the value for a file or for a part of it, or None."""
        cached = self._values.get(f"{path}{part}")
        return cached[1] if cached and cached[0] == self._stamps.get(str(path)) else None

    def put(self, path: Path, value: Any, part: str = "") -> None:
        if (stamp := self._stamps.get(str(path))) is not None and value != self.get(path, part):
            self._values[f"{path}{part}"], self._changed = [stamp, value], True

    def save(self) -> None:
        if self._changed:
            self._entry.save(self._values, {})


@cache  # Once a minute, since each of a thousand TFRecord files has an entry of its own.
def _delete_unused(folder: Path, _minute: int) -> None:
    for old in folder.glob("*.npz"):
        if time.time() - old.stat().st_mtime > _MAX_UNUSED_SECONDS:
            old.unlink()


@cache
def _source_hash() -> str:
    """Hashes this package's source, so that a change to any reader invalidates the cache."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
