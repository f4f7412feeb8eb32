"""Summarizes runs and sweeps for listings. A damaged run is reported, and raises no error."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeGuard, TypeVar, get_args

import msgspec

from muster.compat import remote
from muster.contracts import DataError
from muster.runs import lock, settings, storage
from muster.runs.folder import SWEEP_FILE, TAGS_FILE, RunFolder, convert, read_versioned_json
from muster.runs.query import evaluations, rankings
from muster.runs.storage import AnyPath, to_path

_StoredStatus = Literal["completed", "running", "stopped", "pruned", "diverged", "failed"]
STATUSES = (*get_args(_StoredStatus), "pending", "dead", "damaged")

T = TypeVar("T")


class TrialSummary(msgspec.Struct):
    """A trial's entry in sweep.json."""

    number: int
    status: str
    overrides: list[str]
    params: dict[str, Any]
    folder: str | None = None
    scores: list[int | float | None] | None = None
    error: str | None = None
    final: bool = False


class Parent(msgspec.Struct):
    """A run that another has started from or learnt from, as environment.json records it.

    Attributes:
        run: Its folder at the time.
        key: The setting that named it. None if a component has loaded it.
        reference: `best:SWEEP` or `tag:NAME`, if it was named so.
        launch_id: Identifies the run wherever its folder is.
    """

    run: str
    key: str | None = None
    reference: str | None = None
    launch_id: str | None = None
    step: int | None = None
    weights_sha256: str | None = None


@dataclass(frozen=True, eq=False)
class SweepSummary:
    """A sweep folder.

    Attributes:
        objectives: The (metric, goal) pairs of a multi-objective search. Otherwise empty.
        pareto_front: The numbers of the trials on that search's Pareto front.
        trials: The trials, by folder name.
        best_trials: The numbers of the winning config's trials, the best first.
    """

    path: str
    status: str
    command: list[str]
    plugins: list[str]
    search: str
    swept: list[str]
    objectives: list[tuple[str, str]]
    pareto_front: list[int]
    trials: dict[str, TrialSummary]
    best_trials: list[int]


@dataclass(eq=False)
class RunSummary:
    """A run folder, or a trial that has none.

    Attributes:
        score: The best value of `metric`, which it had at `best_step`.
        metrics: The metrics of the last evaluation.
        best_metrics: Those at `best_step`.
        test_metrics: Those from `muster evaluate --split test`, of the same weights and data.
        sizes: The number of examples in each split.
        examples_per_s: The training throughput.
        input_wait: The fraction of the training time that was spent waiting for input.
        ranking: Names the metric and the data. Only runs with the same ranking are comparable.
        rank: The position in that ranking, among the selected runs that completed.
        code: The hashes of the plug-ins' files in its first launch.
        muster_code: The hash of Muster's own code in that launch.
        data_name: How the data source has described its data.
        fingerprint: That of the data.
        holdout: How the validation examples were chosen by their hashes, if they were.
        reuse_key: The hash of its config, code, data and parents, unless a resume has changed any.
        has_files: Whether the run has a readable folder.
    """

    path: str
    status: str = "damaged"
    error: str | None = None
    step: int | None = None
    steps: int | None = None
    metric: str | None = None
    goal: str | None = None
    score: float | None = None
    best_step: int | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    best_metrics: dict[str, float | None] = field(default_factory=dict)
    examples_per_s: float | None = None
    input_wait: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    started: str | None = None
    tags: list[str] = field(default_factory=list)
    ranking: str | None = None
    rank: int | None = None
    sweep: SweepSummary | None = None
    trial: TrialSummary | None = None
    has_files: bool = True
    code: dict[str, str] = field(default_factory=dict)
    muster_code: str | None = None
    data_name: str | None = None
    fingerprint: str = ""
    holdout: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    test_metrics: dict[str, float | None] = field(default_factory=dict)
    parents: list[Parent] = field(default_factory=list)
    pretrained: list[dict[str, str]] = field(default_factory=list)
    reuse_key: str | None = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(to_path(self.path))


class _Best(msgspec.Struct):
    metric: str
    goal: Literal["max", "min"]
    value: int | float | None = None
    step: int | None = None


class _Result(msgspec.Struct):
    """The fields of result.json that a listing needs."""

    status: _StoredStatus
    step: int
    best: _Best
    metrics: dict[str, Any]
    best_metrics: dict[str, Any] = {}
    steps: int | None = None
    error: str | None = None
    timing: dict[str, Any] | None = None
    examples: dict[str, int] = {}


class _Data(msgspec.Struct):
    fingerprint: str
    holdout: str | None = None


class _Resume(msgspec.Struct):
    reuse_key: str | None = None


class _Environment(msgspec.Struct):
    started: str
    data: _Data
    code: dict[str, dict[str, str]] = {}
    data_name: str | None = None
    muster_sha256: str | None = None
    parents: list[Parent] = []
    pretrained: list[dict[str, str]] = []
    reuse_key: str | None = None
    resumes: list[_Resume] = []


def is_number(value: Any) -> TypeGuard[float]:
    """Returns whether the value is a finite number. A bool is not one."""
    return math.isfinite(value) if type(value) is float else type(value) is int


def read_run(path: str, names: Collection[str]) -> RunSummary:
    """Summarizes a folder whose files are `names`. An unreadable file is reported in `error`."""
    run, folder = RunSummary(path), to_path(path)
    problems = []
    for read in (_read_settings, _read_result, _read_environment):
        try:
            read(run, folder)
        except DataError as error:
            problems.append(str(error))
    if problems and "result.json" not in names and _seems_locked(folder):
        run.status = "running"  # It is writing its first files.
    elif "data.json" in names and not {"result.json", "environment.json"} & {*names}:
        run.status, run.error = "failed", "The data has bad examples, which data.json lists."
    elif problems:
        run.status, run.error, run.ranking = "damaged", problems[0], None
    if evaluations.FOLDER in names:
        tested = (x for x in evaluations.list_matching(run, "test") if x.is_on_own_data)
        run.test_metrics = next((_to_numbers(x.metrics) for x in tested), {})
    if TAGS_FILE in names:
        try:
            run.tags = RunFolder(folder).tags()
        except DataError as error:  # Damaged tags do not invalidate the result.
            run.error = run.error or str(error)
    return run


def read_sweep(path: str) -> SweepSummary:
    """Summarizes a sweep folder. Raises DataError if its sweep.json is damaged."""
    content = read_versioned_json(file := to_path(path) / SWEEP_FILE)
    try:
        status = str(content["status"])
        trials = msgspec.convert(content["trials"], list[TrialSummary])
        # A sweep over tasks also lists several objectives, but each trial has only one.
        objectives = content["objectives"] if "pareto" in content else []
        best = content.get("best")  # The first release has no `best_trials`.
        return SweepSummary(
            path,
            "dead" if status == "running" and not lock.is_locked(file.parent) else status,
            list(map(str, content["command"])),
            list(map(str, content["plugins"])),
            str(content["search"]["name"]),
            list(map(str, content["swept"])),
            [(str(entry["metric"]), str(entry["goal"])) for entry in objectives],
            list(content.get("pareto") or []),
            {trial.folder or f"{trial.number:03d}": trial for trial in trials},
            list(map(int, content.get("best_trials", [best["number"]] if best else []))),
        )
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise DataError(f"Cannot read {file}: a field is missing or wrong ({error}).") from None


def attach_sweep(run: RunSummary, sweep: SweepSummary, name: str) -> None:
    """Updates a trial's summary from sweep.json, which knows why its process ended."""
    run.sweep, run.trial = sweep, sweep.trials.get(name)
    if (trial := run.trial) is None:
        return
    if not run.has_files:
        gone = trial.status == "running" and sweep.status != "running"
        run.status, run.error = "dead" if gone else trial.status, trial.error
        run.settings = dict(trial.params)
        if trial.status == "completed":
            run.status, run.error = "damaged", f"{run.path} is gone, though the trial completed."
    elif trial.status == "failed" and run.status in ("dead", "stopped"):
        run.status, run.error = "failed", trial.error
    elif trial.status == run.status:
        run.error = run.error or trial.error


def map_runs(function: Callable[[RunSummary], T], runs: Sequence[RunSummary]) -> list[T]:
    """Applies a function that opens a run's folder. Those in buckets are opened concurrently."""
    if any(remote.is_url(run.path) for run in runs):
        return storage.map_concurrently(function, runs)
    return list(map(function, runs))


def _seems_locked(folder: AnyPath) -> bool:
    try:
        return lock.is_locked(folder)
    except DataError:
        return False


def _read_settings(run: RunSummary, folder: AnyPath) -> None:
    # In a bucket, parsing the YAML takes less time than a request for its JSON copy.
    config = settings.read_config(folder, ("task", "trainer"), cached=not remote.is_remote(folder))
    run.settings = settings.flatten_config(config)


def _read_result(run: RunSummary, folder: AnyPath) -> None:
    result = _read_as(_Result, folder / "result.json")
    unlocked = result.status == "running" and not lock.is_locked(folder)
    if unlocked:  # The run may have ended between the read and the lock check.
        result = _read_as(_Result, folder / "result.json")
    run.status = "dead" if unlocked and result.status == "running" else result.status
    run.error, run.step, run.steps = result.error, result.step, result.steps
    run.metric, run.goal, run.best_step = result.best.metric, result.best.goal, result.best.step
    run.score = _number_or_none(result.best.value)
    run.metrics = _to_numbers(result.metrics)
    best = result.best_metrics
    if not best and result.best.step is not None:  # The first release has them only in its log.
        with suppress(OSError):
            is_last = result.best.step == result.step
            best = (
                result.metrics if is_last else RunFolder(folder).find_evaluation(result.best.step)
            )
    run.best_metrics, run.sizes = _to_numbers(best), result.examples
    if result.timing:
        run.examples_per_s = _number_or_none(result.timing.get("examples_per_s"))
        run.input_wait = _number_or_none(result.timing.get("input_wait"))


def _read_environment(run: RunSummary, folder: AnyPath) -> None:
    environment = _read_as(_Environment, folder / "environment.json")
    run.fingerprint, run.holdout = environment.data.fingerprint, environment.data.holdout
    run.started, run.ranking = environment.started, rankings.name_ranking(run)
    run.code = {name: sha for files in environment.code.values() for name, sha in files.items()}
    run.muster_code, run.parents = environment.muster_sha256, environment.parents
    run.pretrained, run.data_name = environment.pretrained, environment.data_name
    if all(resume.reuse_key == environment.reuse_key for resume in environment.resumes):
        run.reuse_key = environment.reuse_key


def _read_as(schema: type[T], path: AnyPath) -> T:
    return convert(read_versioned_json(path), schema, path)


def _number_or_none(value: Any) -> float | None:
    return value if is_number(value) else None


def _to_numbers(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    return {name: _number_or_none(value) for name, value in metrics.items()}
