"""PPO's work on the host: playing, estimating advantages, and dealing out batches."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from muster.contracts import ConfigError, Driver, Run, Trainer
from muster.contracts.bounds import Fraction, PositiveInt
from muster.registry import register
from muster.tasks.reinforcement.environments import FIRST_TRAINING_SEED, Environment

_RECENT = 20  # episodes in the training log's mean
_ROLLOUT = "rollout/"

log = logging.getLogger("muster")


@register.trainer
@dataclass(frozen=True, kw_only=True)
class Ppo(Trainer):
    """For task=reinforcement: plays for a while, then feeds what it saw in shuffled batches.

    Args:
        environments: Played side by side.
        horizon: Moves in each of them between rounds of updates.
        passes: Over those moves in a round.
        discount: A reward's worth for each move that it lies ahead.
        gae_lambda: From 0, which trusts the value of the next state, to 1, which sums all rewards.
    """

    environments: PositiveInt = 8
    horizon: PositiveInt = 32
    passes: PositiveInt = 10
    discount: Fraction = 0.98
    gae_lambda: Fraction = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        if (moves := self.environments * self.horizon) % (self.batch_size * self.accumulate):
            raise ConfigError(
                f"trainer.batch_size={self.batch_size}: a round has {moves} moves "
                "(trainer.environments x trainer.horizon), which must fill whole updates of "
                f"{self.batch_size * self.accumulate}."
            )

    def driver(self, run: Run) -> Driver:
        if "environment" not in run.spec.facts:
            raise ConfigError("trainer=ppo needs task=reinforcement and data=gym.")
        return Rollouts(self, run)


def advantages(
    errors: np.ndarray, over: np.ndarray, discount: float, gae_lambda: float
) -> np.ndarray:
    """Generalised advantage estimation, from one-step errors by move and environment."""
    found, ahead = np.zeros_like(errors), np.zeros_like(errors[0])
    for move in reversed(range(len(errors))):
        found[move] = ahead = errors[move] + discount * gae_lambda * ahead * ~over[move]
    return found


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


class _Episode:
    """An episode under way. An environment cannot be saved, but its seed and actions can."""

    def __init__(self, environment: Environment, seed: int) -> None:
        self.environment, self.seed, self.total = environment, seed, 0.0
        self.actions: list[int] = []
        self.observation = environment.reset(seed)

    def move(self, action: int) -> tuple[float, bool, bool]:
        self.observation, reward, ended, cut = self.environment.step(action)
        self.actions.append(action)
        self.total += reward
        return reward, ended, cut


class Rollouts(Driver):
    """Every random draw follows from the round's number, so only the play itself is state."""

    def __init__(self, trainer: Ppo, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._size = trainer.batch_size * trainer.accumulate
        self._per_pass = trainer.environments * trainer.horizon // self._size
        rng = run.rng("first episodes")
        self._episodes = [
            _begun(Environment(run.spec.facts["environment"]), rng)
            for _ in range(trainer.environments)
        ]
        self._rollout: dict[str, np.ndarray] = {}
        self._returns: list[float] = []
        self._moves = 0

    def batch(self, step: int) -> Mapping[str, np.ndarray]:
        passes, place = divmod(step, self._per_pass)
        if not place and not passes % self._trainer.passes:
            self._rollout = self._play(self._run.rng("play", step))
        order = self._run.rng("order", passes).permutation(self._per_pass * self._size)
        rows = order[place * self._size :][: self._size]
        return {name: array[rows] for name, array in self._rollout.items()}

    def figures(self) -> Mapping[str, float | None]:
        recent = float(np.mean(self._returns)) if self._returns else None
        return {"recent_return": recent, "moves": self._moves}

    def state(self) -> Mapping[str, np.ndarray]:
        episodes = self._episodes
        return {
            **{_ROLLOUT + name: array for name, array in self._rollout.items()},
            **{f"actions/{n}": np.array(own.actions, np.int64) for n, own in enumerate(episodes)},
            "seeds": np.array([episode.seed for episode in episodes]),
            "observations": self._observations(),
            "returns": np.array(self._returns, np.float64),
            "moves": np.array(self._moves),
        }

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        names = (name for name in state if name.startswith(_ROLLOUT))
        self._rollout = {name.removeprefix(_ROLLOUT): state[name] for name in names}
        self._returns, self._moves = state["returns"].tolist(), int(state["moves"])
        lost = 0
        for number, seed in enumerate(state["seeds"].tolist()):
            environment = self._episodes[number].environment
            episode = _Episode(environment, seed)
            over = any(any(episode.move(x)[1:]) for x in state[f"actions/{number}"].tolist())
            if over or not np.array_equal(episode.observation, state["observations"][number]):
                episode, lost = _Episode(environment, seed), lost + 1
            self._episodes[number] = episode
        if lost:
            log.warning(
                "The environment does not repeat itself from a seed, so %d episode(s) begin anew, "
                "and this run will differ from an unbroken one.",
                lost,
            )

    def close(self) -> None:
        for episode in self._episodes:
            episode.environment.close()

    def _observations(self) -> np.ndarray:
        return np.array([episode.observation for episode in self._episodes])

    def _values(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(self._run.predict({"input": observations})["value"][:, 0])

    def _play(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        trainer, moves = self._trainer, []
        for _ in range(trainer.horizon):
            seen = self._observations()
            outputs = self._run.predict({"input": seen})
            log_odds = log_softmax(outputs["logits"])
            actions = (log_odds + rng.gumbel(size=log_odds.shape)).argmax(axis=1)
            pairs = zip(self._episodes, actions.tolist(), strict=True)
            rewards, ended, cut = map(np.array, zip(*(e.move(a) for e, a in pairs), strict=True))
            if (unfinished := cut & ~ended).any():  # A time limit is no fault of the last state.
                rewards += trainer.discount * unfinished * self._values(self._observations())
            for number in np.flatnonzero(ended | cut).tolist():
                self._returns = [*self._returns, self._episodes[number].total][-_RECENT:]
                self._episodes[number] = _begun(self._episodes[number].environment, rng)
            chosen = log_odds[np.arange(len(actions)), actions]
            moves.append((seen, actions, chosen, outputs["value"][:, 0], rewards, ended | cut))
        seen, actions, chosen, values, rewards, over = map(np.array, zip(*moves, strict=True))
        self._moves += actions.size

        following = np.concatenate([values[1:], self._values(self._observations())[None]])
        errors = rewards + trainer.discount * following * ~over - values
        gains = advantages(errors, over, trainer.discount, trainer.gae_lambda)
        rollout = {
            "input": seen,
            "action": actions,
            "log_probability": chosen,
            # Over the whole round, so that batches and replicas make no difference.
            "advantage": (gains - gains.mean()) / (gains.std() + 1e-8),
            "return": gains + values,
        }
        return {name: array.reshape(-1, *array.shape[2:]) for name, array in rollout.items()}


def _begun(environment: Environment, rng: np.random.Generator) -> _Episode:
    return _Episode(environment, int(rng.integers(FIRST_TRAINING_SEED, 2**31)))
