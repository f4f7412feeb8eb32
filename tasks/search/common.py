"""What both searches share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt, Lt

from muster.contracts import Trainer
from muster.models.cells.genotype import FILE, Genotype
from muster.tasks.search import drawing

DEFAULTS = {
    "model": "supernet",
    "data": "images",
    "optimizer": "sgd_search",
    "schedule": "cosine",
    "trainer.batch_size": 32,
    "trainer.eval_batch_size": 240,
    "trainer.clip_norm": 5.0,
    "trainer.l2": 3e-4,
    "trainer.checkpoint_every": 100,
    "trainer.log_every": 50,
}


@dataclass(frozen=True, kw_only=True)
class Search(Trainer):
    """A trainer that judges architectures on examples which the weights never train on.

    Args:
        reserve: The share of the training data on which architectures are judged, and which the
            weights never train on.
    """

    reserve: Annotated[float, Gt(0), Lt(1)] = 0.5

    def reserved(self) -> float:
        return self.reserve


def files_of(genotype: Genotype) -> dict[str, bytes]:
    """A search's result, and a drawing of it."""
    return {FILE: genotype.as_file(), "genotype.png": drawing.cells(genotype)}
