"""Uses Optuna to sample trials, store their history and prune them."""

from __future__ import annotations

import logging
import os
import sqlite3
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import optuna
import sqlalchemy
from optuna.trial import TrialState

from muster.contracts import CallbackRun, ConfigError, DataError, MusterError
from muster.contracts.search import Search
from muster.contracts.seeds import make_rng
from muster.engine.callbacks.base import LoopCallback, Row
from muster.engine.callbacks.control import RunControl
from muster.registry import register
from muster.registry.component import Component
from muster.runs.redaction import redact_password
from muster.runs.safety.damaged import set_aside
from muster.sweep.ranking import RankedConfig
from muster.sweep.space import Choice, Interval, Point, SweepSpace
from muster.sweep.state import SweepState
from muster.sweep.trial import FINISHED, TrialRecord

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)

_STUDY_FILE = "study.sqlite3"
_SQLITE_TIMEOUT_S = 60

log = logging.getLogger("muster")


class SweepStudy:
    """One sweep's view of an Optuna study, which sweeps on other machines may share."""

    def __init__(self, search: Search, space: SweepSpace, state: SweepState) -> None:
        self._search, self._space, self._state = search, space, state
        self._owner, self._is_exhausted = state.header["id"], False
        goals: Any = [f"{objective['goal']}imize" for objective in state.objectives]
        with _storage_errors(search, ConfigError):
            self._study = optuna.create_study(
                storage=_open_storage(search, state.path),
                study_name=search.study or "sweep",
                directions=goals,
                load_if_exists=True,
            )
            self._check_same_search()

    @classmethod
    def open(cls, search: Search, space: SweepSpace, state: SweepState) -> SweepStudy:
        """Opens the study. The sweep's own file is made anew from its trials if that is damaged."""
        file = state.path / _STUDY_FILE
        if search.storage_env or not state.trials:
            (study := cls(search, space, state)).synchronize()
            return study
        if file.exists():
            try:
                (study := cls(search, space, state)).synchronize()
                for number in state.list_candidates():
                    _get_trial(study._study, number)
                return study
            except Exception as error:  # Damage can surface as nearly any error in Optuna.
                reason = str(error).partition("\n")[0].rstrip(".")
                set_aside(state.path, file, f"{file} is damaged: {reason}.")
        log.warning("Making %s anew from the trials. Their scores for pruning are lost.", file)
        study = cls(search, space, state)
        with _storage_errors(search):
            for trials in state.list_candidates().values():
                _renumber(trials, study._propose(_to_params(space, trials[0].params))[0])
        study.synchronize()
        return study

    def synchronize(self) -> None:
        """Recovers from a crash: reports finished trials, and fails those that never started."""
        known = self._state.list_candidates()
        with _storage_errors(self._search):
            for frozen in self._study.get_trials(states=[TrialState.RUNNING]):
                if frozen.number not in known and self._is_ours(frozen):
                    self._study.tell(frozen.number, state=TrialState.FAIL)
        for number, trials in known.items():
            self._tell(number, trials)

    def has_budget(self) -> bool:
        with _storage_errors(self._search):
            stored = self._study.get_trials(deepcopy=False)
        others = [t for t in stored if not self._is_ours(t) and not t.user_attrs.get("retry")]
        return len(self._state.list_candidates()) + len(others) < self._search.trials

    def ask(self) -> TrialRecord | None:
        """Adds the trials of a new config, and returns the first. None means all are tried."""
        if self._is_exhausted:
            return None
        with _storage_errors(self._search):
            tried = self._list_tried()
            proposal, point = self._propose(None)
            if self._describe(point) in tried:
                proposal.set_user_attr("retry", True)  # It then uses none of the budget.
                self._study.tell(proposal, state=TrialState.FAIL)
                rng = make_rng(self._search.seed, "untried", proposal.number)
                points = self._space.shuffled(rng, len(tried) + 1)
                if not (
                    untried := next((x for x in points if self._describe(x) not in tried), None)
                ):
                    log.info(
                        "All %d configs have been tried, so the search ends early.", len(tried)
                    )
                    self._is_exhausted = True
                    return None
                proposal, point = self._propose(_to_params(self._space, untried))
        trials = [
            self._state.add(self._space.overrides_for(x), x) for x in self._space.repeat(point)
        ]
        _renumber(trials, proposal)
        return trials[0]

    def reopen(self, trial: TrialRecord) -> None:
        """Gives a retried trial a new entry in the study, since Optuna's failures are final."""
        if trial.study_number is None:
            return
        with _storage_errors(self._search):
            frozen = _get_trial(self._study, trial.study_number)
            if frozen.state.is_finished():
                trials = self._state.list_candidates()[trial.study_number]
                _renumber(trials, self._propose(frozen.params, is_retry=True)[0])

    def tell(self, trial: TrialRecord) -> None:
        """Reports how a trial has ended, which may prune its config's other trials."""
        if trial.study_number is not None:
            self._tell(trial.study_number, self._state.list_candidates()[trial.study_number])

    def _tell(self, number: int, trials: Sequence[TrialRecord]) -> None:
        """A config whose trials are not all over, as when one was stopped, stays open."""
        with _storage_errors(self._search):
            if trials[1:] and self._is_hopeless(number, trials):
                for trial in trials:
                    trial.status = "pruned" if trial.status == "pending" else trial.status
            statuses = {trial.status for trial in trials}
            if statuses - {*FINISHED, "failed"}:
                return
            config = RankedConfig.of(trials, self._state.goals)
            scores = config.means if config and config.is_complete else None
            is_pruned = "pruned" in statuses and statuses <= {"pruned", "completed"}
            unscored = TrialState.PRUNED if is_pruned else TrialState.FAIL
            outcome = TrialState.COMPLETE if scores else unscored
            self._study.tell(number, scores, outcome, skip_if_finished=True)

    def _is_hopeless(self, number: int, trials: Sequence[TrialRecord]) -> bool:
        """Shows the pruner a config's mean so far. All configs run their repeats in one order."""
        if any(trial.status == "diverged" for trial in trials):
            return True
        if self._search.prune == "none" or _get_trial(self._study, number).state.is_finished():
            return False
        scores = [x.scores[0] for x in takewhile(lambda x: x.scores, trials) if x.scores]
        proposal, first = _open_trial(self._study, number), max(self._search.prune_after, 1)
        self._study.pruner = register.part("pruner", self._search.prune)(first, len(trials))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The earlier means have been reported already.
            for count in range(1, len(scores) + 1):
                proposal.report(statistics.fmean(scores[:count]), count)
        return len(scores) >= first and proposal.should_prune()

    def _describe(self, point: Point) -> frozenset[str]:
        """Returns the overrides of a config's swept keys, without any that do not apply to it."""
        return self._select_swept(self._space.overrides_for(point))

    def _select_swept(self, lines: Sequence[str]) -> frozenset[str]:
        return frozenset(line for line in lines if line.partition("=")[0] in self._space.swept)

    def _list_tried(self) -> set[frozenset[str]]:
        tried = {self._select_swept(trial.overrides) for trial in self._state.trials}
        for frozen in self._study.get_trials(deepcopy=False):
            if not self._is_ours(frozen) and not frozen.user_attrs.get("retry"):
                with suppress(ValueError):  # Another sweep is still sampling it.
                    fixed = cast(optuna.Trial, optuna.trial.FixedTrial(frozen.params))
                    tried.add(self._describe(_suggest_all(fixed, self._space)))
        return tried

    def _propose(
        self, fixed: dict[str, Any] | None, *, is_retry: bool = False
    ) -> tuple[optuna.Trial, Point]:
        self._study.sampler = self._search.sampler(0)
        proposal = self._study.ask()
        proposal.set_user_attr("owner", self._owner)
        proposal.set_user_attr("retry", is_retry)
        # Optuna does not store the sampler's RNG. A seed per trial makes resuming exact.
        seed = int(make_rng(self._search.seed, "search", proposal.number).integers(2**31))
        self._study.sampler = self._search.sampler(seed)
        if fixed is not None:
            self._study.sampler = optuna.samplers.PartialFixedSampler(fixed, self._study.sampler)
            proposal.relative_search_space = {}
        return proposal, _suggest_all(proposal, self._space)

    def _is_ours(self, frozen: optuna.trial.FrozenTrial) -> bool:
        return self._search.storage_env is None or frozen.user_attrs.get("owner") == self._owner

    def _check_same_search(self) -> None:
        summary = {"objectives": self._state.objectives, "dimensions": self._space.describe()}
        if (earlier := self._study.user_attrs.get("search")) is None:
            self._study.set_user_attr("search", summary)
        elif earlier != summary:
            raise ConfigError(
                f"search.study={self._search.study}: that study has other ranges or objectives: "
                f"{earlier}. Choose another name."
            )


class PruningCallback(LoopCallback):
    """Runs in a worker. Reports each evaluation to the study, and asks whether to prune."""

    def __init__(self, settings: Mapping[str, Any], folder: Path, number: int) -> None:
        self._search = search = Component.from_dict("search", settings).build()
        with _storage_errors(search):
            storage = _open_storage(search, folder)
            study = optuna.load_study(study_name=search.study or "sweep", storage=storage)
            self._trial = _open_trial(study, number)

    def before_training(self, run: CallbackRun, step: int) -> None:
        first_step = min(max(self._search.prune_after, run.config["trainer.eval_every"]), run.steps)
        pruner = register.part("pruner", self._search.prune)
        self._trial.study.pruner = pruner(first_step, run.steps)

    def after_evaluation(self, run: CallbackRun, step: int, metrics: Row) -> None:
        if (score := metrics[run.monitor]) is None or step == run.steps:
            return
        with _storage_errors(self._search), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A resumed trial may report a step again.
            self._trial.report(score, step)
            if step >= self._search.prune_after and self._trial.should_prune():
                cast(RunControl, run).prune()


def _get_trial(study: optuna.Study, number: int | None) -> optuna.trial.FrozenTrial:
    for frozen in study.get_trials(deepcopy=False):
        if frozen.number == number:
            return frozen
    raise MusterError(f"The study has no trial {number}. Has its database been replaced?")


def _open_trial(study: optuna.Study, number: int) -> optuna.Trial:
    trial_id = _get_trial(study, number)._trial_id  # noqa: SLF001 (Optuna offers no other way)
    return optuna.Trial(study, trial_id)


def _renumber(trials: Sequence[TrialRecord], proposal: optuna.Trial) -> None:
    for trial in trials:
        trial.study_number = proposal.number


def _suggest_all(proposal: optuna.Trial, space: SweepSpace) -> Point:
    return {
        k: v for dimension in space.dimensions for k, v in _suggest(proposal, dimension).items()
    }


def _to_params(space: SweepSpace, point: Point) -> dict[str, Any]:
    """Returns the parameters of an Optuna trial for which `_suggest_all` gives this point."""
    params = {}
    try:
        for dimension in space.dimensions:
            if isinstance(dimension, Interval):
                params[dimension.key] = point[dimension.key]
                continue
            name, own = " ".join(dimension.keys), {key: point[key] for key in dimension.keys}
            if dimension.ordered:
                params[f"{name} (position)"] = dimension.points().index(own)
            else:
                labelled = dimension.points_by_label()
                params[name] = list(labelled)[list(labelled.values()).index(own)]
    except (KeyError, ValueError):
        raise DataError(f"A trial in sweep.json is outside the search space: {point}.") from None
    return params


def _suggest(proposal: optuna.Trial, dimension: Choice | Interval) -> Point:
    if isinstance(dimension, Interval):
        key, low, high = dimension.key, dimension.low, dimension.high
        if isinstance(low, int) and isinstance(high, int):
            return {key: proposal.suggest_int(key, low, high, log=dimension.log)}
        return {key: proposal.suggest_float(key, low, high, log=dimension.log)}
    name = " ".join(dimension.keys)
    if dimension.ordered:
        last = len(dimension.values) - 1
        return dimension.points()[proposal.suggest_int(f"{name} (position)", 0, last)]
    labelled = dimension.points_by_label()
    return labelled[str(proposal.suggest_categorical(name, list(labelled)))]


def _open_storage(search: Search, folder: Path) -> optuna.storages.RDBStorage:
    if not search.storage_env:
        # The path stays out of the URL, which SQLAlchemy 2.1 unquotes and 2.0 does not.
        connect = partial(
            sqlite3.connect,
            folder / _STUDY_FILE,
            timeout=_SQLITE_TIMEOUT_S,
            check_same_thread=False,
        )
        return optuna.storages.RDBStorage(f"sqlite:///{_STUDY_FILE}", {"creator": connect})
    if not (url := os.environ.get(search.storage_env)):
        raise ConfigError(f"search.storage_env={search.storage_env}: that variable is not set.")
    options = {"connect_args": {"timeout": _SQLITE_TIMEOUT_S}} if url.startswith("sqlite") else {}
    return optuna.storages.RDBStorage(url, engine_kwargs=options)


@contextmanager
def _storage_errors(search: Search, kind: type[MusterError] = MusterError) -> Iterator[None]:
    """Reraises a database error as `kind`, with the URL's password redacted."""
    failures = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.OptunaError, ImportError)
    try:
        yield
    except (*failures, ValueError) as error:
        if isinstance(error, ValueError) and not search.storage_env:
            raise
        cause = error.__cause__ if isinstance(error.__cause__, failures) else error
        reason = str(cause).strip().partition("\n")[0]
        if isinstance(cause, ValueError):  # Its message may quote any part of the URL.
            reason = "its URL is malformed."
        if url := os.environ.get(search.storage_env or ""):
            reason = redact_password(reason.replace(url, "***"), url)
        where = f"the database in ${search.storage_env}" if search.storage_env else _STUDY_FILE
        raise kind(f"Cannot use {where}: {reason}") from None
