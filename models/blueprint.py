"""Model entries as dataclasses, so that related models state their common settings once."""

from __future__ import annotations

import abc
import inspect
from dataclasses import dataclass
from typing import Any

from muster.contracts import DataSpec, keras


class _Building(abc.ABCMeta):
    def __call__(cls, *args: Any, **settings: Any) -> Any:
        return super().__call__(*args, **settings).build()

    @property
    def __signature__(cls) -> inspect.Signature:
        _self, *parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
        return inspect.Signature(parameters)


@dataclass(frozen=True)
class Blueprint(metaclass=_Building):
    """Calling a subclass with a spec and settings gives the model, as calling a function does."""

    spec: DataSpec

    @abc.abstractmethod
    def build(self) -> keras.Model:
        """The model."""
