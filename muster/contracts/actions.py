"""Further updates in a step, each with variables, losses and an optimizer of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Action:
    """One more update in each step. The run's own update takes what the actions leave.

    Attributes:
        variables: Regular expression for its variables, batch norm's statistics among them.
        losses: The task's losses that it minimises, and the run's own update does not. With none,
            it minimises the same as that update.
        optimizer: An entry's `name` and any of its settings. None means those of the run's.
        schedule: The same, for the schedule.
        l2: As `trainer.l2`, which leaves an action's variables alone.
        reserved: Take a batch of the data that `Trainer.reserved` sets aside, not the step's.
    """

    variables: str
    losses: Sequence[str] = ()
    optimizer: Mapping[str, Any] | None = None
    schedule: Mapping[str, Any] | None = None
    l2: float = 0.0
    reserved: bool = False
