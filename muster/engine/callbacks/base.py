"""The callbacks that always run have further hooks. The engine prints nothing itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from muster.contracts import Callback

Status = Literal["running", "completed", "stopped", "pruned", "diverged", "failed"]
Row = Mapping[str, Any]


class StopTraining(Exception):  # noqa: N818 (it is no error)
    """Ends the loop from within a hook. The current state is still saved."""

    def __init__(self, status: Status) -> None:
        self.status = status


@dataclass(frozen=True)
class LoopSummary:
    """The steps of one loop, which have run without the host.

    Attributes:
        step: The number of the last, from 1.
        count: How many there were.
        loss: Their mean loss.
        inputs: The first `trainer.log_inputs` inputs of the last, if any.
        input_wait: The part of `seconds` that was spent waiting for batches, if that is known.
    """

    step: int
    count: int
    loss: float
    inputs: np.ndarray | None
    seconds: float
    input_wait: float | None


class LoopCallback(Callback):
    """A callback of Muster's own, which also sees the loops and the rows as they are written."""

    def before_run(self, header: Mapping[str, str], step: int, steps: int) -> None:
        """The run is set up, and is about to go from `step` to `steps`."""

    def max_steps(self, done: int) -> int | None:
        """Returns the most steps that the next loop may take, if this callback needs a limit."""
        return None

    def before_steps(self, first: int) -> None: ...

    def after_steps(self, summary: LoopSummary) -> None: ...

    def on_log(self, row: Row, headline_metrics: Sequence[str]) -> None:
        """Takes a finished row of metrics.jsonl, from training or from an evaluation."""

    def on_captions(
        self, step: int, captions: Mapping[str, str], pictures: Mapping[str, np.ndarray]
    ) -> None:
        """Comes before `after_pictures`, whose pictures have these captions drawn in."""

    def after_evaluation_batch(self, done: int, total: int) -> None: ...

    def after_loop(self, step: int, *, save: bool = False) -> None:
        """The loop has logged and evaluated what was due. A callback may have asked to `save`."""
