"""Hyperparameter searches and pruners, from Optuna. Only a sweep imports it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Ge

from muster import ConfigError, Search, register
from muster.bounds import Natural

if TYPE_CHECKING:
    import optuna


@register.search(name="random")
@dataclass(frozen=True, kw_only=True)
class RandomSearch(Search):
    """Random search: samples each trial independently."""

    def sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        import optuna

        return optuna.samplers.RandomSampler(seed)


@register.search(name="tpe")
@dataclass(frozen=True, kw_only=True)
class TpeSearch(Search):
    """Bayesian optimization with a tree-structured Parzen estimator (TPE).

    Args:
        startup_trials: Number of random trials before the estimator takes over.
    """

    startup_trials: Natural = 6

    def sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        import optuna

        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=self.startup_trials)


@register.search(name="multi_objective")
@dataclass(frozen=True, kw_only=True)
class MultiObjectiveSearch(Search):
    """Multi-objective search with NSGA-II, which looks for the Pareto front of several metrics.

    Args:
        objectives: Metrics and their goals, as in {AP:max,parameters:min}. Any evaluation metric
            can be used, and so can `parameters` and `examples_per_s`.
        population: Number of trials in each generation.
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
        if self.finalists:
            raise ConfigError("search.finalists: with several objectives, no config is the best.")
        if self.prune != "none":
            raise ConfigError(
                f"search.prune={self.prune}: Optuna cannot prune with several objectives."
            )

    def sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        import optuna

        return optuna.samplers.NSGAIISampler(seed=seed, population_size=self.population)

    def goals(self) -> Mapping[str, Literal["max", "min"]]:
        return self.objectives


@register.pruner
def median(
    first_step: int, steps: int, /, *, startup_trials: Natural = 2
) -> optuna.pruners.BasePruner:
    """Stops a trial whose best score is below the others' median at the same step.

    Args:
        startup_trials: Trials that must be complete first. The median of fewer than two would be
            a single lucky or unlucky one.
    """
    import optuna

    return optuna.pruners.MedianPruner(n_startup_trials=startup_trials)


@register.pruner
def hyperband(
    first_step: int, steps: int, /, *, reduction_factor: Annotated[int, Ge(2)] = 3
) -> optuna.pruners.BasePruner:
    """Hyperband: successive halving, in brackets that begin to prune at different steps.

    Args:
        reduction_factor: One trial in this many goes on to the next rung.
    """
    import optuna

    return optuna.pruners.HyperbandPruner(first_step, steps, reduction_factor)
