"""Composes and validates a sweep's configs, or a large grid's extremes, before any trial starts."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hydra.types import RunMode

from muster.config import overrides
from muster.config.compose import Composed, Composer
from muster.config.run_config import RunConfig
from muster.contracts import ConfigError, Task
from muster.contracts.errors import suggest
from muster.contracts.external import ExternalTask
from muster.contracts.limits import TRIALS
from muster.contracts.search import GridSearch, Search
from muster.engine import tracing
from muster.engine.experiment import find_goal, list_scores
from muster.registry.entries import RUN_GROUPS
from muster.runs.settings import REPEAT_KEY
from muster.sweep.space import Point, SweepSpace

_MAX_CHECKED = 100

log = logging.getLogger("muster")


@dataclass(frozen=True)
class SweepPlan:
    """A sweep's search space, search settings and objectives.

    Attributes:
        first: The first trial's config. All trials share its `sweep` settings.
        points: A grid's configs, without `space.repeats`. A sampled search has none in advance.
        objectives: (metric, goal) pairs. Outside a multi-objective search, several pairs mean
            that the trials have no metric in common.
        validated: The configs that have already been composed, by their overrides.
    """

    composer: Composer
    space: SweepSpace
    search: GridSearch
    first: Composed
    points: Sequence[Point]
    objectives: Sequence[tuple[str, str]]
    validated: Mapping[tuple[str, ...], Composed]

    @classmethod
    def build(cls, composer: Composer, lines: Sequence[str]) -> SweepPlan:
        parsed = [overrides.parse_override(line, sweeping=True) for line in lines]
        stored = composer.load(parsed, RunMode.MULTIRUN).hydra.sweeper.params or {}
        from_recipe = [f"{key}={text}" for key, text in stored.items()]
        space = SweepSpace.parse(composer, [*from_recipe, *lines])
        first = _compose(composer, space, space.corners()[0])
        search = first.sweep.search.build()
        space = space.zip_keys(search.paired)
        space = _add_repeats(space, search, first.run)
        sampled = isinstance(search, Search)
        if isinstance(search, Search):
            _check_search(search, space)
        if sampled and not space.dimensions:
            raise ConfigError(
                "There is nothing to search. Give a range, such as "
                "'optimizer.learning_rate=tag(log,interval(1e-4,1e-1))'."
            )
        points = space.corners() if sampled else space.grid()
        checked = points if len(points) <= _MAX_CHECKED else space.extremes()
        if len(checked) < len(points):
            log.info(
                "Checking %d of the %d configs now, and the others as they start.",
                len(checked),
                len(points),
            )
        validated = {tuple(space.overrides_for(p)): _compose(composer, space, p) for p in checked}
        if any(x.sweep.to_dict() != first.sweep.to_dict() for x in validated.values()):
            raise ConfigError("The swept recipes differ in their search settings or sweep_dir.")
        if any(x.run.open_folds != first.run.open_folds for x in validated.values()):
            raise ConfigError("data.folds must be the same in all trials of a sweep.")
        objectives = _find_objectives(search, validated.values())
        if first.has_launcher_plugin and search.workers > 1 and not sampled:
            raise ConfigError(
                f"search.workers={search.workers}: the launcher decides how many of a grid's "
                "trials run at once. Use hydra.launcher.n_jobs or .array_parallelism."
            )
        return cls(composer, space, search, first, () if sampled else points, objectives, validated)

    def compose(self, lines: Sequence[str]) -> Composed:
        return self.validated.get(tuple(lines)) or self.composer.compose(lines, sweeping=True)


def _add_repeats(space: SweepSpace, search: GridSearch, first: RunConfig) -> SweepSpace:
    if search.seeds > 1:
        if "seed" in space.swept:
            raise ConfigError(f"search.seeds={search.seeds}: give `seed` one value, the first.")
        if search.seeds > TRIALS.value:
            raise ConfigError(f"search.seeds={search.seeds}: too many. {TRIALS.advice}")
        space = space.repeat_over("seed", range(first.seed, first.seed + search.seeds))
    if (folds := first.open_folds) > TRIALS.value:
        raise ConfigError(f"data.folds={folds}: too many. {TRIALS.advice}")
    return space.repeat_over("data.fold", range(folds)) if folds else space


def _check_search(search: Search, space: SweepSpace) -> None:
    runs = len(space.repeat({}))
    if search.trials * runs > TRIALS.value:
        raise ConfigError(f"search.trials={search.trials}: too many. {TRIALS.advice}")
    if 1 < runs <= search.prune_after:
        raise ConfigError(
            f"search.prune_after={search.prune_after}: with several seeds or folds this counts a "
            f"config's runs, and each has only {runs}."
        )
    if repeated := [key for key in space.swept if REPEAT_KEY.fullmatch(key)]:
        log.warning(
            "%s is searched like any other key, so a lucky value can win. To score the mean, use "
            "search.seeds=N, or data.folds=N without data.fold.",
            repeated[0],
        )


def _compose(composer: Composer, space: SweepSpace, point: Point) -> Composed:
    lines = space.overrides_for(point)
    try:
        composed = composer.compose(lines, sweeping=True)
    except ConfigError as error:
        if not point:
            raise
        message = f"{error}\n  In the trial: {' '.join(x for x in lines if x not in space.fixed)}"
        if "whole number" in str(error) or "integer" in str(error):
            message += "\n  For whole numbers, write int(interval(a,b))."
        raise ConfigError(message) from None
    _check_importable(composed.run)
    if composed.run.run_dir:
        raise ConfigError(
            "run_dir: each trial or fold gets a folder in the sweep's. Use sweep_dir."
        )
    if composed.run.strategy.name == "multi_worker" and not composed.has_launcher_plugin:
        raise ConfigError("strategy=multi_worker: sweep over it with hydra/launcher=slurm.")
    return composed


def _check_importable(config: RunConfig) -> None:
    """Workers import the components from their files, which a notebook's have none of."""
    for component in (getattr(config, group) for group in RUN_GROUPS):
        module = sys.modules.get(component.entry.target.__module__)
        if module and module.__name__ == "__main__" and not hasattr(module, "__file__"):
            raise ConfigError(
                f"{component} is not defined in a file, so the sweep's workers cannot import it. "
                "Move it to a module, and import that."
            )


def _find_objectives(search: GridSearch, configs: Iterable[Composed]) -> list[tuple[str, str]]:
    requested = search.goals() if isinstance(search, Search) else {}
    objectives: dict[tuple[str, str], None] = {}
    for config in (composed.run for composed in configs):
        tasks = {name: task.task.build() for name, task in config.tasks.items()}
        scores = list_scores(tasks)
        if not requested:
            trainer = config.trainer.build()
            monitor = trainer.monitor or next(iter(scores))
            objectives[monitor, find_goal(monitor, scores, trainer)] = None
        elif all(map(_declares_all_metrics, tasks.values())):
            known = [*scores, "loss", "parameters", "examples_per_s"]
            for name in requested:
                if name not in known and "/" not in name:
                    raise ConfigError(
                        f"search.objectives: there is no metric {name!r}.{suggest(name, known)}"
                    )
    if len(objectives) > 1 and isinstance(search, Search):
        names = " and ".join(f"{goal} {monitor}" for monitor, goal in objectives)
        raise ConfigError(f"A search needs one objective, but its trials have {names}.")
    return list(requested.items() or objectives)


def _declares_all_metrics(task: Task) -> bool:
    is_own = tracing.is_built_in(type(task)) and not isinstance(task, ExternalTask)
    return is_own and len(task.scores) > 1
