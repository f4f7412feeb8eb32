"""Checks a composed config, and says of each mistake how to mend it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from muster.contracts import ConfigError, FedTask, Trainer
from muster.contracts.errors import suggest
from muster.registry import entries, keys, values
from muster.registry.entries import Entry
from muster.registry.keys import Config


def validate(
    config: Config, recorded: Mapping[str, Any] | None = None, *, needs_data: bool = True
) -> Config:
    """The config with every value in its declared type, and paths made absolute.

    Args:
        config: Composed and resolved.
        recorded: The config of a run that is being resumed or evaluated. Files that it names
            need no longer exist, except for its data.
        needs_data: Whether that data will be read.
    """
    choices = keys.chosen(config)
    known = keys.params(choices)
    flat = keys.flatten(config)
    before = keys.flatten(recorded or {})
    in_epochs = {s for s, e in keys.length_pairs(known).items() if flat.get(e) is not None}
    mistakes = [
        _unknown(key, value, choices)
        for key, value in flat.items()
        if key not in known and key.removesuffix(".name") not in choices
    ]
    result: Config = {group: {"name": entry.name} for group, entry in choices.items()}
    for key, param in known.items():
        if key not in flat:
            mistakes.append(f"{key} is required: {values.describe(param.hint)}.")
            continue
        external = (needs_data and key.startswith("data.")) or before.get(key) != flat[key]
        try:
            value = (
                None if key in in_epochs else values.parse(param.hint, flat[key], external=external)
            )
        except ValueError as error:
            mistakes.append(f"{key}={values.show(flat[key])}: {error}")
            continue
        group = key.rpartition(".")[0]
        (result[group] if group else result)[param.name] = values.plain(value)
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    for key in ("run_dir", "sweep_dir"):
        result[key] = _place(key, result[key])
    _check_together(result)
    return result


def refuse_misspellings(lines: Sequence[str]) -> None:
    """Refuses overrides that no composition could accept, in half the time of trying one.

    A key counts only if no entry has it and one is close. All else is left to `validate`, which
    knows the chosen entries and so can say more.
    """
    typed = dict(line.lstrip("+").partition("=")[::2] for line in lines)
    known = {g: [n for e in entries.of_kind(g).values() for n in e.params] for g in entries.GROUPS}
    anywhere = {"name", *keys.TOP_LEVEL, *(name for names in known.values() for name in names)}
    mistakes = []
    for key, value in typed.items():
        group, _, name = key.partition(".")
        if group not in known or not name.isidentifier() or name in anywhere:
            continue
        if entry := entries.of_kind(group).get(typed.get(group, "")):
            mistakes.append(_unknown(key, value, {group: entry}))
        elif near := suggest(name, known[group], f"{group}.", cutoff=0.8):
            mistakes.append(f"{key}={value}: no {group} has a parameter {name!r}.{near}")
    if mistakes:
        raise ConfigError("\n".join(mistakes))


def _place(key: str, folder: str | None) -> str | None:
    if folder == "":
        raise ConfigError(f"{key}=: expected a folder, or null.")
    if folder is None or "://" in folder:
        return folder
    return os.path.abspath(os.path.expanduser(folder))


def _check_together(config: Config) -> None:
    # These are plain settings objects, which check their own fields against each other.
    entries.build(config, "search")
    task, trainer = entries.build(config, "task"), entries.build(config, "trainer")
    if not isinstance(trainer, kind := getattr(task, "trainer_kind", Trainer)):
        fitting = (e.name for e in entries.of_kind("trainer").values() if e.target is kind)
        raise ConfigError(
            f"trainer={config['trainer']['name']}: task={config['task']['name']} needs "
            f"trainer={next(fitting, kind.__name__)}, or a subclass of it."
        )
    if isinstance(task, FedTask):
        for key in ("trainer.epochs", "trainer.eval_batch_size", "data.holdout"):
            if keys.flatten(config)[key] is not None:
                raise ConfigError(f"{key}: task={config['task']['name']} reads no data set.")
    trainer.check(keys.flatten(config))
    if trainer.loss_scale != "dynamic" and config["precision"] not in ("float16", "mixed"):
        raise ConfigError(
            f"trainer.loss_scale={trainer.loss_scale:g}: only precision=float16 scales the loss."
        )
    schedule = config["schedule"]
    if schedule["warmup_from"] and not (schedule["warmup_steps"] or schedule["warmup_epochs"]):
        raise ConfigError(
            f"schedule.warmup_from={schedule['warmup_from']}: this needs schedule.warmup_steps "
            "or schedule.warmup_epochs."
        )


def _unknown(key: Any, value: Any, choices: Mapping[str, Entry]) -> str:
    key = str(key)
    group, _, name = key.partition(".")
    if group == "experiment":
        return "A recipe's file must begin with the line `# @package _global_`."
    if group not in choices:
        while isinstance(value, Mapping) and value:
            inner, value = next(iter(value.items()))
            key = f"{key}.{inner}"
        everything = [*keys.CHOICES, *keys.params(choices)]
        same_name = [other for other in everything if other.endswith(f".{key}")]
        near = f" Did you mean {same_name[0]}?" if same_name else suggest(key, everything)
        return (
            f"{key}={values.show(value)}: there is no such key.{near}\n"
            f"  Groups: {', '.join(keys.CHOICES)}\n  Top-level keys: {', '.join(keys.TOP_LEVEL)}"
        )
    entry = choices[group]
    if entry.name == "per_task":
        return f"{key}: each member has its own, as in tasks.NAME.{key}."
    elsewhere = [f"{g}.{name}" for g, other in choices.items() if name in other.params]
    elsewhere += [name] if name in keys.TOP_LEVEL else []
    meant = {"lr": "learning_rate"}.get(name, name)
    near = suggest(meant, entry.params, f"{group}.")
    others = [f"{group}={e.name}" for e in entries.of_kind(group).values() if name in e.params]
    if elsewhere or others:
        near = f" Did you mean {elsewhere[0]}?" if elsewhere else ""
    lines = [
        f"{key}={values.show(value)}: {entry.name} has no parameter {name!r}.{near}",
        f"  {entry.name} accepts: {', '.join(entry.params) or 'no parameters'}",
    ]
    if others:
        lines.append(f"  For {name}, use {' or '.join(others)}.")
    return "\n".join(lines)
