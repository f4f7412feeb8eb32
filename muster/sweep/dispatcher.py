"""Hands a sweep's trials to the workers, and records how they end."""

from __future__ import annotations

import copy
import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from muster.contracts import ConfigError, DataError
from muster.data.holdout.splitter import HOLDOUT_KEYS
from muster.engine import resume
from muster.engine.callbacks import preemption
from muster.registry import entries
from muster.runs import trust
from muster.runs.folder import RunFolder, keep_first_holdout
from muster.sweep.finalists import add_final_trials
from muster.sweep.launchers import LauncherRunner
from muster.sweep.plan import SweepPlan
from muster.sweep.pool import Reply, Request, WorkerPool
from muster.sweep.state import SweepState
from muster.sweep.trial import FINISHED, TrialRecord

if TYPE_CHECKING:
    from muster.sweep.study import SweepStudy

Runner = WorkerPool | LauncherRunner

_SWEEP_SETTING = re.compile(r"\+*(search|sweep_dir|hydra)[./=]")

log = logging.getLogger("muster")


class Dispatcher:
    """Keeps the runner busy, and the sweep's state and the study up to date."""

    def __init__(
        self, plan: SweepPlan, state: SweepState, study: SweepStudy | None, runner: Runner
    ) -> None:
        self._plan, self._state, self._study, self._runner = plan, state, study, runner
        self._warned: set[str] = set()
        self._first = keep_first_holdout(copy.deepcopy(state.header["first_config"]))
        self._earlier: dict[str, str] = {}  # For each data set, an earlier launch's trial.
        for trial in state.with_status(*FINISHED)[::-1]:
            with suppress(DataError):
                config = (folder := RunFolder(state.path / trial.folder)).config()
                if all(folder.data(name) for name in config.get("tasks", [None])):
                    self._earlier[_describe_data(config)] = str(folder.path)

    def run(self, stop: preemption.StopRequest, show: Callable[[SweepState], None]) -> None:
        state = self._state
        while True:
            if stop.number:
                self._runner.stop()
            else:
                self._start_more()
            if not (running := state.with_status("running")):
                return
            for trial in running:
                state.refresh(trial)
            show(state)
            for number, reply in self._runner.wait(0.2).items():
                self._record_end(state.trials[number], reply)

    def _start_more(self) -> None:
        requests: dict[int, Request] = {}
        while len(requests) < self._runner.capacity() and (trial := self._next_trial()):
            trial.status = "running"
            try:
                requests[trial.number] = self._make_request(trial)
            except ConfigError as error:  # Only the corners of the space were validated.
                self._record_end(trial, {"error": str(error), "warnings": []})
        if requests:
            self._state.save_if_due()
            self._runner.start(requests)

    def _next_trial(self) -> TrialRecord | None:
        state, study = self._state, self._study
        trial = next((trial for trial in state.trials if trial.status == "pending"), None)
        if study and trial:
            study.reopen(trial)
        elif study and study.has_budget():
            trial = study.ask()
        if trial or state.with_status("running"):
            return trial
        return next(iter(add_final_trials(self._plan, state)), None)

    def _make_request(self, trial: TrialRecord) -> Request:
        composed, header = self._plan.compose(trial.overrides), self._state.header
        folder = RunFolder(self._state.path / trial.folder)
        lines = [line for line in trial.overrides if not _SWEEP_SETTING.match(line)]
        origin = {"program": header["program"], "command": [*header["flags"], *lines]}
        origin |= {"plugins": header["plugins"], "choices": composed.choices}
        origin["seal"] = trust.sign_launch(origin)
        config = composed.config
        if not any(key.endswith("holdout_method") for key in trial.params):
            config = resume.keep_holdout_method(composed.run, self._first).to_dict()
        return {
            "config": {**config, "run_dir": str(folder.path)},
            "same_data_as": self._earlier.get(_describe_data(config)),
            "origin": origin | {"sweep": {"id": header["id"], "trial": trial.number}},
            "search": header["search"],
            # With repeats, the study prunes between a config's runs, and not within one.
            "study_number": None if self._plan.space.repeats else trial.study_number,
            "fresh": folder.started,
            "named_runs": composed.run.named_runs,
            "reuse": composed.run.reuse and not folder.started,
        }

    def _record_end(self, trial: TrialRecord, reply: Reply) -> None:
        if reply.get("data_has_changed"):
            trial.status = "pending"
            raise resume.ChangedDataError(reply["error"])
        self._state.record_end(trial, reply["error"])
        if reply.get("is_refused") and not self._study:
            self._skip_repeats(trial)
        self._state.save_if_due()
        if self._study:
            self._study.tell(trial)
        for warning in reply["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("Trial %d: %s", trial.number, warning)

    def _skip_repeats(self, failed: TrialRecord) -> None:
        """Fails a config's other seeds and folds, once two were refused for the same reason."""
        repeats = [x for x in self._state.trials if x.config_params == failed.config_params]
        if sum(x.error == failed.error and x.step is None for x in repeats) > 1:
            for trial in (x for x in repeats if x.status == "pending"):
                trial.status, trial.error = "failed", failed.error


def _describe_data(config: Mapping[str, Any]) -> str:
    """Returns a text that is the same for trials that must find the same data."""
    described = []
    for section in config.get("tasks", {"": config}).values():
        data = {k: v for k, v in section["data"].items() if v not in (None, "auto")}
        task = {k: section["task"].get(k) for k in ("name", "loss", "metric")}  # They type labels.
        task = {k: v for k, v in task.items() if v not in (None, "auto", [])}
        own = entries.find("data", data["name"]).own
        unread = {*HOLDOUT_KEYS} - {"group", *own}
        described.append([task, {k: v for k, v in data.items() if k not in unread}])
    return json.dumps(described, sort_keys=True)
