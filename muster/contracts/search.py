"""The base classes of the `search` group, which sets how a sweep's trials are chosen and run."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from muster.contracts.bounds import Choice, Natural, Positive, PositiveInt
from muster.contracts.errors import ConfigError

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True, kw_only=True)
class GridSearch:
    """Grid search: runs every combination of the listed values.

    Args:
        paired: Keys whose lists are zipped together instead of forming a Cartesian product.
        seeds: Number of seeds that each config is trained with, counting up from `seed`. Its score
            is their mean.
        finalists: Number of the best configs that are trained again at the end, on fresh seeds.
            The winner is chosen by those runs alone.
        final_seeds: Number of those fresh seeds.
        workers: Number of trials that run in parallel. They divide the GPUs and CPU cores.
        time_limit: Seconds after which a trial is terminated and counts as failed.
        memory_limit: Resident memory, in GiB, above which a trial is killed and counts as failed.
    """

    paired: tuple[str, ...] = ()
    seeds: PositiveInt = 1
    finalists: Natural = 0
    final_seeds: PositiveInt = 3
    workers: PositiveInt = 1
    time_limit: Positive | None = None
    memory_limit: Positive | None = None

    def __post_init__(self) -> None:
        if self.final_seeds != GridSearch.final_seeds and not self.finalists:
            raise ConfigError(
                f"search.final_seeds={self.final_seeds}: this needs search.finalists."
            )


@dataclass(frozen=True, kw_only=True)
class Search(GridSearch, abc.ABC):
    """The base class of searches that sample their trials. A subclass defines `sampler`.

    Args:
        trials: Number of configs to try. With a shared study, the total over all machines.
        seed: Random seed of the sampler.
        prune: The pruner, which stops a trial early if its evaluations lag behind the others'.
            With several seeds or folds, it skips a config's remaining runs instead. See
            `muster list pruner`.
        prune_after: The step before which no trial is pruned. With several seeds or folds, the
            number of runs that every config gets.
        storage_env: The environment variable that holds a shared database's URL. Null keeps
            the study in the sweep's folder.
        study: The Optuna study's name in a shared database.
    """

    trials: PositiveInt = 20
    seed: Natural = 0
    prune: Literal["none"] | Annotated[str, Choice("pruner")] = "none"
    prune_after: Natural = 0
    storage_env: str | None = None
    study: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prune_after and self.prune == "none":
            raise ConfigError(f"search.prune_after={self.prune_after}: this needs search.prune.")
        if self.storage_env is not None and not self.storage_env.isidentifier():
            raise ConfigError(
                "search.storage_env takes the name of an environment variable that holds the URL, "
                "so that a password is never recorded."
            )
        if (self.storage_env is None) != (self.study is None):
            raise ConfigError("A shared study needs both search.storage_env and search.study.")

    @abc.abstractmethod
    def sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        """Returns the Optuna sampler for one trial. The study holds the earlier trials."""

    def goals(self) -> Mapping[str, Literal["max", "min"]]:
        """Returns the metrics to optimise and their goals. Empty means the monitored metric."""
        return {}
