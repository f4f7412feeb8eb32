"""Records every trial's overrides, status and score in sweep.json."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from muster.contracts import DataError, MusterError
from muster.runs.folder import (
    SWEEP_FILE,
    RunFolder,
    convert,
    read_versioned_json,
    write_versioned_json,
)
from muster.runs.query.summary import read_run
from muster.sweep import ranking
from muster.sweep.trial import TrialRecord

_ALWAYS_SAVED = 100  # trials
_SHARE_FOR_SAVING = 0.02  # of the time


class _Objective(msgspec.Struct):
    metric: str
    goal: Literal["max", "min"]


class _Stored(msgspec.Struct):
    """The fields of sweep.json that a resume needs."""

    id: str
    status: str
    trials: list[TrialRecord]
    objectives: list[_Objective]
    search: dict[str, Any]
    first_config: dict[str, Any]
    sources: dict[Literal["config_dir", "config_path", "config_name"], str | None]
    program: str
    working_folder: str
    command: list[str]
    overrides: list[str]
    plugins: list[str]
    flags: list[str]
    swept: list[str]
    space: list[str]
    code: dict[str, dict[str, str]] = {}


@dataclass
class SweepState:
    """The contents of sweep.json. Where a trial's folder disagrees with it, the folder wins."""

    path: Path
    header: dict[str, Any]  # How the sweep was launched, and its objectives.
    trials: list[TrialRecord] = field(default_factory=list)
    status: str = "running"
    _next_save: float = 0.0

    @classmethod
    def load(cls, path: Path) -> SweepState:
        content = read_versioned_json(file := path / SWEEP_FILE)
        trials = convert(content, _Stored, file).trials
        others = ("trials", "status", "best", "best_trials", "pareto")
        header = {key: value for key, value in content.items() if key not in others}
        if any(x.number != i or x.folder != f"{i:03d}" for i, x in enumerate(trials)):
            raise DataError(f"Cannot read {file}: its trials are not numbered in order.")
        state = cls(path, header, trials, content["status"])
        for trial in state.with_status("completed"):
            trial.ranking = trial.ranking or state._read_ranking(trial)
        return state

    def save(self) -> None:
        start, best = time.monotonic(), self.best()
        content = {"status": self.status, **self.header}
        content |= {"trials": list(map(vars, self.trials)), "best": best and vars(best)}
        if self.multi_objective:
            content["pareto"] = [trial.number for trial in self.pareto_front()]
        else:
            content["best_trials"] = [trial.number for trial in self.list_best_trials()]
        write_versioned_json(self.path / SWEEP_FILE, content)
        self._next_save = start + (time.monotonic() - start) / _SHARE_FOR_SAVING

    def save_if_due(self) -> None:
        """A large grid is saved less often. Its trials' folders tell a resume the rest."""
        is_grid = "trials" not in self.header["search"]
        if not is_grid or len(self.trials) <= _ALWAYS_SAVED or time.monotonic() >= self._next_save:
            self.save()

    def add(self, overrides: list[str], params: Mapping[str, Any]) -> TrialRecord:
        number = len(self.trials)
        self.trials.append(TrialRecord(number, f"{number:03d}", overrides, dict(params)))
        return self.trials[-1]

    @property
    def objectives(self) -> list[Mapping[str, str]]:
        return list(self.header["objectives"])

    @property
    def goals(self) -> dict[str, str]:
        return {objective["metric"]: objective["goal"] for objective in self.objectives}

    @property
    def multi_objective(self) -> bool:
        return "objectives" in self.header["search"]

    @property
    def is_comparable(self) -> bool:
        """Whether all the scores were measured in the same way, on the same examples."""
        return len({trial.ranking for trial in self._scored_trials()} - {None}) < 2

    def with_status(self, *statuses: str) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status in statuses]

    def _scored_trials(self) -> list[TrialRecord]:
        return [trial for trial in self.with_status("completed") if trial.scores]

    def best(self) -> TrialRecord | None:
        """Returns the best trial by the first objective, or None unless all are comparable."""
        if (len(self.objectives) > 1 and not self.multi_objective) or not self.is_comparable:
            return None
        return max(self._scored_trials(), key=self._signed_scores, default=None)

    def winner(self) -> ranking.RankedConfig | None:
        """Returns the config with the best mean: on fresh seeds, if finalists have had any."""
        trials = [trial for trial in self.trials if trial.final] or self.trials
        return next(iter(ranking.list_contenders(trials, self.goals)), None)

    def list_best_trials(self) -> list[TrialRecord]:
        """Returns the winner's trials, the best first."""
        if not (winner := self.winner()):
            return []
        return sorted(winner.trials, key=lambda x: winner.sign(x.scores, self.goals), reverse=True)

    def list_candidates(self) -> dict[int, list[TrialRecord]]:
        """Returns the trials of each config that the search has sampled, by its study number."""
        candidates = defaultdict(list)
        for trial in self.trials:
            if trial.study_number is not None:
                candidates[trial.study_number].append(trial)
        return candidates

    def pareto_front(self) -> list[TrialRecord]:
        configs = (ranking.RankedConfig.of(x, self.goals) for x in self.list_candidates().values())
        return ranking.find_pareto_front((x for x in configs if x and x.is_complete), self.goals)

    def refresh(self, trial: TrialRecord) -> dict[str, Any]:
        """Copies a trial's step and score from its folder, and returns its result, if any."""
        with suppress(MusterError, KeyError, TypeError):
            result = RunFolder(self.path / trial.folder).result()
            trial.step, trial.steps = result["step"], result["steps"]
            trial.metric, trial.score = result["best"]["metric"], result["best"]["value"]
            objective = {"metric": trial.metric, "goal": result["best"]["goal"]}
            if not self.multi_objective and objective not in self.objectives:
                # A task may choose its metric only once it has seen the data.
                used = {other.metric for other in self.trials}
                kept = [known for known in self.objectives if known["metric"] in used]
                self.header["objectives"] = [*kept, objective]
            return result
        return {}

    def record_end(self, trial: TrialRecord, error: str | None) -> None:
        """Records how a trial has ended. `error` is what its worker or supervisor reported."""
        result = self.refresh(trial)
        trial.status, trial.error = result.get("status", "stopped"), result.get("error")
        if error or trial.status == "running":
            trial.status, trial.error = "failed" if error else "stopped", error
            if result.get("status") in ("running", "stopped"):  # The trial could not record it.
                with suppress(OSError):
                    ended = {"status": trial.status} | ({"error": error} if error else {})
                    RunFolder(self.path / trial.folder).write_result(result | ended)
        trial.scores = None
        if trial.status == "completed":
            trial.ranking = self._read_ranking(trial)
            self._record_scores(trial, result)

    def _read_ranking(self, trial: TrialRecord) -> str | None:
        return read_run(str(self.path / trial.folder), ["result.json"]).ranking

    def _record_scores(self, trial: TrialRecord, result: Mapping[str, Any]) -> None:
        names = [str(trial.metric)]
        metrics: dict[str, Any] = {names[0]: trial.score}
        if self.multi_objective:
            metrics = RunFolder(self.path / trial.folder).find_evaluation(result["best"]["step"])
            metrics |= {"parameters": result["parameters"], **result["timing"]}
            names = [objective["metric"] for objective in self.objectives]
        if missing := [name for name in names if metrics.get(name) is None]:
            trial.error = f"It has no value for {missing[0]}."
        else:
            trial.scores = [metrics[name] for name in names]

    def _signed_scores(self, trial: TrialRecord) -> list[float]:
        """Returns the scores, negated where needed so that higher is better."""
        pairs = zip(trial.scores or (), self.objectives, strict=True)
        return [score if objective["goal"] == "max" else -score for score, objective in pairs]
