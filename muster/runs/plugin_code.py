"""Keeps a copy and a hash of the user's code that a launch has used, and names later changes."""

from __future__ import annotations

import ast
import hashlib
import logging
import math
import os
import shlex
import sys
import sysconfig
import weakref
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from muster.compat import remote
from muster.contracts import DataError
from muster.contracts.errors import truncate_list
from muster.registry import plugins
from muster.runs import storage, trust
from muster.runs.folder import RunFolder
from muster.runs.storage import AnyPath

Hashes = dict[str, dict[str, str]]
"""By plug-in: the SHA-256 of each of its files, by its path from where it is imported."""

_MAX_PATCH_BYTES = 2**24
_MAX_FILES = 300

log = logging.getLogger("muster")

# An edit does not change a module that is already running, so each is read only once.
_snapshots: weakref.WeakKeyDictionary[ModuleType, dict[str, bytes]] = weakref.WeakKeyDictionary()


def hash_plugins() -> Hashes:
    """Hashes each plug-in in use, with the modules beside it that it imports."""
    return {plugin: _hash_files(files) for plugin, files in _read_plugins().items()}


def save(root: AnyPath, patch: bytes) -> None:
    """Copies the plug-ins and a patch into a run's or a sweep's folder, under their hashes."""
    if 0 < len(patch) <= _MAX_PATCH_BYTES:
        name = f"uncommitted-{hashlib.sha256(patch).hexdigest()[:12]}.patch"
        storage.write_atomic(root / plugins.RECORDED_CODE / name, patch)
    for files in _read_plugins().values():
        folder = _copy_folder(root, _hash_files(files))
        for name, content in files.items():
            if not storage.exists(folder / name):
                storage.write_atomic(folder / name, content)


def compare_with_run(folder: RunFolder) -> None:
    """Warns if the plug-ins in use differ from those of any launch that has trained the run."""
    launches, end = [first := folder.environment(), *first["resumes"]], math.inf
    with suppress(DataError, KeyError):
        end = folder.result()["step"]
    for launch in reversed(launches):
        start = launch.get("from_step", 0)
        if isinstance(start, int) and isinstance(end, int | float) and start < end:
            if warn_of_changes(folder.path, launch, f" up to step {end}" if end < math.inf else ""):
                return
            end = start


def warn_of_changes(root: AnyPath, launch: Mapping[str, Any], when: str = "") -> bool:
    """Compares the plug-ins in use with a launch's, and returns whether they differ."""
    now = {name: sha for files in hash_plugins().values() for name, sha in files.items()}
    changed = {
        plugin: names
        for plugin, files in launch.get("code", {}).items()
        if (names := [name for name, sha in files.items() if now.get(name, sha) != sha])
    }
    if changed:
        listed = truncate_list(dict.fromkeys(name for names in changed.values() for name in names))
        log.warning(
            "The plug-in code has changed since %s used it%s: %s. Results may differ.%s",
            *(root, when, listed, describe_copies(root, launch, changed)),
        )
    return bool(changed)


def describe_copies(root: AnyPath, launch: Mapping[str, Any], wanted: Container[str]) -> str:
    """Returns a line that says how to run the copies of some plug-ins, if there are any."""
    paths: dict[str, str] = {}
    for plugin, files in launch.get("code", {}).items():
        if plugin in wanted and (top := next(iter(files), "").partition("/")[0]):
            paths.setdefault(top, str(_copy_folder(root, files) / top))
    flags = shlex.join(word for path in paths.values() for word in ("--plugin", path))
    how = "download it, and name it as in" if remote.is_remote(root) else "add"
    return f"\n  To run the recorded code, {how}: {flags}" if flags else ""


def restore(root: AnyPath, launch: Mapping[str, Any]) -> list[str]:
    """Returns the plug-ins that run a launch's code as it was, if this user has signed that code.

    One whose files are unchanged is named as before. Any other's copy is checked by its hashes,
    and put where nothing else from the run's folder can be imported with it.
    """
    code = launch.get("code", {})
    if not (trust.is_signed(launch) and code and launch.get("code_seal") == trust.sign_code(code)):
        return []
    restored = []
    for plugin, hashes in code.items():
        if os.path.isabs(plugin) and _read_verified(Path(plugin).parent, hashes):
            restored.append(plugin)
        elif files := _read_verified(_copy_folder(root, hashes), hashes):
            folder = _copy_folder(trust.state_folder(), hashes)
            for name, content in files.items():
                storage.write_atomic(folder / name, content)
            restored.append(str(folder / next(iter(files)).partition("/")[0]))
        else:
            raise DataError(f"The copy of {plugin} in {_copy_folder(root, hashes)} is damaged.")
    return restored


def _read_verified(folder: AnyPath, hashes: Mapping[str, str]) -> dict[str, bytes] | None:
    with suppress(OSError):
        files = {name: remote.read_bytes(folder / name) for name in hashes}
        return files if _hash_files(files) == hashes else None
    return None


def _copy_folder(root: AnyPath, hashes: Mapping[str, str]) -> AnyPath:
    return root / plugins.RECORDED_CODE / storage.hash_json(hashes)[:12]


def _hash_files(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _read_plugins() -> dict[str, dict[str, bytes]]:
    """Leaves out a module that belongs to an earlier plug-in."""
    found: dict[str, dict[str, bytes]] = {}
    for plugin in plugins.in_use():
        # A class that `type` has made may claim to be from `abc`.
        if (
            not (module := plugins.find_module(plugin))
            or module.__name__ in sys.stdlib_module_names
        ):
            continue
        if module not in _snapshots:
            _snapshots[module] = _read_module(module)
        if _snapshots[module] and not any(
            _snapshots[module].items() <= files.items() for files in found.values()
        ):
            found[plugin] = _snapshots[module]
    return found


def _read_module(module: ModuleType) -> dict[str, bytes]:
    """Returns the module's file or package, and then what it imports from the same place."""
    file = Path(str(module.__file__)).absolute()
    base = file.parents[module.__name__.count(".") + (file.name == "__init__.py")]
    is_installed = str(base) in map(sysconfig.get_path, ("purelib", "platlib"))
    files: dict[str, bytes] = {}
    tops = [file.relative_to(base).parts[0].removesuffix(".py")]
    for top in tops:  # The list grows on the way.
        for path in _list_sources(base, top, file):
            with suppress(OSError, SyntaxError, ValueError):
                files[str(path.relative_to(base))] = source = path.read_bytes()
                tops += [] if is_installed else sorted(_list_imports(source) - {"muster", *tops})
    return files


def _list_sources(base: Path, top: str, plugin: Path) -> list[Path]:
    """Returns the files of a module or a package in `base`. A library is too large to count."""
    loaded = getattr(sys.modules.get(top), "__file__", None)
    if plugin.parent == base and top == plugin.name.removesuffix(".py"):
        return [plugin]
    if loaded and not os.path.abspath(loaded).startswith(str(base / top)):
        return []
    if (base / f"{top}.py").is_file():
        return [base / f"{top}.py"]
    is_package = top in sys.modules or (base / top / "__init__.py").is_file()
    files = sorted(islice((base / top).rglob("*.py"), _MAX_FILES + 1)) if is_package else []
    return files if len(files) <= _MAX_FILES else []


def _list_imports(source: bytes) -> set[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}
