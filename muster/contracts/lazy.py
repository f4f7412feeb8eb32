"""`tf` and `keras`, imported on first use so that composing a config stays quick."""

import importlib
import logging
import os
import platform
from types import ModuleType
from typing import TYPE_CHECKING, Any

from muster.contracts.collector import in_bulk

# TensorFlow reads these once, as it loads, and a plug-in may load it before Muster does.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
    # TensorFlow leaves oneDNN off on older CPUs, where it is faster too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


class _Lazy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # Debuggers and `inspect` probe for dunder names, which must not cost an import.
        if name.startswith("__") and name not in ("__version__", "__internal__"):
            raise AttributeError(name)
        value = getattr(_load(self.__name__), name)
        setattr(self, name, value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lazy, (self.__name__,)


def _load(name: str) -> ModuleType:
    with in_bulk():
        module = importlib.import_module(name)
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3":
        for logger in ("tensorflow", "absl"):
            logging.getLogger(logger).setLevel(logging.CRITICAL)
    return module


if TYPE_CHECKING:
    import tensorflow as tf
    import tf_keras as keras
else:
    tf = _Lazy("tensorflow")
    keras = _Lazy("tf_keras")

__all__ = ["keras", "tf"]
