"""Runs or resumes a sweep."""

from __future__ import annotations

import copy
import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from muster.contracts import ConfigError, DataError
from muster.contracts.errors import truncate_list
from muster.contracts.search import Search
from muster.engine import resume
from muster.engine.callbacks import preemption
from muster.runs import environment, plugin_code
from muster.runs.folder import SWEEP_FILE
from muster.runs.safety.run_dir import lock_run_dir
from muster.sweep import out_of_fold
from muster.sweep.dispatcher import Dispatcher, Runner
from muster.sweep.launchers import LauncherRunner
from muster.sweep.plan import SweepPlan
from muster.sweep.pool import WorkerPool
from muster.sweep.state import SweepState
from muster.sweep.trial import FINISHED

if TYPE_CHECKING:
    from muster.sweep.study import SweepStudy

_MAY_CHANGE_ON_RESUME = (
    "workers",
    "time_limit",
    "memory_limit",
    "trials",
    "finalists",
    "final_seeds",
)

log = logging.getLogger("muster")


def run_sweep(
    plan: SweepPlan,
    path: Path,
    origin: Mapping[str, Any],
    show: Callable[[SweepState], None],
    *,
    force: bool = False,
) -> tuple[SweepState, int]:
    """Runs the unfinished trials of the sweep in `path`, calling `show` several times a second.

    `origin` records how the sweep was launched, which is enough to rebuild the plan. Returns the
    final state, and the number of the signal that stopped the sweep, or 0.
    """
    with lock_run_dir(path, "sweep_dir", force=force), preemption.catch_signals() as stop:
        patch = environment.read_uncommitted()
        state = load_or_create_state(plan, path, origin, patch)
        study = _open_study(plan, state)
        state.save()
        plugin_code.save(path, patch)
        try:
            runner: Runner
            if plan.first.has_launcher_plugin:
                runner = LauncherRunner(plan.first.hydra, plan.search, path)
            else:
                runner = WorkerPool(plan.search, path / "logs")
            with closing(runner):
                Dispatcher(plan, state, study, runner).run(stop, show)
            out_of_fold.gather(state)
            failed = state.trials and not state.with_status("completed")
            state.status = "stopped" if stop.number else "failed" if failed else "completed"
        except BaseException as error:
            is_stop = isinstance(error, KeyboardInterrupt | resume.ChangedDataError)
            state.status = "stopped" if is_stop else "failed"
            for trial in state.with_status("running"):
                state.record_end(trial, None)
            raise
        finally:
            state.save()
            show(state)
        return state, stop.number


def load_or_create_state(
    plan: SweepPlan, path: Path, origin: Mapping[str, Any], patch: bytes = b""
) -> SweepState:
    header = {
        "id": secrets.token_hex(8),
        **origin,
        **environment.describe(patch),
        "code": plugin_code.hash_plugins(),
        **_describe_plan(plan),
    }
    if not (path / SWEEP_FILE).exists():
        state = SweepState(path, header)
        for point in chain.from_iterable(map(plan.space.repeat, plan.points)):
            state.add(plan.space.overrides_for(point), point)
        return state
    state = SweepState.load(path)
    if lines := list_changes(plan, state):
        raise ConfigError(
            f"{state.path} holds a sweep with other settings:\n" + "\n".join(lines) + "\n"
            "  Choose another sweep_dir, or add reuse=true to keep the trials that still apply."
        )
    plugin_code.warn_of_changes(path, state.header)
    state.status = "running"
    renewed = ("search", "overrides", "plugins", "sources", "working_folder", "seal")
    state.header |= {key: header[key] for key in renewed}
    for trial in state.trials:
        # The sweep may have been killed between a trial's end and its record.
        if trial.status not in FINISHED and state.refresh(trial).get("status") in FINISHED:
            state.record_end(trial, None)
        elif trial.status not in FINISHED:
            trial.status, trial.error = "pending", None
    trained = (trial for trial in state.with_status(*FINISHED) if trial.step is not None)
    if lost := [trial.folder for trial in trained if not state.refresh(copy.copy(trial))]:
        log.warning(
            "These trials keep their recorded scores, but their folders are gone or damaged: %s.",
            truncate_list(lost),
        )
    return state


def _describe_plan(plan: SweepPlan) -> dict[str, Any]:
    return {
        "search": plan.first.sweep.search.to_dict(),
        "swept": [*plan.space.swept, *plan.space.repeat({})[0]],
        "space": plan.space.describe(),
        "objectives": [{"metric": metric, "goal": goal} for metric, goal in plan.objectives],
        "first_config": plan.first.config,
    }


def list_changes(plan: SweepPlan, state: SweepState) -> list[str]:
    """Returns a line for each difference that keeps the plan from resuming this sweep."""
    header, before = _describe_plan(plan), state.header
    swept = tuple(header["swept"])
    try:
        lines = resume.diff_configs(header["first_config"], before["first_config"], swept)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"{state.path / SWEEP_FILE} is damaged: its config lacks {error}."
        ) from None
    if header["space"] != before["space"]:
        lines.append(f"  swept: {' '.join(before['space'])} -> {' '.join(header['space'])}")
    lines += [
        f"  search.{name}: {before['search'][name]} -> {value}"
        for name, value in header["search"].items()
        if name not in _MAY_CHANGE_ON_RESUME and before["search"].get(name, value) != value
    ]
    return lines


def _open_study(plan: SweepPlan, state: SweepState) -> SweepStudy | None:
    if not isinstance(plan.search, Search):
        return None
    from muster.sweep.study import SweepStudy

    if plan.search.storage_env is None:
        state.save()  # sweep.json must precede the study's file, since it identifies the folder.
    return SweepStudy.open(plan.search, plan.space, state)
