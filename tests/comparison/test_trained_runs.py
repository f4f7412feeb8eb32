"""`muster compare`, on runs that are really trained."""

import json

import numpy as np
from support import command

import muster

X = np.random.default_rng(0).normal(size=(80, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


def test_only_a_change_to_the_scored_labels_withholds_the_verdict(capsys):
    for name, flipped in (("clean", []), ("train", [0]), ("validation", [70])):
        y = np.where(np.isin(np.arange(80), flipped), 1 - Y, Y)
        np.savez(f"{name}.npz", x_train=X[:60], y_train=y[:60], x_val=X[60:], y_val=y[60:])
        muster.train(
            "task=supervised", f"data.path={name}.npz", "trainer.steps=2", f"run_dir={name}"
        )
    assert command("evaluate", "validation", "data.path=clean.npz") == 0

    def compare(*arguments):
        capsys.readouterr()
        assert command("compare", "clean", *arguments, "--json") == 0
        return json.loads(capsys.readouterr().out)["comparisons"][0]

    assert "same inputs with different labels" in compare("validation")["verdict"]
    for found in (compare("train"), compare("validation", "--data", "clean.npz")):
        assert found["metrics"] and "labels may not be" not in str(found["caveats"])
    assert found["metrics"]["loss"]["difference"] == 0
