"""Whole runs: learning, resume, replicas, 16-bit precision, other data, and the recipe."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from interrupted import copy_up_to
from sequence_samples import points, write_npz, write_records
from support import assert_close, command, finish, launch, read_json, weights

import muster
from muster.data.structures.keypoints import layout
from muster.data.synthetic import stick_figures
from muster.tasks.keypoint_action import pictures

TASK = "task=keypoint_action"
TINY = [
    TASK,
    "model.widths=[8]",
    "schedule.warmup_steps=0",
    "schedule.total_steps=4",
    "trainer.batch_size=4",
    "trainer.steps=4",
    "trainer.eval_every=4",
]
SAMPLE = ["data=stick_figures", "data.train=16", "data.validation=5"]

CUSTOM_PARSER = """
from pathlib import Path

import numpy as np

from muster import register
from muster.tasks.keypoint_action import read_sequences


def parse(record):
    return {"label": record[0], "features": np.frombuffer(record[1:], "f4").reshape(-1, 3)}


@register.data
def packed(trained, /, *, path: Path):
    return read_sequences(path, trained, parser=parse)
"""


def write_figures(path, split, indices):
    chosen = [stick_figures.StickFigures(split, 1000)[index] for index in indices]
    poses = np.full((len(chosen), stick_figures.LONGEST, 13, 2), np.nan, np.float32)
    for row, one in zip(poses, chosen, strict=True):
        row[: len(one["visible"])][one["visible"]] = one["keypoints"][one["visible"]]
    names = [stick_figures.CLASSES[one["label"]] for one in chosen]
    write_npz(path, names, keypoints=poses, lengths=[len(one["visible"]) for one in chosen])


def test_the_sample_is_learnt_and_files_with_fewer_classes_are_scored_by_name():
    quick = ["model.widths=[32,32]", "model.dropout=0", "optimizer.learning_rate=0.01"]
    run = muster.train(TASK, *quick, "trainer.steps=150", "trainer.eval_every=150", "run_dir=run")
    assert run["metrics"]["accuracy"] > 0.7  # Chance is 0.125.
    assert len(list(Path("run/images").rglob("*.png"))) == 5

    write_figures("other.npz", "validation", [i for i in range(200) if i % 8 in (4, 7)])
    assert command("evaluate", "run", "data.path=other.npz") == 0
    (result,) = Path("run/evaluations").glob("*/result.json")
    scored = read_json(result)["metrics"]
    for name in ("accuracy/kick", "accuracy/wave"):
        assert scored[name] == run["metrics"][name]
    assert scored["accuracy/bend"] is None


def test_a_run_on_tables_resumes_exactly():
    write_figures("set/a.npz", "train", range(5))
    write_figures("set/b.npz", "train", range(5, 16))
    options = [*TINY, "data.path=set", "data.tables={a.npz:1,b:3}", "task.flip=true"]
    options += ["trainer.checkpoint_every=2"]
    whole = muster.train(*options, "run_dir=whole")
    copy_up_to("whole", "run", 2)
    assert (weights("run")["logits/kernel"] != weights(whole)["logits/kernel"]).any()
    assert muster.train(*options, "run_dir=run")["weights_sha256"] == whole["weights_sha256"]


def test_replicas_and_16_bits_give_the_plain_update():
    options = [*TINY, *SAMPLE, "model.dropout=0", "optimizer=sgd", "trainer.pictures=0"]
    plain = weights(muster.train(*options))
    mirrored = muster.train(*options, "strategy=mirrored", "trainer.sync_batch_norm=true")
    assert_close(weights(mirrored), plain, 1e-4)
    for precision in (["precision=float16", "trainer.loss_scale=128"], ["precision=bfloat16"]):
        assert_close(weights(muster.train(*options, *precision)), plain, 0.02)


def test_the_recipe_trains_on_features():
    write_npz("set.npz", ["a", "b"] * 4, features=points(8, 5, 3))
    short = ["trainer.steps=2", "trainer.batch_size=2", "trainer.eval_every=2", "model.widths=[4]"]
    run = muster.train(
        "experiment=poem_penn_action", "data.path=set.npz", "task.normalise=sequence", *short
    )
    assert (run["status"], run["classes"]) == ("completed", ["a", "b"])


def test_the_picture_shows_visible_joints():
    one, bones = stick_figures.StickFigures("train", 1)[0], layout(stick_figures.JOINTS)
    right = pictures.draw_sequence(one, bones)
    unseen = pictures.draw_sequence(one | {"visible": 0 * one["visible"]}, bones)
    assert [(image == (230, 120, 0)).all(axis=-1).any() for image in (right, unseen)] == [1, 0]


def test_importing_loads_neither_tensorflow_nor_scipy():
    code = "import sys, muster.tasks.keypoint_action, muster.models.temporal; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "tf_keras", "scipy"} & set(loaded)


@pytest.mark.slow
def test_a_users_parser_from_the_command_line_on_replicas():
    Path("packed.py").write_text(CUSTOM_PARSER)
    write_records("set.tfrecord", [bytes([n % 2]) + points(n + 1, 3).tobytes() for n in range(10)])
    data = ["data=packed", "data.path=set.tfrecord"]
    status, output = finish(launch("--plugin", "packed.py", *TINY, *data, "strategy=mirrored"))
    assert status == 0, output
    assert "TFRecords, 3 features" in output


@pytest.mark.slow
@pytest.mark.parametrize("model", ["temporal_resnet", "temporal_restcn"])
def test_the_residual_models_compile_in_16_bits(model):
    run = muster.train(*TINY, *SAMPLE, f"model={model}", "trainer.xla=true", "precision=float16")
    assert run["status"] == "completed"
