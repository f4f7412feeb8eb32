"""Merges an experiment's defaults, its YAML files and `task.params` into a run's settings."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from muster import ConfigError, DataError
from muster.data.io.documents import load_settings_yaml
from muster.tasks.garden.settings import conflicts, locations, translation
from muster.tasks.garden.settings.params import PREFIX, Params, flatten, is_below
from muster.tasks.garden.settings.schema import load_schema

Layer = dict[str, Any]

_GROUPS = ("data", "optimizer", "schedule", "strategy")
_DATA_SECTIONS = ("task.train_data", "task.validation_data")

log = logging.getLogger("muster")


def imply_choices(given: Layer) -> dict[str, str]:
    """Returns the entries that the experiment's config calls for, by group."""
    if not isinstance(experiment := given.get("task.experiment"), str):
        return {}
    params = Params(load_schema(experiment), {})
    _read_files(params, given)
    _set_all(params, _select_params(given))
    choices = {}
    if (strategy := translation.choose_strategy(params)[0]) not in ("tpu", None):
        choices["strategy"] = str(strategy)
    if not params.get(f"{translation.OPTIMIZER}.type"):
        choices["optimizer"] = "adam"
    if not params.get(f"{translation.SCHEDULE}.type"):
        choices["schedule"] = "constant"
    if any(given.get(f"data.{name}") for name in ("path", "annotations", "images")):
        choices["data"] = conflicts.find_data_source(params)
    return choices


def expand_settings(
    recorded: Layer, recipe: Layer, typed: Layer, *, chosen_groups: Collection[str]
) -> list[Layer]:
    """Returns the layers of the run's settings, in rising precedence.

    The last has all of `task.params`, with what the YAML files hold, so that a run's config.yaml
    is complete without them.

    Args:
        recorded: The settings of a run that is being resumed or evaluated.
        recipe: Those of Hydra's YAML files, and the names of the entries.
        typed: Those of the command line.
        chosen_groups: The groups that the command line has chosen an entry of.
    """
    given = recipe | typed
    if not isinstance(experiment := (recorded | given).get("task.experiment"), str):
        return [recorded, recipe, typed]  # Validation says what is wrong.
    names = {group: given[f"{group}.name"] for group in _GROUPS}
    params = Params(load_schema(experiment), {})
    layers = [translation.translate(params, None, names), _drop_params(recorded)]
    _set_all(params, _select_params(recorded))
    in_files = _read_files(params, given)
    layers.append(translation.translate(params, in_files, names))
    _clear_replaced(params, recorded, given, names)
    written: Layer = {}
    for layer in (recipe, typed):
        _set_all(params, own := _select_params(layer))
        layers += [translation.translate(params, own, names), _drop_params(layer)]
        conflicts.check_layer(params, own, layer, layers[-2], names)
        written |= own
    for key in (key for key in in_files if key in params.changes and not params.is_active(key)):
        if in_files.get(str(params.find_obstacle(key))) == in_files[key]:  # not a later change
            _warn_once(f"{in_files[key]}: {key}: {conflicts.explain_inactive(params, key)}")

    merged = {key: value for layer in layers for key, value in layer.items()}
    is_explicit = "strategy" in chosen_groups or names["strategy"] != "auto"
    conflicts.check_run(params, merged, given, names)
    translation.check_supported(params, names, chose_strategy=is_explicit)
    _yield_to_overrides(params, layers, recorded, given, written)
    locations.check_remote(params)
    locations.make_absolute(params)
    if not recorded:
        trains = merged.get("trainer.steps") != 0 and names["data"] == "garden"
        locations.check_files(params, trains=trains)
    own = _make_absolute(given) | {"task.params": {}}
    if isinstance(start := given.get("trainer.warm_start"), str):
        own["trainer.warm_start"] = locations.pin_checkpoint(start)
    return [*layers, own | _list_stored(params, names, written, _select_params(recorded))]


def _select_params(layer: Layer) -> Layer:
    own = {key: value for key, value in layer.items() if is_below(key, PREFIX[:-1])}
    if not isinstance(whole := own.get(PREFIX[:-1], {}), Mapping):
        raise ConfigError(f"task.params={whole}: expected keys below it, as in {PREFIX}KEY=VALUE.")
    return {
        key.removeprefix(PREFIX): x for key, x in flatten(own).items() if key.startswith(PREFIX)
    }


def _drop_params(layer: Layer) -> Layer:
    return {key: value for key, value in layer.items() if not is_below(key, PREFIX[:-1])}


def _set_all(params: Params, values: Layer, source: str | None = None) -> None:
    for key, value in values.items():
        params.set(key, value, source)


def _make_absolute(given: Layer) -> Layer:
    """Returns those of `task.config` and `task.model_dir` that are given."""
    settings: Layer = {}
    if files := given.get("task.config"):
        files = files if isinstance(files, list) else [files]
        settings["task.config"] = [locations.to_absolute(str(file)) for file in files]
    if folder := given.get("task.model_dir"):
        settings["task.model_dir"] = locations.pin_checkpoint(locations.to_absolute(str(folder)))
    return settings


def _read_files(params: Params, given: Layer) -> dict[str, str]:
    """Applies the YAML files, and returns the last that has set each key."""
    settings, sources = _make_absolute(given), dict[str, str]()
    files = settings.get("task.config", [])
    if location := settings.get("task.model_dir"):
        is_prefix = os.path.isfile(f"{location}.index")
        if not (is_prefix or "://" in location or os.path.isdir(location)):
            raise DataError(f"task.model_dir: there is no folder or checkpoint {location}.")
        saved = f"{os.path.dirname(location) if is_prefix else location.rstrip('/')}/params.yaml"
        if os.path.isfile(saved) or ("://" in saved and not files):
            files = [saved, *files]
    for file in files:
        if not isinstance(tree := load_settings_yaml(file), Mapping):
            raise DataError(f"{file}: expected the sections task, trainer and runtime.")
        if dotted := [key for key in tree if "." in str(key)]:
            raise DataError(f"{file}: {dotted[0]}: in YAML, indent each name below the one before.")
        _set_all(params, values := flatten(tree), file)
        sources |= dict.fromkeys(values, file)
    return sources


def _clear_replaced(
    params: Params, recorded: Layer, given: Layer, names: Mapping[str, str]
) -> None:
    """Clears what the files and the defaults say of the data and weights that Muster supplies."""
    cleared: Layer = {}
    if names["data"] != "garden" and recorded.get("data.name", "garden") == "garden":
        cleared = {
            f"{x}.{name}": "" for x in _DATA_SECTIONS for name in ("input_path", "tfds_name")
        }
        cleared |= {"task.annotation_file": None, "trainer.validation_steps": -1}
        cleared["task.validation_data.drop_remainder"] = False
    has_default = "task.init_checkpoint" not in params.changes
    if given.get("task.model_dir") or (given.get("trainer.warm_start") and has_default):
        cleared["task.init_checkpoint"] = ""
    _set_all(params, {key: x for key, x in cleared.items() if key in params.schema.defaults})


def _yield_to_overrides(
    params: Params, layers: list[Layer], recorded: Layer, given: Layer, written: Layer
) -> None:
    """Changes what went with a setting of the experiment's, where Muster's has replaced that."""
    precision = given.get("precision")
    if precision and precision != recorded.get("precision"):
        dtype = precision if precision in ("float16", "bfloat16") else "float32"
        for key in (f"{section}.dtype" for section in _DATA_SECTIONS):
            if params.get(key) not in (None, dtype) and key not in written:
                params.set(key, dtype)
        if precision != "float16" and "trainer.loss_scale" not in given:
            layers.append({"trainer.loss_scale": "dynamic"})
    # A default for ImageNet on a pod does not suit a user's own folder.
    is_unset = "task.validation_data.global_batch_size" not in params.changes
    is_unset &= "trainer.eval_batch_size" not in given and not recorded
    if given["data.name"] != "garden" and is_unset:
        layers.append({"trainer.eval_batch_size": None})
    if given.get("trainer.eager") is True and "trainer.steps_per_loop" not in given:
        layers.append({"trainer.steps_per_loop": "auto"})
    if given.get("trainer.average") == "none" and "trainer.average_start" not in given:
        layers.append({"trainer.average_start": 0})


def _list_stored(
    params: Params, names: Mapping[str, str], written: Layer, recorded: Layer
) -> Layer:
    """Leaves out what has no effect, so that runs of one config have the same keys."""
    unused = [*translation.TRANSLATED]
    if names["optimizer"] != "garden":
        unused.append(translation.OPTIMIZER)
    if names["schedule"] != "garden":
        unused += [translation.SCHEDULE, translation.WARMUP]
    stored = {}
    for key, value in params.changes.items():
        is_default = params.is_default(key)
        is_kept = key in written or key in recorded or locations.is_remote(key, value)
        if params.is_active(key) and not is_below(key, *unused) and (is_kept or not is_default):
            stored[PREFIX + key] = value
    return stored


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
