"""Settings that belong to no one entry: the top-level keys, and those common to a group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Lt

from muster.contracts.bounds import Fraction, Natural, NonNegative, Positive, PositiveInt


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The top-level keys.

    Args:
        seed: Sets the initial weights, the data order, augmentation and dropout.
        run_dir: The run's folder. Null makes a new one under `runs/`. A run that is already
            there is resumed.
        sweep_dir: The same for a sweep, whose default is under `sweeps/`.
        precision: Type of the computation; variables stay float32. `mixed` picks the
            device's fast type.
        deterministic: Use only ops that repeat bit for bit. `auto` does on the CPU,
            unless XLA compiles the step.
        threads: CPU threads for each op. `auto` is one for each available core.
        mlflow: Mirror the run to MLflow, where MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME
            say. Needs the `mlflow` extra.
    """

    seed: Annotated[int, Ge(0), Lt(2**32)] = 0
    run_dir: str | None = None
    sweep_dir: str | None = None
    precision: Literal["float32", "mixed", "float16", "bfloat16"] = "float32"
    deterministic: bool | Literal["auto"] = "auto"
    threads: PositiveInt | Literal["auto"] = "auto"
    mlflow: bool = False


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Keys of every optimizer.

    Args:
        learning_rate: The peak rate, which the schedule multiplies.
    """

    learning_rate: Positive = 1e-3


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """Keys of every schedule.

    Args:
        total_steps: The schedule's length. `auto` is the run's.
        warmup_steps: Length of the linear rise to the peak.
        warmup_from: The rate at step 0 of a warm-up, as a share of the peak.
        whole_epochs: After warm-up, change the rate only when an epoch begins.
        reference_batch_size: Scale the rate by the examples in one update, over this.
    """

    total_steps: PositiveInt | Literal["auto"] = "auto"
    warmup_steps: NonNegative = 0
    warmup_from: Fraction = 0.0
    whole_epochs: bool = False
    reference_batch_size: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Keys of every data source.

    Args:
        holdout: Share of the training data to validate on, in place of the set's own split.
            Where it has none, a fifth is held out.
        holdout_seed: Picks the held-out examples. It is apart from `seed`, so that runs with
            different seeds are scored on the same examples.
        bad_examples: What to do about unreadable files, impossible boxes and the like: go on
            without them, with a count, or refuse to start. Either way data.json lists them all.
    """

    holdout: Annotated[float, Gt(0), Lt(1)] | None = None
    holdout_seed: Natural = 0
    bad_examples: Literal["skip", "stop"] = "skip"


@dataclass(frozen=True, kw_only=True)
class MemberSettings:
    """Keys of each task in a group, beside its `task`, `model` and `data`.

    Args:
        weight: How often it is drawn when tasks interleave, or its loss's factor in a joint step.
        batch_size: Null means `trainer.batch_size`.
        eval_batches: Evaluate only this many of its batches. Null means all.
    """

    weight: Positive = 1.0
    batch_size: PositiveInt | None = None
    eval_batches: PositiveInt | None = None


COMMON = {"optimizer": OptimizerSettings, "schedule": ScheduleSettings, "data": DataSettings}
