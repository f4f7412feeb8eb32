"""The `search` group: how trials are chosen, and how they are run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Ge

from muster.contracts import ConfigError
from muster.contracts.bounds import Natural, Positive, PositiveInt
from muster.registry import entries

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


@dataclass(frozen=True, kw_only=True)
class Search:
    """Every combination of the listed values.

    Args:
        paired: Keys whose lists advance together, in place of being combined.
        workers: Trials that run at once, each with its share of the GPUs and cores.
        time_limit: Seconds after which a trial is ended, and counts as failed.
        memory_limit: The same for the resident memory of its process, in GiB.
    """

    paired: tuple[str, ...] = ()
    workers: PositiveInt = 1
    time_limit: Positive | None = None
    memory_limit: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class Sampled(Search):
    """Trials drawn at random.

    Args:
        trials: How many. With a shared study, on all machines together.
        seed: Of the sampler.
        prune: End a trial whose evaluations lag behind those of the others.
        prune_after: The step before which no trial is pruned.
        storage_env: The environment variable that holds a shared database's URL. Null keeps
            the study in the sweep's folder.
        study: The study's name in a shared database.
    """

    trials: PositiveInt = 20
    seed: Natural = 0
    prune: Literal["none", "median", "hyperband"] = "none"
    prune_after: Natural = 0
    storage_env: str | None = None
    study: str | None = None

    def __post_init__(self) -> None:
        if self.prune_after and self.prune == "none":
            raise ConfigError(f"search.prune_after={self.prune_after}: this needs search.prune.")
        if self.storage_env is not None and not self.storage_env.isidentifier():
            raise ConfigError(
                "search.storage_env takes the name of an environment variable that holds the URL, "
                "so that a password is never recorded."
            )
        if (self.storage_env is None) != (self.study is None):
            raise ConfigError("A shared study needs both search.storage_env and search.study.")

    def sampler(self, seed: int) -> BaseSampler:
        from optuna.samplers import RandomSampler

        return RandomSampler(seed)


@dataclass(frozen=True, kw_only=True)
class Tpe(Sampled):
    """Trials drawn near the good ones so far, by a tree-structured Parzen estimator.

    Args:
        startup_trials: Random trials before the estimator takes over.
    """

    startup_trials: Natural = 6

    def sampler(self, seed: int) -> BaseSampler:
        from optuna.samplers import TPESampler

        return TPESampler(seed=seed, n_startup_trials=self.startup_trials)


@dataclass(frozen=True, kw_only=True)
class MultiObjective(Sampled):
    """Trials bred by NSGA-II towards the best trade-offs between several figures.

    Args:
        objectives: Figures and their goals, as in {AP:max,parameters:min}. Beside the
            evaluation's there are `parameters` and `examples_per_s`.
        population: Trials in a generation.
    """

    objectives: dict[str, Literal["max", "min"]] = field(default_factory=dict)
    population: Annotated[int, Ge(2)] = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.objectives) < 2:
            raise ConfigError(
                "search=multi_objective needs two or more search.objectives, such as "
                "'search.objectives={AP:max,parameters:min}'."
            )
        if self.prune != "none":
            raise ConfigError(
                f"search.prune={self.prune}: Optuna cannot prune with several objectives."
            )

    def sampler(self, seed: int) -> BaseSampler:
        from optuna.samplers import NSGAIISampler

        return NSGAIISampler(seed=seed, population_size=self.population)


for _name, _search in (
    ("grid", Search),
    ("random", Sampled),
    ("tpe", Tpe),
    ("multi_objective", MultiObjective),
):
    entries.add("search", _search, _name, {})
