"""Small runs that have learnt something, each trained once for all tests."""

import json
from functools import cache

import numpy as np
import pytest
from datasets import write_coco
from PIL import Image
from support import command

import muster

COLOURS = {"rosé": (200, 110, 120), "sea green": (100, 170, 130), "7": (120, 130, 190)}
IDS = {"wide": 18, "tall": 3}
BRIEF = ["trainer.eval_every=1000", "trainer.pictures=0", "schedule.warmup_steps=5"]


def write_swatches(root, count=16):
    """Photos of all sizes, whose tint only mostly tells their class."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            blots = rng.normal(colour + rng.normal(0, 25, 3), 40, (5, 5, 3)).clip(0, 255)
            photo = Image.fromarray(blots.astype(np.uint8)).resize(
                rng.integers(20, 200, 2).tolist()
            )
            photo.save(root / name / f"{number}.{'jpg' if number % 4 else 'png'}")
    return root


def _blocks(rng, first, count):
    images = {}
    for number in range(first, first + count):
        name = rng.choice(list(IDS)).item()
        width, height = (30, 14) if name == "wide" else (14, 30)
        left, top = rng.integers([64 - width, 48 - height]).tolist()
        images[f"{number:04d}"] = [(name, left, top, left + width, top + height)]
    return images


@cache
def _classifier(home):
    data = f"data.path={write_swatches(home / 'swatches')}"
    options = ["data.image_size=16", "data.holdout=0.4", "model.width=4", "trainer.batch_size=16"]
    options += ["trainer.steps=40", "trainer.average=ema", "optimizer.learning_rate=0.01"]
    muster.train("task=classification", data, *options, *BRIEF, f"run_dir={home / 'classifier'}")
    return home / "classifier"


@cache
def _detector(home):
    rng = np.random.default_rng(0)
    splits = {"train": _blocks(rng, 0, 64), "val": _blocks(rng, 100, 12)}
    data = write_coco(home / "blocks", splits, dict.fromkeys(splits, IDS))
    options = [
        "data.image_size=[64,96]",
        "model.channels=16",
        "model.max_level=4",
        "optimizer=adam",
    ]
    options += ["trainer.steps=60", "trainer.batch_size=8", "optimizer.learning_rate=0.01"]
    muster.train(
        "task=detection", f"data.path={data}", *options, *BRIEF, f"run_dir={home / 'detector'}"
    )
    return home / "detector"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return _classifier(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return _detector(tmp_path_factory.getbasetemp())


def predicted(capsys, *argv, status=0):
    """The lines that `predict` prints, and what it says beside them."""
    capsys.readouterr()
    found = command("predict", *argv)
    out, err = capsys.readouterr()
    assert found == status, err
    return [json.loads(line) for line in out.splitlines()], err


def refused(capsys, *argv):
    """The message of a command that must exit with status 2."""
    capsys.readouterr()
    assert command(*argv) == 2
    return capsys.readouterr().err


def analyzed(capsys, *argv):
    """What `analyze --json` prints."""
    capsys.readouterr()
    status = command("analyze", *argv, "--json")
    out, err = capsys.readouterr()
    assert status == 0, err
    return json.loads(out)
