"""The base class of trainers, which holds the training loop's settings and defines the step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Gt, Le

from muster.compat.lazy import keras, tf
from muster.contracts.bounds import (
    BIASES_AND_NORMS,
    Check,
    Choice,
    Decay,
    NamesRun,
    Natural,
    NonNegative,
    Pattern,
    Positive,
    PositiveInt,
)
from muster.contracts.driver import Driver, Run
from muster.contracts.errors import ConfigError
from muster.contracts.step import Action, Step
from muster.contracts.thresholds import check_goal


def _resolve_folder(location: str) -> str:
    if "://" in location:
        return location
    path = Path(location).expanduser().absolute()
    prefix = str(path).removesuffix(".index")
    if Path(f"{prefix}.index").is_file():  # a TensorFlow checkpoint
        return prefix
    if not path.is_dir():
        raise ValueError(f"there is no folder {path}.")
    return str(path)


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """The standard trainer: one loss and one optimizer update in each step.

    Subclass it to add settings, further optimizers (`actions`) or a custom training step (`step`).
    A subclass with settings must be a `@dataclass(frozen=True, kw_only=True)` too.

    Args:
        steps: Number of training steps (optimizer updates). 0 only scores the starting weights.
        epochs: Number of passes over the training data, in place of `steps`.
        step_limits: The fewest and the most steps that `epochs` may come to, as [min,max]. A
            recipe's give way to a length that you set.
        batch_size: Global batch size, which is divided among the replicas.
        accumulate: Gradient accumulation: the number of batches that make one update.
        steps_per_loop: The most steps that run in one `tf.while_loop`, without the host. `auto`
            runs up to the next log row. A loop is shortened to last about two seconds.
        input_workers: Number of processes that prepare batches, like PyTorch's `num_workers`.
            0 uses threads. `auto` starts with threads, and moves to processes if steps wait.
        eval_batch_size: Batch size for evaluation. Null means `batch_size`.
        eval_every: Steps between evaluations. `auto` is a fifth of the run.
        checkpoint_every: Steps between checkpoints. The best and last steps are saved too.
        keep_checkpoints: Number of recent checkpoints to keep, in addition to the best.
        monitor: The validation metric that selects the best checkpoint and drives early stopping.
            Null means the task's default.
        goal: Whether to maximise or minimise `monitor`, if the task does not declare it.
        patience: Early stopping: stop after this many evaluations in a row without improvement.
        min_delta: Early stopping: the margin by which `monitor` must improve.
        clip_norm: Gradient clipping by global norm: the maximum norm of all gradients together.
        clip_each_norm: Gradient clipping for each variable: its maximum norm, before `clip_norm`.
        l2: L2 regularization (coupled weight decay): adds `l2` times half the sum of squared
            weights to the loss.
        l2_exclude: Regular expression for variables to exclude from `l2`. Null excludes none.
        freeze: Regular expression for variables to freeze. They get no update and no weight decay.
        lr_scale: Per-layer learning rate multipliers, by regular expression on variable names.
        average: Weight averaging: evaluate and save an average of the weights, such as `ema` or
            `swa`. See `muster list average`.
        average_start: Number of updates before weight averaging begins.
        ema_decay: Short for `trainer.average.decay` of `ema`.
        ema_dynamic: Short for `trainer.average.dynamic` of `ema`.
        swa_every: Short for `trainer.average.every` of `swa`.
        swa_batches: Short for `trainer.average.batches` of `swa`.
        lookahead: Lookahead: at intervals, move the weights towards a slow copy of them.
        lookahead_every: Updates between Lookahead's synchronisations (its k).
        lookahead_rate: How far Lookahead's slow copy moves towards the weights (its alpha).
        loss_scale: Loss scaling for float16 mixed precision: `dynamic`, or a fixed factor.
        xla: JIT-compile the forward and backward passes with XLA. `auto` does so on a GPU.
        eager: Run the steps eagerly, without `tf.function`, for debugging.
        sync_batch_norm: Synchronized batch normalization (SyncBN): use all replicas' statistics.
        warm_start: Initial weights for fine-tuning: a run (its best checkpoint is used), as a
            folder, `best:SWEEP` or `tag:NAME`, or a checkpoint folder. `task=garden` also takes a
            TensorFlow checkpoint.
        warm_start_only: Regular expression for the variables to load from `warm_start`.
        log_every: Steps between rows of the training log.
        log_gradients: Log the gradient norm of each variable.
        log_inputs: Number of training images to write to TensorBoard with each row of the log.
        pictures: Number of validation predictions to draw at each evaluation, if the task can.
            A quarter are the worst, and the others cover as many classes as they can.
        picture_threshold: The lowest score of a drawn detection: a number, or as `--threshold`
            takes it, such as `f1` or `precision:0.9`, chosen anew at each evaluation.
        profile: Capture a TensorBoard profiler trace of the steps [first,last], or with true, of
            five early steps.
        callbacks: Callbacks to run beside checkpointing, early stopping and logging, in order.
            See `muster list callback`.
    """

    steps: Natural | None = 1000
    epochs: Positive | None = None
    step_limits: tuple[PositiveInt, PositiveInt] | None = None
    batch_size: PositiveInt = 32
    accumulate: PositiveInt = 1
    steps_per_loop: PositiveInt | Literal["auto"] = "auto"
    input_workers: Natural | Literal["auto"] = "auto"
    eval_batch_size: PositiveInt | None = None
    eval_every: PositiveInt | Literal["auto"] = "auto"
    checkpoint_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 2
    monitor: str | None = None
    goal: Literal["max", "min"] | None = None
    patience: PositiveInt | None = None
    min_delta: NonNegative = 0.0
    clip_norm: Positive | None = None
    clip_each_norm: Positive | None = None
    l2: NonNegative = 0.0
    l2_exclude: Pattern | None = BIASES_AND_NORMS
    freeze: Pattern | None = None
    lr_scale: dict[Pattern, Positive] = field(default_factory=dict)
    average: Literal["none"] | Annotated[str, Choice("average")] = "none"
    average_start: Natural = 0
    ema_decay: Decay = field(default=0.99, metadata={"shorthand": "average.ema.decay"})
    ema_dynamic: bool = field(default=True, metadata={"shorthand": "average.ema.dynamic"})
    swa_every: PositiveInt = field(default=10, metadata={"shorthand": "average.swa.every"})
    swa_batches: PositiveInt = field(default=20, metadata={"shorthand": "average.swa.batches"})
    lookahead: bool = False
    lookahead_every: PositiveInt = 6
    lookahead_rate: Annotated[float, Gt(0), Le(1)] = 0.5
    loss_scale: Positive | Literal["dynamic"] = "dynamic"
    xla: bool | Literal["auto"] = "auto"
    eager: bool = False
    sync_batch_norm: bool = False
    warm_start: Annotated[str, NamesRun(), Check(_resolve_folder, external=True)] | None = None
    warm_start_only: Pattern | None = None
    log_every: PositiveInt = 25
    log_gradients: bool = False
    log_inputs: Natural = 0
    pictures: Natural = 4
    picture_threshold: Annotated[float | str, Check(check_goal)] = "f1"
    profile: bool | tuple[PositiveInt, PositiveInt] = False
    chosen_callbacks: Sequence[Annotated[str, Choice("callback")]] = field(
        default=(), metadata={"key": "callbacks"}
    )

    def __post_init__(self) -> None:
        if self.steps is None and self.epochs is None:
            raise ConfigError("trainer.steps=null: set trainer.steps or trainer.epochs.")
        if self.step_limits and self.step_limits[0] > self.step_limits[1]:
            raise ConfigError(f"trainer.step_limits={list(self.step_limits)}: expected [min,max].")
        if self.eager and self.xla is True:
            raise ConfigError("trainer.xla=true: an eager step is not compiled. Drop one of them.")
        if isinstance(self.profile, tuple) and self.profile[0] > self.profile[1]:
            raise ConfigError(f"trainer.profile={list(self.profile)}: put the smaller first.")
        prerequisites = {
            "average=ema or swa": (self.average != "none", ["average_start"]),
            "average=ema": (self.average == "ema", ["ema_decay", "ema_dynamic"]),
            "average=swa": (self.average == "swa", ["swa_every", "swa_batches"]),
            "lookahead=true": (self.lookahead, ["lookahead_every", "lookahead_rate"]),
            "epochs": (self.epochs is not None, ["step_limits"]),
            "pictures": (self.pictures > 0, ["picture_threshold"]),
            "patience": (self.patience is not None, ["min_delta"]),
            "l2": (self.l2 > 0, ["l2_exclude"]),
            "warm_start": (self.warm_start is not None, ["warm_start_only"]),
        }
        for prerequisite, (enabled, names) in prerequisites.items():
            for name in names:
                if not enabled and (value := getattr(self, name)) != getattr(type(self), name):
                    raise ConfigError(f"trainer.{name}={value}: this needs trainer.{prerequisite}.")

    def draw(
        self, weights: Mapping[str, float], rng: np.random.Generator, epoch: int, epochs: int
    ) -> Sequence[str]:
        """Returns the names of the tasks that a multitask step trains. The default is all of them.

        Args:
            weights: Each task's weight, by name.
            rng: A generator that is derived from the seed and the step.
            epoch: The current epoch, counted from 0.
            epochs: The number of epochs in the whole schedule.
        """
        return list(weights)

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises ConfigError if a setting of the run is unsupported. `settings` has dotted keys."""

    def actions(self) -> Mapping[str, Action]:
        """Returns the extra updates of each step, by the names that they are logged under."""
        return {}

    def reserved(self) -> float:
        """Returns the fraction of the training data to hold out for actions and `Run.score`."""
        return 0.0

    def switched(self, model: keras.Model) -> Sequence[Sequence[tf.Variable]]:
        """Returns groups of variables that `Step.apply` can skip. Each has its own optimizer."""
        return ()

    def driver(self, run: Run) -> Driver:
        """Returns the hooks that run on the host, between the steps of this run."""
        return Driver()

    def step(self, step: Step) -> None:
        """Runs one traced step on one replica: each action in turn, then the main update."""
        for name in self.actions():
            action = step.action(name)
            action.apply(action.gradients(action.task_losses))
        step.apply(step.gradients(step.task_losses))
