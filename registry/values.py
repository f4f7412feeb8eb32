"""Checks a config value against a type annotation."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import annotated_types

from muster.contracts.bounds import Check
from muster.contracts.errors import suggest

_SCALARS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    NoneType: "null",
}
_NUMBER = re.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LIMITS = {
    "gt": (operator.gt, "above"),
    "ge": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "le": (operator.le, "at most"),
}


class _WrongTypeError(ValueError):
    """The value is of another type, so the next member of a union may take it."""


def describe(hint: Any) -> str:
    """The annotation in words. Raises TypeError for one that a config cannot hold."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        limits = [f"{_LIMITS[name][1]} {bound}" for name, bound in _limits(args[1:])]
        return describe(args[0]) + (f" ({', '.join(limits)})" if limits else "")
    if origin in (Union, UnionType):
        return " or ".join(map(describe, args))
    if origin is Literal:
        return " or ".join(map(show, args))
    if origin is tuple and args[-1:] != (...,):
        return f"[{', '.join(map(describe, args))}]"
    if origin in (list, tuple, Sequence):
        return f"[{describe(args[0])}, ...]"
    if origin in (dict, Mapping):
        return f"a mapping of {describe(args[0])} to {describe(args[1])}"
    if hint in _SCALARS:
        return _SCALARS[hint]
    raise TypeError(f"a config cannot hold {hint}")


def parse(hint: Any, value: Any, *, external: bool = True) -> Any:
    """The value as the annotated type. Raises ValueError with the reason if it does not fit.

    Args:
        hint: The annotation.
        value: What the config holds.
        external: Whether to make the checks that look at the file system.
    """
    try:
        return _parse(hint, value, external)
    except _WrongTypeError:
        near = suggest(value, _words(hint)) if isinstance(value, str) else ""
        raise ValueError(f"expected {describe(hint)}.{near}") from None


def plain(value: Any) -> Any:
    """A parsed value in the types that YAML and JSON hold."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def show(value: Any) -> str:
    """A value as it is typed on the command line, without quotes."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    return str(value)


def is_text(hint: Any) -> bool:
    """Whether the annotation takes free text or a path, and nothing else but null."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return is_text(args[0])
    if origin in (Union, UnionType):
        return all(is_text(arg) for arg in args if arg is not NoneType)
    return hint in (str, Path)


def _parse(hint: Any, value: Any, external: bool) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _narrow(_parse(args[0], value, external), hint, external)
    if origin in (Union, UnionType):
        for member in args:
            try:
                return _parse(member, value, external)
            except _WrongTypeError:
                continue
    elif origin is Literal:
        if any(value == choice and type(value) is type(choice) for choice in args):
            return value
    elif origin in (list, tuple, Sequence):
        if isinstance(value, list | tuple):
            fixed = origin is tuple and args[-1:] != (...,)
            hints = args if fixed else args[:1] * len(value)
            if len(hints) == len(value):
                items = [_parse(h, item, external) for h, item in zip(hints, value, strict=True)]
                return items if origin is list else tuple(items)
    elif origin in (dict, Mapping):
        if isinstance(value, Mapping):
            return {
                _parse(args[0], key, external): _parse(args[1], item, external)
                for key, item in value.items()
            }
    elif hint is str and type(value) is int:
        return str(value)  # a class called 7
    elif hint is Path:
        if isinstance(value, str | Path) and str(value):
            return _existing(value) if external else Path(value)
    elif hint in (int, float) and isinstance(value, str) and _NUMBER.fullmatch(value):
        # as from ${oc.env:NAME}, or quoted in YAML
        return _parse(hint, int(value) if value.isdigit() else float(value), external)
    elif hint is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif hint is int and type(value) is float and value.is_integer():
        return int(value)  # 1e4 steps
    elif type(value) is hint:
        return value
    raise _WrongTypeError


def _limits(notes: Sequence[Any]) -> list[tuple[str, Any]]:
    bounds = annotated_types.BaseMetadata | annotated_types.Interval
    return [
        (name, getattr(note, name))
        for note in notes
        if isinstance(note, bounds)
        for name in _LIMITS
        if getattr(note, name, None) is not None
    ]


def _narrow(value: Any, hint: Any, external: bool) -> Any:
    notes = get_args(hint)[1:]
    if value is None:
        return None
    if not all(_LIMITS[name][0](value, bound) for name, bound in _limits(notes)):
        raise ValueError(f"out of range: expected {describe(hint)}.")
    for note in notes:
        if isinstance(note, annotated_types.MinLen) and len(value) < note.min_length:
            raise ValueError(f"too short: expected a length of at least {note.min_length}.")
        if isinstance(note, Check) and (external or not note.external):
            value = note.function(value)
    return value


def _existing(value: str | Path) -> Path:
    path = Path(value).expanduser().absolute()
    if os.path.exists(path):
        return path.resolve() if ".." in path.parts else path
    missing = next(p for p in (path, *path.parents) if os.path.exists(p.parent))
    try:
        near = suggest(missing.name, os.listdir(missing.parent), f"{missing.parent}{os.sep}")
    except OSError:
        near = ""
    raise ValueError(f"there is no file or folder {path}.{near}")


def _words(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [show(choice) for choice in get_args(hint)]
    if hint is bool:
        return ["true", "false"]
    if hint is NoneType:
        return ["null"]
    return [word for arg in get_args(hint) for word in _words(arg)]
