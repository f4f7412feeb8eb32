"""Translates an experiment's `trainer` and `runtime` sections into Muster's settings."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from muster import ConfigError
from muster.tasks.garden.settings.params import PREFIX, Params, is_below

OPTIMIZER = "trainer.optimizer_config.optimizer"
SCHEDULE = "trainer.optimizer_config.learning_rate"
WARMUP = "trainer.optimizer_config.warmup"
EMA = "trainer.optimizer_config.ema"

RENAMED = {
    "trainer.train_steps": "trainer.steps",
    "trainer.summary_interval": "trainer.log_every",
    "trainer.validation_interval": "trainer.eval_every",
    "trainer.checkpoint_interval": "trainer.checkpoint_every",
    "trainer.max_to_keep": "trainer.keep_checkpoints",
    "task.train_data.global_batch_size": "trainer.batch_size",
    "task.validation_data.global_batch_size": "trainer.eval_batch_size",
    "runtime.mixed_precision_dtype": "precision",
    "runtime.loss_scale": "trainer.loss_scale",
}
STRATEGY_KEYS = tuple(
    f"runtime.{name}" for name in ("distribution_strategy", "num_gpus", "all_reduce_alg", "tpu")
)
_LOOP_KEYS = ("trainer.steps_per_loop", "trainer.train_tf_while_loop")
_EAGER_KEYS = ("runtime.run_eagerly", "trainer.train_tf_function")
# Muster always keeps the best checkpoint, and always saves one on SIGTERM.
_ALWAYS_ON = ("trainer.best_checkpoint_export_subdir", "trainer.preemption_on_demand_checkpoint")
TRANSLATED = (
    *RENAMED,
    *STRATEGY_KEYS,
    *_LOOP_KEYS,
    *_EAGER_KEYS,
    *_ALWAYS_ON,
    "runtime.enable_xla",
)
"""A run stores these only under Muster's names."""

_READ_AT_RUN_TIME = (
    *(OPTIMIZER, SCHEDULE, WARMUP, EMA, "trainer.validation_steps"),
    *("trainer.best_checkpoint_eval_metric", "trainer.best_checkpoint_metric_comp"),
)
# The other keys of these sections, each with the only value that Muster can honour.
_FIXED = {
    "trainer.eval_tf_function": True,
    "trainer.continuous_eval_timeout": 3600,
    "trainer.loss_upper_bound": 1e6,
    "trainer.validation_summary_subdir": "validation",
    "runtime.task_index": -1,
    "runtime.num_packs": 1,
    "runtime.num_cores_per_replica": 1,
    "runtime.default_shard_dim": -1,
    "runtime.tpu_enable_xla_dynamic_padder": None,
}
_UNSUPPORTED_SECTIONS = ("task.differential_privacy_config", "task.pruning")


def choose_strategy(params: Params) -> tuple[str | None, dict[str, Any]]:
    """Returns the name of the strategy, if Muster has one like it, and its settings."""
    kind, gpus, algorithm, address = map(params.get, STRATEGY_KEYS)
    kind = str(kind or "off").lower()  # YAML reads `off` as false.
    if kind == "tpu":
        return "tpu", {"strategy.address": address} if address else {}
    if kind == "multi_worker_mirrored":
        return "multi_worker", {"strategy.communication": "ring"} if algorithm == "ring" else {}
    if kind not in ("mirrored", "one_device", "off"):
        return None, {}
    if kind == "mirrored" and gpus > 1:
        return "mirrored", {"strategy.replicas": gpus}
    if gpus == 0 and "runtime.num_gpus" in params.changes:
        return "one_device", {"strategy.device": "cpu"}
    return "auto" if kind == "mirrored" and not gpus else "one_device", {}


def find_peak_rate(params: Params) -> float | None:
    """Returns the learning rate that the schedule is a multiple of."""
    branch = f"{SCHEDULE}.{params.get(f'{SCHEDULE}.type')}"
    rates = [params.get(f"{branch}.{name}") for name in ("initial_learning_rate", "learning_rate")]
    return max([x for x in rates if x] or params.get(f"{branch}.values") or [0]) or None


def find_warmup_key(params: Params) -> str:
    return f"{WARMUP}.{params.get(f'{WARMUP}.type')}.warmup_steps"


def translate(
    params: Params, written: Collection[str] | None, names: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the settings that follow from the `written` keys, or with None from all.

    `names` are those of the run's entries, by group.
    """

    def has(*sections: str) -> bool:
        return written is None or any(is_below(key, *sections) for key in written)

    settings = {own: params.get(key) for key, own in RENAMED.items() if has(key)}
    is_scoring = written is not None and settings.get("trainer.steps") == 0
    unset = {"precision": "float32", "trainer.loss_scale": "dynamic"}
    settings = {key: value or unset.get(key) for key, value in settings.items()}
    settings = {key: value for key, value in settings.items() if value}
    if is_scoring:
        settings["trainer.steps"] = 0
    strategy, options = choose_strategy(params)
    if has(*STRATEGY_KEYS) and strategy == names["strategy"]:
        settings |= options
    if has("runtime.enable_xla"):  # Theirs applies only on a GPU, as `auto` does.
        compiles = params.get("runtime.enable_xla") or names["strategy"] == "tpu"
        settings["trainer.xla"] = "auto" if compiles else False
    if has(*_EAGER_KEYS):
        is_eager, uses_function = map(params.get, _EAGER_KEYS)
        settings["trainer.eager"] = bool(is_eager or not uses_function)
    if has(*_LOOP_KEYS):
        length = params.get(_LOOP_KEYS[0]) if params.get(_LOOP_KEYS[1]) else 1
        is_limit = 0 < (length or 0) < params.get("trainer.summary_interval")
        settings["trainer.steps_per_loop"] = length if is_limit else "auto"
    if has(SCHEDULE) and names["optimizer"] == "garden" and (rate := find_peak_rate(params)):
        settings["optimizer.learning_rate"] = rate
    if has(WARMUP):
        settings["schedule.warmup_steps"] = params.get(find_warmup_key(params)) or 0
    if has(EMA):
        settings |= _translate_ema(params)
    return settings


def _translate_ema(params: Params) -> dict[str, Any]:
    if not params.is_on(EMA):
        return {"trainer.average": "none", "trainer.average_start": 0}
    return {
        "trainer.average": "ema",
        "trainer.average.decay": params.get(f"{EMA}.average_decay"),
        "trainer.average.dynamic": params.get(f"{EMA}.dynamic_decay"),
        "trainer.average_start": params.get(f"{EMA}.start_step"),
    }


def check_supported(params: Params, names: Mapping[str, str], *, chose_strategy: bool) -> None:
    """Refuses what Muster can neither translate nor leave to the experiment's Task."""
    experiment = f"task.experiment={params.schema.experiment}"
    if not params.schema.has_task:
        raise ConfigError(
            f"{experiment}: no Task is registered for its {params.schema.config_classes[0]}. Add "
            "the module that has it with --plugin."
        )
    if params.schema.has_own_optimizer and "garden" in (names["optimizer"], names["schedule"]):
        raise ConfigError(
            f"{experiment} builds its optimizer in code of its own, which Muster does not run. "
            "Choose both of Muster's, as in optimizer=sgd schedule=cosine."
        )
    for key, value in params.list_active().items():
        is_theirs = is_below(key, "task", *TRANSLATED, *_READ_AT_RUN_TIME)
        if not is_theirs and (value != _FIXED[key] if key in _FIXED else value):
            off = _FIXED.get(
                key, params.schema.defaults.get(key) if key in params.changes else None
            )
            raise ConfigError(
                f"{key}={value}: Muster has nothing like this. To go without it, add "
                f"{PREFIX}{key}={'null' if off is None else str(off).lower()}"
            )
    for section in _UNSUPPORTED_SECTIONS:
        if section in params.schema.sections and params.is_on(section):
            raise ConfigError(f"{section}: Muster cannot apply this. Add {PREFIX}{section}=null")
    _check_strategy(params, names["strategy"], chose_strategy)


def _check_strategy(params: Params, chosen: str, is_explicit: bool) -> None:
    kind, _, algorithm, address = map(params.get, STRATEGY_KEYS)
    if address and chosen != "tpu":
        raise ConfigError(
            f"runtime.tpu={address}: only strategy=tpu connects to a TPU. Add that, or "
            f"{PREFIX}runtime.tpu=null"
        )
    if not is_explicit and choose_strategy(params)[0] in ("tpu", None):
        offer = "strategy=tpu to use one, or " if kind == "tpu" else ""
        raise ConfigError(
            f"runtime.distribution_strategy={kind}: Muster does not choose this by itself. Add "
            f"{offer}strategy=auto for this machine's GPUs or CPU."
        )
    if algorithm not in (None, "nccl", "ring"):
        raise ConfigError(
            f"runtime.all_reduce_alg={algorithm}: Muster uses NCCL. Add "
            f"{PREFIX}runtime.all_reduce_alg=null"
        )
