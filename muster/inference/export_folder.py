"""Puts an export's files in their folder, and leaves whatever else the user has there."""

from __future__ import annotations

import glob
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from muster.contracts import ConfigError, DataError
from muster.runs import storage
from muster.runs.safety.outputs import check_output

MARKER = "export.json"

# The first release's export.json does not list its files.
_UNLISTED_FILES = (
    *("saved_model.pb", "fingerprint.pb", "model.tflite"),
    *("variables/variables.index", "variables/variables.data-00000-of-00001"),
)

log = logging.getLogger("muster")


def check(folder: Path, kind: str, *, force: bool) -> None:
    """Refuses a folder that holds other files, unless it has an earlier export of this kind."""

    def is_own(path: Path) -> bool:
        record = storage.read_json(path / MARKER)
        return record.get("kind") == kind and "weights_sha256" in record

    if folder.is_file():
        raise ConfigError(f"--output {folder}: this is a file. Name a folder.")
    check_output(folder, f"--output {folder}", is_own, force=force)


def is_up_to_date(folder: Path, key: str) -> bool:
    """Returns whether the folder holds all the files of an export with this `reuse_key`."""
    with suppress(DataError, KeyError, TypeError):
        record = storage.read_json(folder / MARKER)
        return record["reuse_key"] == key and {*record["files"]} <= {*list_files(folder)}
    return False


def list_files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def measure_size(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in list_files(folder) if name != MARKER)


def list_versions(root: Path, *, force: bool) -> list[int]:
    """Returns the numbered folders that TensorFlow Serving would find, in order."""
    if root.is_file():
        raise ConfigError(f"--output {root}: this is a file. Name a folder.")
    names = storage.list_names(root) if root.exists() else []
    are_numbers = all(name.isdecimal() or name.startswith(".") for name in names)
    check_output(root, f"--output {root}", lambda _: are_numbers, force=force)
    return sorted(int(name) for name in names if name.isdecimal())


@contextmanager
def staging(folder: Path, *, force: bool) -> Iterator[tuple[Path, Path]]:
    """Yields a folder whose files move to `folder` if the block succeeds, and a scratch folder."""
    folder = folder.resolve()
    has_pattern = glob.has_magic(str(folder))  # TensorFlow would expand it.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        beside = None if has_pattern else folder.parent
        with tempfile.TemporaryDirectory(prefix=".muster-export.", dir=beside) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft, Path(scratch)
            _replace_files(draft, folder, force)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {folder}: {error.strerror or error}. Use --output."
        ) from None
    if has_pattern and (folder / "saved_model.pb").exists():
        log.warning(
            "TensorFlow takes [, * and ? in a path for a pattern. Move the export to load it."
        )


def _replace_files(draft: Path, folder: Path, force: bool) -> None:
    if not folder.exists():
        shutil.move(draft, folder)  # A server that watches for it never sees a part.
        return
    earlier, names = _list_earlier(folder), list_files(draft)
    for name in {*names} - {*earlier}:
        check_output(folder / name, f"--output {folder}", lambda _: False, force=force)
    for path in sorted(path for path in [draft, *draft.rglob("*")] if path.is_dir()):
        (folder / path.relative_to(draft)).mkdir(exist_ok=True)
    for name in {*earlier} - {*names}:
        (folder / name).unlink()
    for name in sorted(names, key=lambda name: name == MARKER):
        shutil.move(draft / name, folder / name)


def _list_earlier(folder: Path) -> list[str]:
    """Returns the files that are there, and that an earlier export has written."""
    with suppress(DataError, TypeError):
        if "weights_sha256" in (record := storage.read_json(folder / MARKER)):
            listed = {MARKER, *record.get("files", _UNLISTED_FILES)}
            return [name for name in list_files(folder) if name in listed]
    return []
