"""The grammar of a threshold setting, such as `0.4`, `f1` or `class_precision:0.9`."""

from __future__ import annotations

import re
from typing import NamedTuple

CHOICES = (
    "a number from 0 to 1, f1, precision:P or recall:R, or for a threshold by class, class_f1, "
    "class_precision:P or class_recall:R"
)

_NUMBER = r"0?\.\d+|0|1(?:\.0*)?"


class Goal(NamedTuple):
    """What a threshold is chosen for: `f1`, a `precision` or a `recall`, or to be `fixed`."""

    metric: str
    value: float = 0.0
    by_class: bool = False


def parse_goal(setting: str | float) -> Goal:
    """Raises ValueError with the choices."""
    text = f"{setting:.9f}" if isinstance(setting, int | float) else setting
    if re.fullmatch(_NUMBER, text):
        return Goal("fixed", float(text))
    if found := re.fullmatch(rf"(class_)?(?:f1|(precision|recall):({_NUMBER}))", text):
        return Goal(found[2] or "f1", float(found[3] or 0), bool(found[1]))
    raise ValueError(f"expected {CHOICES}")


def check_goal(setting: str | float) -> str | float:
    parse_goal(setting)
    return setting
