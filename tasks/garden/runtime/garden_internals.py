"""The adapter for Model Garden's private names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from official.core import exp_factory


def list_registered() -> list[str]:
    """Returns the experiments' names. The registry has a level for each slash in them."""

    def walk(level: Mapping[str, Any], prefix: str) -> Iterator[str]:
        for name, item in level.items():
            yield from walk(item, f"{prefix}{name}/") if isinstance(item, dict) else [prefix + name]

    return [name for name in walk(exp_factory._REGISTERED_CONFIGS, "") if name != "mock"]
