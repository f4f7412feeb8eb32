"""One run of a sweep, as sweep.json records it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from muster.runs.settings import REPEAT_KEY

FINISHED = ("completed", "pruned", "diverged")
ENDED = (*FINISHED, "stopped", "failed")  # A resumed sweep runs these two again.


@dataclass
class TrialRecord:
    """One run of a sweep.

    Attributes:
        params: The values of the swept keys.
        metric: The metric whose best value is `score`.
        scores: The value of each objective.
        study_number: Its config's number in the Optuna study, which its seeds and folds share.
        ranking: What its score was measured on. Only equal ones are comparable.
        final: Whether it is a finalist's run on a fresh seed.
    """

    number: int
    folder: str
    overrides: list[str]
    params: dict[str, Any]
    status: str = "pending"
    metric: str | None = None
    score: float | None = None
    scores: list[float] | None = None
    step: int | None = None
    steps: int | None = None
    error: str | None = None
    study_number: int | None = None
    ranking: str | None = None
    final: bool = False

    @property
    def config_params(self) -> dict[str, Any]:
        """The swept values, without the seeds and the fold."""
        return {key: value for key, value in self.params.items() if not REPEAT_KEY.fullmatch(key)}
