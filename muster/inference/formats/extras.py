"""Checks for the optional packages that a format needs."""

from importlib.util import find_spec

from muster.contracts import ConfigError


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        advice = f"Install the extra: pip install '.[{extra}]' in Muster's checkout."
        raise ConfigError(f"This needs {module}. {advice}")
