"""Gymnasium's environments as a data source, and behind an interface of arrays and indices."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from muster.contracts import ConfigError, Data, DataError, DataSpec
from muster.contracts.bounds import PositiveInt
from muster.registry import register

FIRST_TRAINING_SEED = 2**20
"""Evaluation's episodes have the seeds below it, so that training never sees one of them."""


class Environment:
    """One environment. Observations are float32 arrays, and actions count from 0.

    Args:
        recipe: The `id` and the `options` for `gymnasium.make`.
    """

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        try:
            import gymnasium
        except ImportError:
            raise ConfigError("data=gym needs Gymnasium: install Muster's `rl` extra.") from None
        self._spaces, self._label = gymnasium.spaces, f"data.environment={recipe['id']}"
        try:
            self._inner = gymnasium.make(recipe["id"], **recipe["options"])
        except (gymnasium.error.Error, ImportError, TypeError, ValueError, KeyError) as error:
            raise ConfigError(f"{self._label}: {error}") from None
        actions, space = self._inner.action_space, self._inner.observation_space
        if not isinstance(actions, gymnasium.spaces.Discrete):
            raise ConfigError(f"{self._label}: its actions are {actions}, and must be Discrete.")
        if not space.is_np_flattenable:
            raise ConfigError(f"{self._label}: its observations, {space}, have no fixed size.")
        self.actions = range(int(actions.start), int(actions.start + actions.n))
        self.pixels = space.dtype == np.uint8 and len(space.shape or ()) == 3
        self.limited = bool(self._inner.spec and self._inner.spec.max_episode_steps)

    def reset(self, seed: int) -> np.ndarray:
        return self._array(self._inner.reset(seed=seed)[0])

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        """The observation, the reward, whether the episode has ended, and whether it was cut."""
        observation, reward, ended, cut, _ = self._inner.step(self.actions[action])
        if not np.isfinite(float(reward)):
            raise DataError(f"{self._label} has given the reward {reward}.")
        return self._array(observation), float(reward), bool(ended), bool(cut)

    def close(self) -> None:
        self._inner.close()

    def _array(self, observation: Any) -> np.ndarray:
        space = self._inner.observation_space
        if not isinstance(space, self._spaces.Box):
            observation = self._spaces.flatten(space, observation)
        array = np.array(observation, np.float32, ndmin=1)
        if not np.isfinite(array).all():
            raise DataError(f"{self._label} has given an observation that is not finite.")
        return array


@register.data
def gym(
    *,
    environment: str = "CartPole-v1",
    options: dict[str, bool | int | float | str] | None = None,
    max_steps: PositiveInt | None = None,
    episodes: Annotated[int, Ge(1), Le(FIRST_TRAINING_SEED)] = 20,
) -> Data:
    """For task=reinforcement: a Gymnasium environment with discrete actions.

    Args:
        environment: Its id. Register your own with Gymnasium in a plug-in, or write `module:id`.
        options: Keyword arguments for it.
        max_steps: Cuts an episode short. Null means the environment's own limit.
        episodes: Played in each evaluation, always from the same seeds.
    """
    limit = {"max_episode_steps": max_steps} if max_steps else {}
    recipe = {"id": environment, "options": {**(options or {}), **limit}}
    made = Environment(recipe)
    try:
        observation = made.reset(0)
    finally:
        made.close()
    if not made.limited:
        raise ConfigError(
            f"data.environment={environment} has no time limit, so an evaluation might never end. "
            "Set data.max_steps."
        )
    facts = {"environment": recipe, "pixels": made.pixels}
    spec = DataSpec(observation.shape, tuple(map(str, made.actions)), facts=facts)
    seeds = [{"seed": seed} for seed in range(episodes)]
    fingerprint = hashlib.sha256(json.dumps([recipe, episodes], sort_keys=True).encode())
    splits: dict[str, Any] = {"train": [{"input": observation}], "validation": seeds}
    return Data(spec, splits, environment, fingerprint.hexdigest())
