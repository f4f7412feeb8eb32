"""Makes way in a `run_dir` or a `sweep_dir` under `reuse=true`, without deleting anything."""

from __future__ import annotations

import itertools
import logging
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from muster.contracts import ConfigError
from muster.runs import lock, storage
from muster.runs.folder import TAGS_FILE

log = logging.getLogger("muster")


def list_earlier(path: Path) -> list[Path]:
    """Returns the folders that `rename` has made of this one."""
    pattern = re.compile(rf"{re.escape(path.name)}\.old\d+")
    try:
        return [
            x for x in sorted(path.parent.iterdir()) if pattern.fullmatch(x.name) and x.is_dir()
        ]
    except OSError:
        return []


def rename(path: Path) -> None:
    """Renames the folder NAME to NAME.old1, or to the next free number."""
    names = (path.with_name(f"{path.name}.old{number}") for number in itertools.count(1))
    target = next(name for name in names if not os.path.lexists(name))
    try:
        with lock.hold_lock(path):
            path.rename(target)
    except OSError as error:
        raise ConfigError(f"reuse=true: cannot rename {path}: {error.strerror}.") from None
    log.warning("%s had other settings, code, data or parents. It is now %s.", path, target.name)


def replace(path: Path, source: Path | None, *, is_taken: bool) -> str | None:
    """Renames the run at `path`, if it `is_taken`, and puts the run `source` there, if any.

    Returns:
        `path`, if it now holds that run. A folder of other files is left alone.
    """
    if is_taken:
        rename(path)
    if not source or (path.exists() and (path.is_file() or storage.list_names(path))):
        return None
    try:
        if source in list_earlier(path):
            source.rename(path)
        else:
            _copy_run(source, path)
    except OSError as error:
        raise ConfigError(f"reuse=true: cannot copy {source} to {path}: {error}.") from None
    return str(path)


def _copy_run(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    skipped = shutil.ignore_patterns(lock.LOCK_FILE, TAGS_FILE, "export")
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        draft = shutil.copytree(source, Path(scratch, "run"), False, skipped, _link_or_copy)
        Path(draft).rename(path)


def _link_or_copy(source: str, target: str) -> None:
    """Checkpoints are never changed in place, so two runs can share one file."""
    if source.endswith(".safetensors"):
        with suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)
