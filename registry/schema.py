"""Reads a component's settings from its signature and docstring."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

import docstring_parser

from muster.contracts.bounds import NonNegative
from muster.registry import parts, values

REQUIRED: Any = inspect.Parameter.empty

_KERAS_ARGUMENTS = ("name", "dtype", "reduction")  # Any Keras loss or metric class may take them.


@dataclass(frozen=True)
class Param:
    """One setting.

    Attributes:
        argument: The parameter that takes its value. A dataclass field's name differs from the
            setting's if it has `metadata={"key": NAME}`, which leaves NAME free for subclasses.
        shorthand: From `metadata={"shorthand": "average.ema.decay"}`: the choice, the component
            and the nested setting that this one stands for.
        is_dotted: From `metadata={"dotted": True}`: whether it is a mapping of any depth, each of
            whose leaves is a key of the config, as in `task.params.trainer.train_steps`.
    """

    name: str
    hint: Any
    default: Any
    description: str
    argument: str = ""
    shorthand: tuple[str, ...] = ()
    is_dotted: bool = False

    @property
    def has_nested_keys(self) -> bool:
        return self.is_dotted or bool(parts.find_choice(self.hint))


def keyword_params(target: Callable[..., Any]) -> dict[str, Param]:
    """Returns the keyword-only parameters as settings."""
    return read_settings(target)[0]


def read_settings(
    target: Callable[..., Any], supplied: int | None = None
) -> tuple[dict[str, Param], dict[str, str]]:
    """Returns the settings, and why each other parameter with a default cannot be one.

    Args:
        target: Raises TypeError if it requires a parameter that a config cannot hold.
        supplied: If given, positional parameters after this many are settings too.
    """
    params, fixed, descriptions = {}, {}, _parse_descriptions(target)
    fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    metadata, parameters = _field_metadata(target), inspect.signature(target).parameters
    for position, (argument, parameter) in enumerate(parameters.items()):
        default = factories[argument]() if argument in factories else parameter.default
        is_extra = supplied is not None and position >= supplied and default is not REQUIRED
        is_extra &= parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        name = metadata.get(argument, {}).get("key", argument)
        if parameter.kind is not parameter.KEYWORD_ONLY and not is_extra:
            continue
        if name != argument and name in parameters:  # A subclass has taken the key.
            continue
        if supplied is not None and inspect.isclass(target) and name in _KERAS_ARGUMENTS:
            continue
        try:
            hint = _setting_type(target, parameter, default, checks_default=supplied is not None)
        except TypeError as error:
            if default is REQUIRED:
                raise TypeError(f"parameter {name!r}: {error}") from None
            fixed[name] = str(error)
            continue
        notes, description = metadata.get(argument, {}), descriptions.get(name, "")
        shorthand = tuple(filter(None, notes.get("shorthand", "").split(".")))
        is_dotted = bool(notes.get("dotted"))
        params[name] = Param(name, hint, default, description, argument, shorthand, is_dotted)
    return params, fixed


def describe_hidden_settings(target: Any, params: Mapping[str, Param]) -> list[str]:
    """Returns a warning for each key of a base class that the subclass has declared again."""
    keys = {argument: x["key"] for argument, x in _field_metadata(target).items() if "key" in x}
    return [
        f"declares its own {key!r}, so its parent's methods keep to their default. To choose "
        "theirs, rename yours. To change only the default, use the decorator's defaults=."
        for argument, key in keys.items()
        if key in params and params[key].argument != argument
    ]


def find_shorthands(params: Mapping[str, Param], key: str, name: str) -> dict[str, str]:
    """Maps the settings that stand for those of the component `name` under `key` to the latter."""
    return {p.name: p.shorthand[2] for p in params.values() if p.shorthand[:2] == (key, name)}


def positional_params(target: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the positional parameters, which the engine supplies."""
    parameters = inspect.signature(target).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def summary(target: Callable[..., Any]) -> str:
    """Returns the first paragraph of the docstring."""
    doc = inspect.cleandoc(target.__doc__ or "")
    generated = doc.startswith(f"{target.__name__}(")  # @dataclass writes such a docstring.
    return "" if generated else " ".join(doc.split("\n\n")[0].split())


def epochs_name(name: str) -> str | None:
    """Returns `warmup_epochs` for `warmup_steps`, and None if `name` is not a length in steps."""
    return name.removesuffix("steps") + "epochs" if name.split("_")[-1] == "steps" else None


def add_epoch_settings(params: dict[str, Param]) -> dict[str, Param]:
    """Returns the settings with a counterpart in epochs after each length in steps."""
    result = {}
    for name, param in params.items():
        result[name] = param
        if (counterpart := epochs_name(name)) and counterpart not in params:
            hints = (param.hint, *get_args(param.hint))
            is_sequence = any(get_origin(hint) in (list, tuple, Sequence) for hint in hints)
            hint = (Sequence[NonNegative] if is_sequence else NonNegative) | None
            result[counterpart] = Param(counterpart, hint, None, f"`{name}`, given in epochs.")
    return result


def _field_metadata(target: Any) -> dict[str, Mapping[str, Any]]:
    """Returns each field's metadata, even if a subclass has since given it another default."""
    owners = reversed(getattr(target, "__mro__", ()))
    fields = (f for owner in owners for f in vars(owner).get("__dataclass_fields__", {}).values())
    return {f.name: f.metadata for f in fields if f.metadata}


def _setting_type(
    target: Callable[..., Any], parameter: inspect.Parameter, default: Any, *, checks_default: bool
) -> Any:
    """Returns the parameter's annotation. Raises TypeError with the reason if it is no setting."""
    if parameter.name == "name":
        raise TypeError("'name' holds the entry's own name. Call the parameter something else")
    try:
        hint = _type_hint(target, parameter, default)
        values.describe(hint)
    except (TypeError, NameError, IndexError) as error:
        raise TypeError(
            f"{error}. Annotate it with bool, int, float, str, Path or Literal, or a list, tuple, "
            "dict or union of those"
        ) from None
    if checks_default and default is not REQUIRED and not parts.find_choice(hint):
        try:
            values.parse(hint, values.to_plain(default), external=False)
        except ValueError:
            raise TypeError(f"its default, {default!r}, is not {values.describe(hint)}") from None
    return hint


def _type_hint(target: Callable[..., Any], parameter: inspect.Parameter, default: Any) -> Any:
    hint = parameter.annotation
    if hint is parameter.empty:
        if default is REQUIRED or default is None:
            raise TypeError("it has no annotation")
        return type(default)
    if not isinstance(hint, str):
        return hint
    # `typing.get_type_hints` would evaluate the return type too, and so load TensorFlow.
    if inspect.isclass(target):
        owners = (c for c in target.__mro__ if parameter.name in inspect.get_annotations(c))
        scope = vars(sys.modules[next(owners, target).__module__])
    else:
        scope = inspect.unwrap(target).__globals__
    return eval(hint, dict(scope))


def _parse_descriptions(target: Callable[..., Any]) -> dict[str, str]:
    owners = reversed(target.__mro__[:-1]) if inspect.isclass(target) else [target]
    descriptions: dict[str, str] = {}
    for owner in owners:
        try:
            doc = docstring_parser.parse(owner.__doc__ or "", docstring_parser.Style.GOOGLE)
        except docstring_parser.ParseError:
            continue
        descriptions |= {p.arg_name: " ".join((p.description or "").split()) for p in doc.params}
    return descriptions
