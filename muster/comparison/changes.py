"""Lists what differs between two runs: settings, code, data, parents and the machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from muster.registry.values import format_value
from muster.runs.query import groups, rankings
from muster.runs.query.groups import Group
from muster.runs.query.summary import RunSummary

_MACHINE = ("platform", "cpu", "devices", "threads", "precision", "deterministic", "xla", "eager")


class Change(NamedTuple):
    """`kind` is settings, code, data, parents or environment."""

    kind: str
    name: str
    before: Any
    after: Any


def list_changes(before: Group, after: Group) -> list[Change]:
    old, new = (_describe(group.first) for group in (before, after))
    old["settings"], new["settings"] = (_read_settings(group) for group in (before, after))
    return [change for kind in old for change in _compare(kind, old[kind], new[kind])]


def _read_settings(group: Group) -> dict[str, Any]:
    settings = groups.read_config(group.first)
    for key in ("seed", "data.holdout_seed", "data.fold"):
        values = sorted({run.settings.get(key) for run in group.scored}, key=lambda x: x or 0)
        settings[key] = ",".join(map(format_value, values)) if values[1:] else values[0]
    return settings


def _describe(run: RunSummary) -> dict[str, Mapping[str, Any]]:
    launch = run.folder.environment()
    git = launch.get("git") or {}
    code = {"Muster": run.muster_code, "git commit": git.get("commit"), **run.code}
    code["uncommitted changes"] = git.get("diff_sha256")
    data = {"name": rankings.name_data(run), "fingerprint": run.fingerprint}
    sizes = {} if run.settings.get("data.folds") else run.sizes
    parents = {parent.key or parent.run: parent.weights_sha256 for parent in run.parents}
    parents |= {str(x.get("source")): x.get("revision") or x.get("sha256") for x in run.pretrained}
    return {
        "settings": {},
        "code": code,
        "data": data | {f"{split} examples": count for split, count in sizes.items()},
        "parents": parents,
        "environment": {
            **launch.get("versions", {}),
            **{x: launch[x] for x in _MACHINE if x in launch},
        },
    }


def _compare(kind: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """A setting that only one side has belongs to a choice that differs, or to a newer Muster."""
    only_shared = kind in ("settings", "environment")
    names = [name for name in old if name in new] if only_shared else [*{**old, **new}]
    pairs = ((name, old.get(name), new.get(name)) for name in names)
    return [Change(kind, name, before, after) for name, before, after in pairs if before != after]
