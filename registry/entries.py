"""The table of registered components."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from muster.contracts import Callback, ConfigError, Search, Task, TaskGroup, Trainer
from muster.contracts.errors import suggest, truncate_list
from muster.contracts.formats import AnnotationFormat, ExportFormat
from muster.contracts.search import GridSearch
from muster.registry import schema
from muster.registry.schema import REQUIRED, Param
from muster.registry.shared import COMMON

RUN_GROUPS = ("task", "model", "data", "optimizer", "schedule", "strategy", "trainer")
GROUPS = (*RUN_GROUPS, "search")
PARTS = (
    *("backbone", "neck", "operation", "loss", "metric", "transform", "nms"),
    *("callback", "average", "pruner", "annotation_format", "export_format"),
)

_RESERVED_FOR_DATA = ("holdout", "holdout_seed", "holdout_method", "bad_examples")
# What an entry is passed by position. It takes as many as it needs, from the left.
_SUPPLIED = {
    "model": ("spec",),
    "data": ("trained_spec",),
    "optimizer": ("learning_rate",),
    "schedule": ("total_steps", "warmup_steps"),
    "backbone": ("images",),
    "neck": ("features", "levels", "channels"),
    "operation": ("channels", "stride", "searching"),
    "loss": ("labels", "outputs"),
    "transform": ("example", "rng", "context"),
    "nms": ("boxes", "scores", "limits"),
    "average": ("updates",),
    "pruner": ("first_step", "steps"),
}
_BASES = {
    "task": Task,
    "trainer": Trainer,
    "search": Search,
    "callback": Callback,
    "annotation_format": AnnotationFormat,
    "export_format": ExportFormat,
}
_OTHER_BASES = {"task": (TaskGroup,), "search": (GridSearch,)}
_OPTIONS = {
    "backbone": ("mean", "std", "load_weights"),
    "loss": ("takes_boxes",),
    "metric": ("goal", "takes_probabilities"),
    "transform": ("in_graph",),
    "nms": ("on_host", "in_graph", "score_threshold"),
}
# A release may add a built-in part whose name a plug-in has long used. The plug-in keeps it.
_REPLACEABLE = set(PARTS) - {"backbone", "operation"}
_NEWER_NAMES = re.compile(
    r"(model|backbone)/(vit|dinov2_|convnext_|mobilenetv3_|timm_|keras_hub|detr|anchor_free).*"
    r"|model/(efficientnet_b0|unet.*|semantic_fpn|deeplabv3plus|text_transformer|minilm|.*bert.*)"
    r"|task/(semantic|text)|data/(masks|texts|table)|experiment/finetune_.*|.*/garden"
)


@dataclass(frozen=True)
class Entry:
    """A registered component.

    Attributes:
        kind: Its config group, or the kind of part that it is, such as `loss`.
        name: What the user types to choose it.
        target: The function or class.
        own: The settings that its signature declares.
        params: Those settings, and the ones that every entry of its group has.
        defaults: The entries that it chooses in other groups, and its values for other keys.
        options: What else its decorator was given.
        fixed: Why each of its other parameters cannot be a setting.
        warnings: What to say when it is chosen, each as the rest of a sentence about it.
    """

    kind: str
    name: str
    target: Callable[..., Any]
    own: Mapping[str, Param]
    params: Mapping[str, Param]
    defaults: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return str(self.target.__module__).startswith("muster.")

    @property
    def lengths(self) -> dict[str, str]:
        """Maps each setting in steps, such as `warmup_steps`, to its counterpart in epochs."""
        names = self.params if self.kind in ("trainer", "schedule") else ()
        pairs = {name: schema.epochs_name(name) for name in names}
        return {steps: epochs for steps, epochs in pairs.items() if epochs and epochs in names}

    @property
    def summary(self) -> str:
        return schema.summary(self.target)

    @property
    def location(self) -> str:
        try:
            return f"{inspect.getsourcefile(self.target)}:{inspect.getsourcelines(self.target)[1]}"
        except (OSError, TypeError):
            return self.target.__module__


_table: dict[str, dict[str, Entry]] = {kind: {} for kind in GROUPS + PARTS}

FED = "(fed)"
"""The placeholder for the task and the data of a `muster.Learner`. It cannot be registered."""


def of_kind(kind: str) -> Mapping[str, Entry]:
    """Returns all entries of a kind, sorted by name."""
    if kind not in _table:
        raise ConfigError(f"There is no kind of component {kind!r}.{suggest(kind, _table)}")
    return dict(sorted(_table[kind].items()))


def find(kind: str, name: str) -> Entry:
    """Returns one entry, or raises a ConfigError that lists the choices."""
    if name == FED and kind in ("task", "data"):
        return Entry(kind, name, lambda: None, {}, {}, {})
    known = of_kind(kind)
    if name not in known:
        raise ConfigError(
            f"There is no {kind} {name!r}.{suggest(name, known)}\n"
            f"  Choices: {truncate_list(sorted(known, key=len), 20) or 'none'}. "
            "To add your own, use --plugin FILE."
        )
    return known[name]


def find_part(kind: str, name: str) -> Entry | None:
    """Returns the entry that a setting names, if any. `blur-2` is a second `blur` in a list."""
    return _table[kind].get(name) or _table[kind].get(re.sub(r"-\d+$", "", name))


def is_replaceable(kind: str, name: str) -> bool:
    """Returns whether a user's component, preset or recipe wins over a built-in one of its name."""
    return kind in _REPLACEABLE or bool(_NEWER_NAMES.fullmatch(f"{kind}/{name}"))


def add(
    kind: str,
    target: Callable[..., Any],
    name: str | None,
    defaults: Mapping[str, Any],
    inherit: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Registers a component. Running the same definition again replaces it."""
    name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", target.__name__).lower()
    try:
        entry = _make_entry(kind, target, name, defaults, inherit, options or {})
    except TypeError as error:
        raise ConfigError(f"Cannot register the {kind} {name!r}: {error}.") from None
    earlier = _table[kind].get(name)
    identity = attrgetter("__module__", "__qualname__")
    if earlier and identity(earlier.target) != identity(target):
        if not is_replaceable(kind, name) or earlier.is_built_in == entry.is_built_in:
            raise ConfigError(
                f"Two components are registered as the {kind} {name!r}:\n"
                f"  {earlier.location}\n  {entry.location}\n"
                f'  Rename yours, as in @register.{kind}(name="my_{name}").'
            )
        own = earlier if entry.is_built_in else entry
        warning = f"is the one at {own.location}, in place of the built-in one."
        entry = dataclasses.replace(own, warnings=(*own.warnings, warning))
    _table[kind][name] = entry


def _make_entry(
    kind: str,
    target: Callable[..., Any],
    name: str,
    defaults: Mapping[str, Any],
    inherit: bool | None,
    options: Mapping[str, Any],
) -> Entry:
    if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise TypeError("a name has only letters, digits, '_' and '-', and a letter first")
    known = ["name", "defaults", "inherit", *_OPTIONS.get(kind, ())]
    if unknown := min(options.keys() - known, default=None):
        raise TypeError(f"@register.{kind} has no option {unknown}=. It has {', '.join(known)}")
    if options.get("goal", "max") not in ("max", "min"):
        raise TypeError("its goal must be 'max' or 'min'")
    _check_signature(kind, target)
    supplied = len(_SUPPLIED.get(kind, ())) if kind in PARTS else None
    declared, fixed = schema.read_settings(target, supplied)
    warnings = [f"keeps the default of its parameter {n!r}: {why}." for n, why in fixed.items()]
    warnings += schema.describe_hidden_settings(target, declared)
    inherited = _parent_defaults(kind, target, inherit)
    if inherit is None and (lost := [key for key in inherited if key not in defaults]):
        warnings.append(
            f"does not have its parent's defaults for {', '.join(lost)}. To take them, register "
            "it with inherit=True. With inherit=False, this is not said."
        )
    defaults = {**inherited, **defaults} if inherit else dict(defaults)
    params = _add_common_settings(kind, target, declared)
    return Entry(kind, name, target, declared, params, defaults, options, fixed, tuple(warnings))


def _parent_defaults(kind: str, target: Any, inherit: bool | None) -> Mapping[str, Any]:
    """Returns the defaults of the nearest base class that is registered."""
    for base in getattr(target, "__mro__", ())[1:]:
        for entry in _table[kind].values():
            if entry.target is base:
                return entry.defaults
    if inherit:
        raise TypeError(f"inherit=True needs a base class that is registered as a {kind}")
    return {}


def _check_signature(kind: str, target: Callable[..., Any]) -> None:
    base = _BASES.get(kind)
    if base and kind not in RUN_GROUPS and not inspect.isclass(target):
        raise TypeError(f"it must be a subclass of muster.{base.__name__}")
    if base and inspect.isclass(target):
        if not issubclass(target, (base, *_OTHER_BASES.get(kind, ()))):
            raise TypeError(f"it must be a subclass of muster.{base.__name__}")
        if inspect.isabstract(target):
            raise TypeError(f"it must define {', '.join(target.__abstractmethods__)}")  # type: ignore[attr-defined]
        fields = [n for n, h in inspect.get_annotations(target).items() if "ClassVar" not in str(h)]
        if fields and not {"__dataclass_fields__", "__init__"} & vars(target).keys():
            frozen = "frozen=True, " if kind in GROUPS else ""
            raise TypeError(
                f"for {fields[0]!r} to be a setting, put @dataclass({frozen}kw_only=True) "
                "below the register decorator"
            )
    if kind == "callback":
        hooks = [name for name in vars(Callback) if name.startswith(("before_", "after_"))]
        for name in sorted({*dir(target)} - {*hooks}):
            if name.startswith(("before_", "after_", "on_")) and callable(getattr(target, name)):
                raise TypeError(f"{name} would never be called. The hooks are {', '.join(hooks)}")
    if kind in GROUPS:
        supplied = _SUPPLIED.get(kind, ())
        positional = schema.positional_params(target)
        # A default on a supplied parameter would never be used: it was meant as a setting.
        optional = [
            p for p in positional if p.default is not REQUIRED and p.kind is not p.POSITIONAL_ONLY
        ]
        extra = (optional if kind in ("data", "schedule") else []) + positional[len(supplied) :]
        if extra:
            raise TypeError(
                f"the engine passes ({', '.join(supplied)}) by position, and settings such as "
                f"{extra[0].name!r} must be keyword-only: put * before them, or use "
                "@dataclass(frozen=True, kw_only=True)"
            )
        if kind == "optimizer" and not positional:
            raise TypeError("its first parameter must be the learning rate, by position")


def _add_common_settings(kind: str, target: Any, params: dict[str, Param]) -> dict[str, Param]:
    common = schema.keyword_params(COMMON[kind]) if kind in COMMON else {}
    if kind in PARTS:  # A part that declares one of them handles it itself.
        return params | {name: param for name, param in common.items() if name not in params}
    if kind == "data":  # A user's source may have had a setting before all sources got it.
        common = {k: v for k, v in common.items() if k not in params or k in _RESERVED_FOR_DATA}
    if clash := common.keys() & params.keys():
        raise TypeError(f"every {kind} already has the setting {min(clash)!r}")
    if kind == "optimizer":
        rate = schema.positional_params(target)[0].default
        if rate is not REQUIRED:
            common["learning_rate"] = dataclasses.replace(common["learning_rate"], default=rate)
        return common | params
    return schema.add_epoch_settings(params | common) if kind == "schedule" else params | common


add("trainer", Trainer, "standard", {})
add("search", GridSearch, "grid", {})
