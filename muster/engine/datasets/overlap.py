"""Records which examples a run trains on, and finds those among the examples that are scored."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from muster.contracts import DataError, Examples, MusterError
from muster.data.holdout.splitter import Holdout, Splitter
from muster.data.splits import Subset
from muster.engine.experiment import Experiment
from muster.engine.task_bundle import RESERVED, UNSEEN, TaskBundle
from muster.runs.folder import RunFolder, SplitRecord

Records = Mapping[str, SplitRecord]

UNKNOWN = "unknown/train"
"""An empty record that stands for the examples of a warm start that has recorded none."""

_INHERITED = "warm_start/"
_MAX_INHERITED = 100_000

log = logging.getLogger("muster")


def describe_splits(experiment: Experiment, inherited: Records) -> dict[str, SplitRecord]:
    """Returns the content of splits.json. `inherited` are a warm start's training examples."""
    records = {
        bundle.prefix + name: record
        for bundle in experiment.tasks.values()
        for name, split in bundle.splits.items()
        if name != UNSEEN and (name != "train" or bundle.config.trains)
        if (record := _describe(bundle.splitter, split))
    }
    own = {key for record in records.values() for key in (*record.files, *record.hashes)}
    for name, record in inherited.items():
        if max(len(record.files), len(record.hashes)) > _MAX_INHERITED:
            files, hashes = (
                [x for x in keys if x in own] for keys in (record.files, record.hashes)
            )
            record = SplitRecord(files, hashes)
        records[_INHERITED + name] = record
    return records


def read_trained(run: RunFolder, bundles: Mapping[str | None, TaskBundle]) -> Records | None:
    """Returns the examples that a run's weights were trained on, or None if that is unknown.

    Without splits.json, the run's split is made again, if `bundles` have its data unchanged.
    """
    with suppress(DataError):
        return {k: v for k, v in run.splits().items() if k.split("/")[-1] in ("train", RESERVED)}
    records = {}
    with suppress(MusterError, KeyError):
        config, by_fingerprint = run.config(), {b.data.fingerprint: b for b in bundles.values()}
        for name, section in (config.get("tasks") or {None: config}).items():
            bundle = by_fingerprint[run.data(name).fingerprint]
            splitter, own = bundle.splitter, bundle.config.data.entry.own
            train = splitter.split(Holdout.from_settings(section["data"], own))["train"]
            splitter.identify(train, may_read=train is not splitter.splits["train"])
            if record := _describe(splitter, train):
                records[f"{name}/train" if name else "train"] = record
        return records
    return None


def _find_trained_on(bundle: TaskBundle, split: str, count: int, trained: Records) -> list[int]:
    """Returns which of a split's first `count` examples are among the trained ones.

    They go by their content, or by their path if one side's content is not known.
    """
    if not trained:
        return []
    bundle.splitter.identify(bundle.splits[split], may_read=True)
    scored = _describe(bundle.splitter, bundle.splits[split]) or SplitRecord()
    hashes = {key for record in trained.values() for key in record.hashes}
    by_path = (record for record in trained.values() if not (record.hashes and scored.hashes))
    files = {file for record in by_path for file in record.files}
    found = {i for i, key in enumerate(scored.hashes[:count]) if key in hashes}
    return sorted(found | {i for i, file in enumerate(scored.files[:count]) if file in files})


def _mark_bundle(bundle: TaskBundle, split: str, count: int, found: list[int]) -> TaskBundle:
    """Warns of the result of `_find_trained_on`, and adds a split of the other examples."""
    if not found:
        return bundle
    others = np.setdiff1d(np.arange(count), found)
    rest = f"The metrics named unseen/… are those of the other {len(others):,}."
    log.warning(
        "The weights were trained on %s of the %s %s examples, so the score is too good. %s",
        *(f"{len(found):,}", f"{count:,}", bundle.prefix + split, rest if len(others) else ""),
    )
    unseen = {UNSEEN: Subset(bundle.splits[split], others)} if len(others) else {}
    return dataclasses.replace(bundle, splits={**bundle.splits, **unseen}, trained_on=len(found))


def warn_of_unknown(run: RunFolder) -> None:
    log.warning(
        "%s has no full record of what its weights were trained on, so they may have trained on "
        "these examples. The score would then be too good.",
        run.path,
    )


def read_inherited(experiment: Experiment, source: RunFolder, resumed: RunFolder | None) -> Records:
    """Returns the examples that a warm start from `source` was trained on."""
    if resumed:
        with suppress(DataError):
            kept = ((k, v) for k, v in resumed.splits().items() if k.startswith(_INHERITED))
            return {name.removeprefix(_INHERITED): record for name, record in kept}
    if (trained := read_trained(source, experiment.tasks)) is None:
        with suppress(DataError, KeyError):
            if {*source.result()["classes"]} & {*experiment.classes} or not experiment.classes:
                warn_of_unknown(source)
                return {UNKNOWN: SplitRecord()}
    return trained or {}


def mark_trained_on(
    experiment: Experiment,
    split: str,
    trained: Records,
    broadcast: Callable[[bytes], bytes] = bytes,
) -> Experiment:
    """Marks a split's examples that are among `trained`. `broadcast` gives the chief's finding."""
    tasks = {}
    for name, bundle in experiment.tasks.items():
        count = bundle.evaluated_size(split, experiment.trainer)
        found = json.dumps(_find_trained_on(bundle, split, count, trained)).encode()
        tasks[name] = _mark_bundle(bundle, split, count, json.loads(broadcast(found)))
    return dataclasses.replace(experiment, tasks=tasks)


def _describe(splitter: Splitter, examples: Examples) -> SplitRecord | None:
    contents, files = splitter.identify(examples).contents, splitter.list_names(examples) or []
    hashes = [] if contents is None else [f"{key:016x}" for key in contents.tolist()]
    return SplitRecord(files, hashes) if files or hashes else None
