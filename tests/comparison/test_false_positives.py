"""How often `compare` claims a difference, in seeded simulations that write no files."""

import numpy as np
import pytest

from muster.comparison import effects, scores
from muster.comparison.sides import Side
from muster.per_example import Ratio
from muster.runs.per_example import ScoredExamples
from muster.runs.query.groups import Group
from muster.runs.query.summary import RunSummary


@pytest.fixture
def claims(monkeypatch):
    """Returns whether any variant is found to differ. A run is a score, or a row of booleans."""
    stored = {}
    monkeypatch.setattr(effects, "list_changes", lambda *_: [])
    monkeypatch.setattr(scores, "list_scores", lambda run, *_: [stored[run.path]])

    def make_run(name, seed, result):
        metrics = {"accuracy": float(np.mean(result))}
        run = RunSummary(f"{name}/{seed}", "completed", metric="accuracy", settings={"seed": seed})
        run.score = metrics["accuracy"]
        stored[run.path] = saved = scores.Scores(run, metrics, "data", run.path)
        statistics = [Ratio.of_values("accuracy", result)]
        examples = [ScoredExamples("", np.size(result), statistics=statistics)]
        vars(saved)["tasks"] = examples if np.ndim(result) else []
        return run

    def compare(*sides):
        groups = (Group([make_run(n, *x) for x in enumerate(runs)]) for n, runs in enumerate(sides))
        found = effects.compare([Side("", group) for group in groups], "validation", None, [])
        return any(comparison.is_significant for comparison in found)

    return compare


def draw_runs(rng, *skills):
    """One run for each skill, on 200 shared examples of varied difficulty."""
    difficulty = rng.normal(size=200)
    return [[skill + rng.normal(size=200) > difficulty] for skill in skills]


def test_no_true_difference_over_examples_is_claimed_one_time_in_twenty(claims):
    rng = np.random.default_rng(0)
    assert 30 <= sum(claims(*draw_runs(rng, 1, 1)) for _ in range(1000)) <= 70


@pytest.mark.parametrize("counts", [(3, 3), (5, 8), (1, 5)])
def test_no_true_difference_over_seeds_is_claimed_one_time_in_twenty(claims, counts):
    rng = np.random.default_rng(0)
    tries = ([rng.normal(0.8, 0.01, count) for count in counts] for _ in range(1000))
    assert 30 <= sum(claims(*sides) for sides in tries) <= 70


def test_ten_variants_together_are_claimed_no_more_often_than_one(claims):
    rng = np.random.default_rng(0)
    assert 30 <= sum(claims(*rng.normal(0.8, 0.01, (11, 4))) for _ in range(1000)) <= 70


def test_a_large_difference_is_found(claims):
    rng = np.random.default_rng(0)
    assert sum(claims(*draw_runs(rng, 0.5, 1.5)) for _ in range(100)) >= 95
    assert sum(claims(*rng.normal([[0.7], [0.8]], 0.01, (2, 3))) for _ in range(100)) >= 95
