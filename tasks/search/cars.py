"""CARS: a population of paths evolves while they train the weights that they share."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from annotated_types import Ge

from muster.contracts import (
    Batch,
    ConfigError,
    DataSpec,
    Driver,
    Examples,
    Losses,
    Run,
    Step,
    Trainer,
    keras,
    tf,
)
from muster.contracts.bounds import Natural, NonNegative, Positive, PositiveInt
from muster.models.cells.genotype import FORMAT, Genotype
from muster.registry import register
from muster.tasks.classification.task import Classification
from muster.tasks.search import drawing, evolution
from muster.tasks.search.common import DEFAULTS, Search, files_of

log = logging.getLogger("muster")


@register.trainer(name="cars")
@dataclass(frozen=True, kw_only=True)
class CarsTrainer(Search):
    """For task=cars: trains a few paths in each step, and evolves them at intervals.

    Args:
        population: The paths that are kept.
        paths: The members whose gradients a step sums, once the warm-up is over.
        warmup_steps: Steps that each train one fresh random path.
        warmup_epochs: The same in epochs.
        generation_steps: Steps between generations. The first is bred when the warm-up ends.
        generation_epochs: The same in epochs.
        statistics_batches: Training batches on which batch norm is measured anew for each path
            that is scored.
        size_bins: The most genotypes to choose: one from each equal range of sizes.
    """

    population: Annotated[int, Ge(2)] = 8
    paths: PositiveInt = 1
    warmup_steps: Natural | None = 300
    warmup_epochs: NonNegative | None = None
    generation_steps: PositiveInt | None = 125
    generation_epochs: Positive | None = None
    statistics_batches: PositiveInt = 4
    size_bins: PositiveInt = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.paths > self.population:
            raise ConfigError(f"trainer.paths={self.paths}: the population has {self.population}.")
        for name in ("warmup", "generation"):
            if getattr(self, f"{name}_steps") is getattr(self, f"{name}_epochs") is None:
                raise ConfigError(f"trainer.{name}_steps=null: set it, or trainer.{name}_epochs.")
        if self.lookahead:
            raise ConfigError("trainer.lookahead would move operations that are on no drawn path.")
        if self.sync_batch_norm:
            raise ConfigError("trainer.sync_batch_norm: replicas cannot meet inside a drawn path.")

    def switched(self, model: keras.Model) -> Sequence[Sequence[tf.Variable]]:
        if not hasattr(model, "variables_by_choice"):
            raise ConfigError("trainer=cars needs task=cars and model=supernet.")
        return list(model.variables_by_choice())

    def step(self, step: Step) -> None:
        paths = step.given["paths"]

        def summed(batch: Batch) -> Losses:
            total: dict[str, tf.Tensor] = {}
            for path in tf.unstack(paths):
                step.model.path.assign(path)
                total = {k: v + total.get(k, 0.0) for k, v in step.task_losses(batch).items()}
            return total

        used = paths[..., None] == tf.range(len(step.model.operations), dtype=paths.dtype)
        step.apply(step.gradients(summed), active=tf.reshape(tf.reduce_any(used, axis=0), [-1]))

    def driver(self, run: Run) -> Driver:
        return Population(self, run)


class Population(Driver):
    """Draws each step's paths, breeds and selects, and reports the members."""

    def __init__(self, trainer: CarsTrainer, run: Run) -> None:
        self._trainer, self._run, self._model = trainer, run, run.model
        self._space = evolution.Space(run.model.nodes, len(run.model.operations))
        if self._space.size < 2 * trainer.population:
            raise ConfigError(
                f"trainer.population={trainer.population}: a generation needs twice as many "
                f"paths, and the supernet has only {self._space.size}."
            )
        self._warmup = self._in_steps(trainer.warmup_steps, trainer.warmup_epochs)
        self._every = max(self._in_steps(trainer.generation_steps, trainer.generation_epochs), 1)
        if self._warmup >= run.steps:
            log.warning(
                "The run ends at step %d, and the population first trains after step %d "
                "(trainer.warmup_steps).",
                run.steps,
                self._warmup,
            )
        self._members = self._space.distinct(trainer.population, run.rng("population"))
        self._generation = 0
        own = [_count(variables) for variables in run.model.variables_by_choice()]
        self._sizes = np.reshape(own, (*self._members.shape[1:], -1))
        self._shared = _count(run.model.trainable_weights) - sum(own)

    def given(self, step: int) -> Mapping[str, np.ndarray]:
        rng = self._run.rng("paths", step)
        if step < self._warmup:
            return {"paths": self._space.draw(rng)[None]}
        return {"paths": rng.choice(self._members, self._trainer.paths, replace=False)}

    def after_step(self, steps: int) -> None:
        if steps < self._warmup or (steps - self._warmup) % self._every:
            return
        rng = self._run.rng("generation", steps)
        paths = np.concatenate([self._members, self._space.offspring(self._members, rng)])
        merits, sizes = self._merits(self._scores(paths)), self._parameters(paths)
        self._members = paths[evolution.survivors(merits, sizes, len(self._members), rng)]
        self._generation += 1

    def before_evaluation(self, steps: int) -> Mapping[str, bytes]:
        scores, sizes = self._scores(self._members), self._parameters(self._members)
        merits = self._merits(scores)
        chosen = evolution.chosen(merits, sizes, self._trainer.size_bins)
        leader = max(chosen, key=lambda index: merits[index])
        self._take(self._members[leader])

        genotypes = [Genotype.of_path(path, self._model.operations) for path in self._members]
        names = {index: f"genotypes/{rank}.json" for rank, index in enumerate(chosen)}
        members = [
            {
                "score": scores[index],
                "parameters": int(sizes[index]),
                "file": names.get(index),
                "genotype": genotypes[index].as_json(),
            }
            for index in np.argsort(sizes, kind="stable").tolist()
        ]
        about = {"format": FORMAT, "step": steps, "generation": self._generation}
        listing = json.dumps(about | {"metric": self._run.monitor, "members": members})
        return {
            **files_of(genotypes[leader]),
            **{name: genotypes[index].as_file() for index, name in names.items()},
            "population.json": f"{listing}\n".encode(),
            "population.png": drawing.population(scores, sizes, chosen, self._run.monitor),
        }

    def figures(self) -> Mapping[str, float | None]:
        return {"generation": self._generation}

    def state(self) -> Mapping[str, np.ndarray]:
        return {"members": self._members, "generation": np.array(self._generation)}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._members, self._generation = state["members"], int(state["generation"])

    def _in_steps(self, steps: int | None, epochs: float | None) -> int:
        return round((epochs or 0) * self._run.steps_per_epoch) if steps is None else steps

    def _take(self, path: np.ndarray) -> None:
        """The running statistics are a blend of all recent paths', and suit none of them."""
        self._model.path.assign(path)
        self._run.measure_statistics(self._trainer.statistics_batches)

    def _scores(self, paths: np.ndarray) -> list[float | None]:
        scores = []
        for path in paths:
            self._take(path)
            scores.append(self._run.score())
        return scores

    def _merits(self, scores: Sequence[float | None]) -> np.ndarray:
        """More is better. An undefined score counts as the worst."""
        sign = 1 if self._run.goal == "max" else -1
        worst = min((sign * score for score in scores if score is not None), default=0.0)
        return np.array([worst if score is None else sign * score for score in scores])

    def _parameters(self, paths: np.ndarray) -> np.ndarray:
        used = paths[..., None] == np.arange(self._space.operations)
        return np.asarray(self._shared + (used * self._sizes).sum(axis=(1, 2, 3)))


def _count(variables: Sequence[Any]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


@register.task(defaults={**DEFAULTS, "trainer": "cars", "trainer.steps": 750})
@dataclass(frozen=True, kw_only=True)
class Cars(Classification):
    """Searches for cells of several sizes by CARS, and writes them to genotypes/."""

    trainer_kind: ClassVar[type[Trainer]] = CarsTrainer

    def survey(self, spec: DataSpec, splits: Mapping[str, Examples]) -> DataSpec:
        spec = super().survey(spec, splits)
        return dataclasses.replace(spec, facts={**spec.facts, "one_path": True})
