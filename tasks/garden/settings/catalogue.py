"""Finds the names of experiments in Model Garden's source, which takes seconds to import."""

from __future__ import annotations

import importlib.util
import json
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from muster import ConfigError, suggest

REGISTRY = "official.core.exp_factory"
_REGISTRATION = re.compile(r"""^@exp_factory\.register_config_factory\(\s*['"]([^'"]+)""", re.M)


def find_package() -> Path:
    spec = importlib.util.find_spec("official")
    if not (spec and spec.submodule_search_locations):
        raise ConfigError("task=garden needs Model Garden: pip install tf-models-official")
    return Path(next(iter(spec.submodule_search_locations)))


@cache
def _scan(pattern: str) -> dict[str, Path]:
    """Returns the file that registers each experiment."""
    files = (x for x in sorted(find_package().glob(pattern)) if not x.stem.endswith("_test"))
    return {name: x for x in files for name in _REGISTRATION.findall(x.read_text("utf-8"))}


def list_built_in() -> dict[str, Path]:
    return _scan("vision/configs/*.py") | _scan("nlp/configs/*.py")


def list_names() -> list[str]:
    """Includes those that plug-ins have registered."""
    names = list(list_built_in())
    if REGISTRY in sys.modules:
        from muster.tasks.garden.runtime.garden_internals import list_registered

        names += [name for name in list_registered() if name not in names]
    return names


def list_experiments(name: str | None) -> list[tuple[str, str]]:
    """Returns the rows of `muster list garden`: the experiments by family, or one's keys."""
    if name is not None:
        from muster.tasks.garden.settings.params import Params
        from muster.tasks.garden.settings.schema import load_schema

        values = Params(load_schema(name), {}).list_active()
        return [(f"task.params.{key}", json.dumps(value)) for key, value in values.items()]
    return [(family, ", ".join(names)) for family, names in group_by_family(list_names()).items()]


def group_by_family(names: Iterable[str]) -> dict[str, list[str]]:
    """A family is the file that registers its experiments."""
    files, families = list_built_in(), dict[str, list[str]]()
    for name in names:
        family = files[name].stem.removesuffix("_experiments") if name in files else "plug-ins"
        families.setdefault(family, []).append(name)
    return families


def check_name(name: str) -> None:
    if name in list_built_in() or name in (names := list_names()):
        return
    if file := _scan("projects/**/*.py").get(name):
        raise ConfigError(
            f"task.experiment={name}: this is one of Model Garden's projects. Add --plugin "
            f"{_find_project_module(file)}"
        )
    raise ConfigError(
        f"task.experiment={name}: there is no such experiment.{suggest(name, names)}\n"
        "  `muster list garden` shows them. To register your own, use --plugin FILE."
    )


def _find_project_module(file: Path) -> str:
    """Returns the module that imports all of the project which has this config file."""
    root, names = find_package(), ("common/registry_imports.py", "registry_imports.py", "train.py")
    folders = [x for x in file.parents if root / "projects" in x.parents]
    found = next((x / name for x in folders for name in names if (x / name).exists()), file)
    return ".".join(found.relative_to(root.parent).with_suffix("").parts)
