"""Creates and locks the folder of a run or a sweep, unless it holds other files."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from muster.compat import remote
from muster.contracts import ConfigError, DataError
from muster.runs import lock, settings, storage
from muster.runs.folder import SWEEP_FILE, RunFolder, list_step_folders, read_versioned_json
from muster.runs.safety import outputs
from muster.runs.safety.damaged import set_aside
from muster.runs.storage import AnyPath

_RUN_RECORDS = (
    *("config.yaml", "environment.json", "data.json", "splits.json", "result.json"),
    *("metrics.jsonl", "run.log", "per_example.npz", "predictions.npz"),
)
_SWEEP_RECORDS = (SWEEP_FILE, "study.sqlite3")


@contextmanager
def lock_run_dir(path: AnyPath, key: str, *, force: bool = False) -> Iterator[None]:
    """Creates and locks a folder. If nothing is then written to it, it is removed again.

    Args:
        path: The folder of a run or a sweep.
        key: The setting that named the folder: `run_dir` or `sweep_dir`.
        force: Accepts a folder of other files, and removes those that have the names of ours.
    """
    is_own, records = (_is_run, _RUN_RECORDS) if key == "run_dir" else (_is_sweep, _SWEEP_RECORDS)
    with ExitStack() as stack:
        try:
            with remote.os_errors(path):
                existed = path.exists()
                if isinstance(path, Path) and path.is_file():
                    raise NotADirectoryError(errno.ENOTDIR, "it is a file")
            is_forced = outputs.check_output(path, f"{key}={path}", is_own, force=force)
            with remote.os_errors(path):
                storage.make_folder(path)
            stack.enter_context(lock.hold_lock(path))
            for name in records if is_forced else ():
                storage.remove_file(path / name)
            for step in list_step_folders(path / "checkpoints").values() if is_forced else ():
                set_aside(path, step, f"{step} is not this run's.")
        except OSError as error:
            raise ConfigError(f"{key}={path}: cannot write there: {error.strerror}.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                if storage.list_names(path) == [lock.LOCK_FILE]:
                    storage.remove(path / lock.LOCK_FILE if existed else path)


def _is_run(path: AnyPath) -> bool:
    """Any project may have a config.yaml, so that alone proves nothing."""
    names = storage.list_names(path)
    for name, keys in (("environment.json", {"resumes"}), ("result.json", {"weights_sha256"})):
        with suppress(DataError):
            if name in names and storage.read_json(path / name).keys() >= {"format", *keys}:
                return "config.yaml" in names
    # A launch that was refused or killed has written only its first files.
    is_begun = {name for name in names if name[0] != "."} <= {"config.yaml", "data.json"}
    if is_begun and "data.json" in names:
        is_begun = read_versioned_json(path / "data.json").keys() & {"problems", "tasks"} != set()
    elif is_begun:
        is_begun = settings.CACHE in names or lock.LOCK_FILE in names
    return is_begun and bool(RunFolder(path).config())


def _is_sweep(path: AnyPath) -> bool:
    if SWEEP_FILE not in storage.list_names(path):
        return False
    content = remote.read_bytes(path / SWEEP_FILE)  # A damaged one is reported when it is read.
    return b'"format"' in content and b'"first_config"' in content
