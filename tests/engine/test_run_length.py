"""`trainer.steps=0`, and the limits on a length in epochs."""

import json

import numpy as np
import pytest
from support import command, read_json
from trained import refused

import muster
from muster.config.compose import Composer

X = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
TABLE = ["task=supervised", "data.path=table.npz"]


@pytest.mark.parametrize("suffix", ["", "_val", "_test"])
def test_no_steps_score_the_starting_weights_on_all_of_unsplit_data(suffix, capsys):
    np.savez("train.npz", x=X + 1, y=np.arange(30) % 2)
    np.savez("table.npz", **{f"x{suffix}": X, f"y{suffix}": np.arange(30) % 2})
    parent = muster.train("task=supervised", "data.path=train.npz", "trainer.steps=3", "run_dir=a")
    lines = [*TABLE, "trainer.steps=0", "trainer.warm_start=a", "run_dir=run"]
    result = muster.train(*lines)
    assert (result["status"], result["best"]["step"]) == ("completed", 0)
    assert "untrained" not in capsys.readouterr().err
    outputs = [[x["output"] for x in muster.load(name).predict([X])] for name in ("a", "run")]
    assert outputs[0] == outputs[1] and parent["weights_sha256"]
    accuracy = np.mean(np.argmax(outputs[1], axis=1) == np.arange(30) % 2)
    assert result["metrics"]["accuracy"] == pytest.approx(accuracy)
    assert "train" not in read_json("run/splits.json")["splits"]
    assert muster.train(*lines)["weights_sha256"] == result["weights_sha256"]
    capsys.readouterr()
    assert command("evaluate", "run", "--json") == 0
    assert json.loads(capsys.readouterr().out)["examples"] == 30
    assert "cannot begin to train" in refused(capsys, "resume", "run", "trainer.steps=5")


def test_no_steps_leave_a_run_that_ranks_and_exports(capsys):
    np.savez("table.npz", x=X, y=np.arange(30) % 2)
    result = muster.train(*TABLE, "trainer.steps=0", "data.holdout=0.3", "run_dir=runs/a")
    assert "untrained variables" in capsys.readouterr().err
    assert result["examples"]["validation"] < 15
    assert command("export", "runs/a") == command("runs") == command("report") == 0
    assert "Best: runs/a" in capsys.readouterr().out


@pytest.mark.parametrize(("epochs", "steps"), [(1, 4), (5, 5), (9, 6)])
def test_the_limits_bound_a_length_in_epochs(epochs, steps):
    np.savez("table.npz", x_train=X, y_train=X[:, 0], x_val=X + 1, y_val=X[:, 0])
    length = [f"trainer.epochs={epochs}", "trainer.step_limits=[4,6]", "trainer.batch_size=30"]
    assert muster.train(*TABLE, *length)["steps"] == steps


@pytest.mark.parametrize("line", ["trainer.steps=5", "trainer.epochs=1"])
def test_a_recipes_limits_give_way_to_the_users_length(line):
    recipe = ["experiment=finetune_detector"]
    assert Composer().compose(recipe).config["trainer"]["step_limits"]
    assert Composer().compose([*recipe, line]).config["trainer"]["step_limits"] is None
    with pytest.raises(muster.ConfigError, match=r"needs trainer\.epochs"):
        Composer().compose([*recipe, "trainer.steps=5", "trainer.step_limits=[1,2]"])
