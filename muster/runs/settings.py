"""Reads and writes a run's config.yaml, and the .config.json that caches it.

Parsing YAML would take most of the time of listing thousands of runs. The JSON copy records the
hash of the YAML file, and is ignored once that file has been edited.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

import yaml
from omegaconf import OmegaConf

from muster.compat import remote
from muster.contracts import DataError, limits
from muster.runs import storage
from muster.runs.storage import AnyPath

_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

REPEAT_KEY = re.compile(r"seed|(tasks\.[^.]+\.)?data\.(holdout_seed|fold)")
"""Runs that differ only in these keys are repeats of one config."""

CACHE = ".config.json"  # A trainer's driver may write any file whose name has no leading dot.


def write_config(folder: AnyPath, config: Mapping[str, Any]) -> None:
    # Without run_dir, the folder can be moved and the file can start a new run.
    portable = OmegaConf.create({**config, "run_dir": None})
    content = OmegaConf.to_yaml(portable).encode()
    storage.write_atomic(folder / "config.yaml", content)
    cache = {"yaml_sha256": sha256(content).hexdigest(), "config": OmegaConf.to_container(portable)}
    if json.loads(storage.to_json(cache)) == cache:  # JSON has no infinity and no integer keys.
        storage.write_json(folder / CACHE, cache)


def read_config(folder: AnyPath, groups: tuple[str, ...], *, cached: bool) -> dict[str, Any]:
    """Returns the config. Raises DataError unless it names a component for each of `groups`."""
    path = folder / "config.yaml"
    try:
        content = remote.read_bytes(path)
        config = None
        with suppress(DataError):  # The cache may be missing or damaged.
            cache = storage.read_json(folder / CACHE) if cached else {}
            if cache.get("yaml_sha256") == sha256(content).hexdigest():
                config = cache.get("config")
        if config is None:
            limits.check_yaml(content, path)
            config = yaml.load(content, _SAFE_LOADER)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise DataError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    for group in groups:
        section = config.get(group) if isinstance(config, dict) else None
        if not isinstance(section, dict) or "name" not in section:
            raise DataError(f"{path} is not a run's config: it has no {group}.name.")
    return dict(config)


def list_edits(folder: AnyPath) -> list[str]:
    """Returns the keys of config.yaml that differ from what the run wrote, as far as it shows."""
    with suppress(DataError, AttributeError, KeyError):
        cache = storage.read_json(folder / CACHE)
        if cache["yaml_sha256"] != sha256(remote.read_bytes(folder / "config.yaml")).hexdigest():
            old, new = map(flatten_config, (cache["config"], read_config(folder, (), cached=False)))
            return [key for key in old | new if old.get(key) != new.get(key)]
    return []


def flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens a config to command-line keys, such as `optimizer` and `optimizer.beta_1`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key == "tasks" and isinstance(value, dict):
            for name, task_config in value.items():
                flat |= {f"tasks.{name}.{k}": v for k, v in flatten_config(task_config).items()}
        elif isinstance(value, dict):
            flat |= {key if k == "name" else f"{key}.{k}": v for k, v in value.items()}
        elif key not in ("run_dir", "sweep_dir"):
            flat[str(key)] = value
    return flat
