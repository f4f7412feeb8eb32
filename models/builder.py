"""Lets a model be registered as a dataclass, so that related models inherit their settings."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from muster import DataSpec, keras, register


class _BuildOnCall(abc.ABCMeta):
    def __call__(cls, *args: Any, **settings: Any) -> Any:
        return super().__call__(*args, **settings).build()

    @property
    def __signature__(cls) -> inspect.Signature:
        _self, *parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
        return inspect.Signature(parameters)


@dataclass(frozen=True)
class ModelBuilder(metaclass=_BuildOnCall):
    """Calling a subclass with a spec and settings returns the built model, like a function."""

    spec: DataSpec

    @abc.abstractmethod
    def build(self) -> keras.Model:
        """Builds the Keras model."""


def register_preset(base: type, name: str, summary: str, defaults: Mapping[str, Any]) -> None:
    """Registers a model with other defaults. Those for keys that a run lacks go unused."""
    members = {"__doc__": summary, "__module__": base.__module__}
    preset: type = dataclass(frozen=True, kw_only=True)(type(name, (base,), members))
    register.model(name=name, defaults=defaults, inherit=True)(preset)
