"""Follows a run's parents back, wherever their folders are now."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

from muster.contracts import MusterError
from muster.runs import checkpoints, storage
from muster.runs.folder import RunFolder
from muster.runs.query import index
from muster.runs.query.summary import Parent, RunSummary, read_run

Location = Literal["found", "moved", "changed", "missing", "unverified"]


@dataclass(frozen=True)
class Ancestor:
    """A parent run, or pretrained weights.

    Attributes:
        depth: 1 for the run's own parents, 2 for theirs, and so on.
        key: The setting that named it, `muster.load`, or `pretrained`.
        source: The run's folder today, or else where it was. For weights, their name or file.
        location: `changed` means that the run no longer has those weights, and `unverified` that
            only a path was recorded.
    """

    depth: int
    key: str
    source: str
    location: Location | None = None
    reference: str | None = None
    step: int | None = None
    weights_sha256: str | None = None
    revision: str | None = None


class Lineage:
    """Looks for a parent at its recorded path, beside its child, and then under `paths`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = [*paths, *filter(os.path.isdir, index.DEFAULT_PATHS)]
        self._read_launch_id = cache(_read_launch_id)

    def trace(self, run: RunSummary, children: Sequence[str] = ()) -> Iterator[Ancestor]:
        """Yields each parent, followed by its own ancestors."""
        depth, children = len(children) + 1, [*children, storage.absolute(run.path)]
        for origin in run.pretrained:
            name, sha, revision = map(origin.get, ("source", "sha256", "revision"))
            yield Ancestor(depth, "pretrained", str(name), weights_sha256=sha, revision=revision)
        if not run.muster_code and (source := run.settings.get("model.pretrained")):
            yield Ancestor(depth, "pretrained", str(source))  # The first release has only its name.
        for parent in list_parents(run):
            path = self.find(parent, run.path)
            yield Ancestor(
                *(depth, parent.key or "muster.load", path or parent.run, _classify(parent, path)),
                *(parent.reference, parent.step, parent.weights_sha256),
            )
            if path and storage.absolute(path) not in children:
                yield from self.trace(read_run(path, ["result.json"]), children)

    def find(self, parent: Parent, child: str) -> str | None:
        """Returns the parent's folder today, if it can be found."""
        if not parent.launch_id:
            with suppress(MusterError):
                return parent.run if storage.exists(storage.to_path(parent.run)) else None
            return None
        if self._read_launch_id(parent.run) == parent.launch_id:
            return parent.run
        for path in _list_siblings(child):
            if self._read_launch_id(path) == parent.launch_id:
                return path
        return self._by_launch_id.get(parent.launch_id)

    @cached_property
    def _by_launch_id(self) -> dict[str | None, str]:
        runs = index.find_runs(self._paths) if self._paths else []
        return {self._read_launch_id(run.path): run.path for run in runs[::-1]}


def list_parents(run: RunSummary) -> list[Parent]:
    if run.muster_code or not (path := run.settings.get("trainer.warm_start")):
        return run.parents
    return [Parent(str(path), "trainer.warm_start")]  # The first release recorded no more.


def _classify(parent: Parent, path: str | None) -> Location:
    if not (path and parent.launch_id):
        return "unverified" if path else "missing"
    if parent.step is not None:
        folder = checkpoints.step_path(RunFolder(storage.to_path(path)).checkpoints, parent.step)
        if not storage.exists(folder / checkpoints.MARKER):
            return "changed"
    return "found" if storage.absolute(path) == parent.run else "moved"


def _list_siblings(path: str) -> list[str]:
    folder = os.path.dirname(os.path.normpath(path))
    with suppress(OSError):
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder or "."))]
    return []


def _read_launch_id(path: str) -> str | None:
    with suppress(MusterError):
        return RunFolder(storage.to_path(path)).launch_id()
    return None
