"""`muster find-lr`."""

import json
from pathlib import Path

import fake_runs
import numpy as np
import pytest
from PIL import Image
from support import SGD, TOY, rows, train_toy

from muster.inspection.lr_range import RangeTest

cli = fake_runs.cli
PLAIN = [*TOY, *SGD[:2], "trainer.batch_size=64"]


def test_the_suggested_rate_trains_well_and_no_run_is_kept(cli):
    found = json.loads(cli("find-lr", *PLAIN, "--high=1000", "--json").out)
    assert [path.name for path in Path().iterdir()] == ["muster-lr.png"]
    assert Image.open(found["plot"]).size == (768, 480)
    assert found["rates"] == pytest.approx(np.geomspace(1e-6, 1000, 100)[: len(found["losses"])])
    assert len(found["losses"]) < 100  # It stops once the loss explodes.

    def train(factor):
        rate = f"optimizer.learning_rate={found['suggestion'] * factor}"
        result = train_toy(*PLAIN[3:], rate, "trainer.steps=20", "trainer.log_every=1")
        return result["best"]["value"] or np.inf, rows(result)[0]["loss"]

    (slow, _), (good, first_loss), (wild, _) = map(train, (0.01, 1, 100))
    assert good < 0.5 * min(slow, wild) and first_loss == pytest.approx(found["losses"][0])


def test_the_suggestion_is_the_steepest_fall_and_noise_gets_none():
    rates, rng = np.geomspace(1e-5, 1, 101), np.random.default_rng(0)
    falling = 1 - np.tanh(2 * (np.log10(rates) + 3)) + 50 * rates
    assert RangeTest(rates, list(falling)).suggest() == pytest.approx(1e-3, rel=0.15)
    assert not any(RangeTest(rates, list(rng.normal(2, 0.1, 101))).suggest() for _ in range(20))


@pytest.mark.parametrize(
    "argument", ["schedule=cosine", "optimizer.learning_rate=1", "--low=0", "--plot=x.txt"]
)
def test_what_cannot_apply_is_refused(cli, argument):
    assert argument.partition("=")[0] in cli("find-lr", *TOY, argument, status=2).err
