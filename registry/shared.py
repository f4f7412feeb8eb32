"""The top-level settings, and those that all entries of a group have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Lt

from muster.contracts.bounds import Fraction, Natural, NonNegative, Positive, PositiveInt


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The top-level settings.

    Args:
        seed: Random seed for the initial weights, the data order, augmentation and dropout.
        run_dir: The run's output folder. Null creates one under `runs/`. If the folder already
            holds a run, that run is resumed.
        sweep_dir: A sweep's output folder, which works like `run_dir`. Null uses `sweeps/`.
        precision: Mixed precision: the dtype of the computation, while variables stay float32.
            `mixed` picks float16 or bfloat16, whichever is fast on the device.
        deterministic: Op determinism, for bit-for-bit reproducible results. `auto` enables it on
            the CPU, unless XLA compiles the step.
        threads: Number of CPU threads for each op. `auto` is one for each available core.
        mlflow: Also log the run to MLflow, as set by MLFLOW_TRACKING_URI and
            MLFLOW_EXPERIMENT_NAME. Needs the `mlflow` extra.
        reuse: Return an earlier run with the same config, code, data and parents, or resume it if
            it is unfinished. A different run in `run_dir` is renamed to make way.
    """

    seed: Annotated[int, Ge(0), Lt(2**32)] = 0
    run_dir: str | None = None
    sweep_dir: str | None = None
    precision: Literal["float32", "mixed", "float16", "bfloat16"] = "float32"
    deterministic: bool | Literal["auto"] = "auto"
    threads: PositiveInt | Literal["auto"] = "auto"
    mlflow: bool = False
    reuse: bool = False


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Settings of every optimizer.

    Args:
        learning_rate: The peak learning rate, which the schedule multiplies.
    """

    learning_rate: Positive = 1e-3


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """Settings of every learning rate schedule.

    Args:
        total_steps: Length of the schedule. `auto` is the length of the run.
        warmup_steps: Length of the linear learning rate warmup.
        warmup_from: The learning rate at the start of the warmup, as a fraction of the peak.
        whole_epochs: After the warmup, change the learning rate only at the start of an epoch.
        reference_batch_size: Linear scaling rule: multiply the learning rate by the number of
            examples in one update, divided by this.
    """

    total_steps: PositiveInt | Literal["auto"] = "auto"
    warmup_steps: NonNegative = 0
    warmup_from: Fraction = 0.0
    whole_epochs: bool = False
    reference_batch_size: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Settings of every data source.

    Args:
        holdout: Fraction of the training data to hold out as the validation split, in place of the
            data set's own. If it has none, about a fifth is held out.
        holdout_seed: Random seed of that split. It is separate from `seed`, so that runs with
            different seeds are evaluated on the same examples.
        holdout_method: `hash` picks each example's side from its content or path, so that it
            stays there as the data grows. `shuffle` holds out an exact share of each class, and
            any added example reshuffles all. `auto` is `hash`, or what a resumed run began with.
        folds: K-fold cross-validation: the number of stratified folds that the training data is
            divided into. Without `fold`, a sweep runs them all.
        fold: The one fold to validate on, counted from 0.
        group: Keeps related examples, such as a patient's, in one fold or on one side of the
            holdout. A column name, or a regular expression whose first group is searched for in
            each file's path.
        bad_examples: Whether to skip and count unreadable files, invalid boxes and the like, or to
            stop before training. Either way, data.json lists them all.
        columns: The columns of a CSV file that has no header, as in
            [file,xmin,ymin,xmax,ymax,label]. Name those to ignore `_`.
        label_separator: What separates several labels in one cell of a table: `space`, any other
            text, or `none`. Null takes `;` and `|`, and `,` too in a column such as `labels`.
        label_type: Whether the numbers in an array of labels are `classes`, or `values` for
            regression. `auto` follows the task's loss, and else takes whole numbers for classes.
        pixel_range: The values of 16-bit or float images that become black and white, as
            [low,high]. Null takes 0 to 65535, or for floats 0 to 1 or 0 to 255.
        yolo_points: Whether a long line in a YOLO file is a box with `keypoints`, or a `polygon`.
    """

    holdout: Annotated[float, Gt(0), Lt(1)] | None = None
    holdout_seed: Natural = 0
    holdout_method: Literal["auto", "hash", "shuffle"] = "auto"
    folds: Annotated[int, Ge(2)] | None = None
    fold: Natural | None = None
    group: str | None = None
    bad_examples: Literal["skip", "stop"] = "skip"
    columns: tuple[str, ...] | None = None
    label_separator: str | None = None
    label_type: Literal["auto", "classes", "values"] = "auto"
    pixel_range: tuple[float, float] | None = None
    yolo_points: Literal["auto", "keypoints", "polygon"] = "auto"


@dataclass(frozen=True, kw_only=True)
class SubtaskSettings:
    """Settings of each task of a multitask run, in addition to its `task`, `model` and `data`.

    Args:
        weight: Its sampling weight when tasks interleave, or its loss weight in a joint step.
        batch_size: Its batch size. Null means `trainer.batch_size`.
        eval_batches: Maximum number of batches to evaluate. Null means all.
    """

    weight: Positive = 1.0
    batch_size: PositiveInt | None = None
    eval_batches: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class TransformSettings:
    """Settings of every transform.

    Args:
        probability: The probability that a training example gets this transform.
        until: The fraction of the schedule after which the transform is no longer applied.
    """

    probability: Fraction = 1.0
    until: Fraction = 1.0


@dataclass(frozen=True, kw_only=True)
class AverageSettings:
    """Settings of every kind of weight averaging.

    Args:
        batches: Training batches on which the batch norm statistics are recomputed for the
            averaged weights. With 0, the statistics are averaged like the weights.
    """

    batches: Natural = 0


COMMON = {
    "optimizer": OptimizerSettings,
    "schedule": ScheduleSettings,
    "data": DataSettings,
    "transform": TransformSettings,
    "average": AverageSettings,
}
