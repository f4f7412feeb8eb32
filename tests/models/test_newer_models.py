"""Each newer model on replicas, after a resume, and in an export. Other files trace them."""

from pathlib import Path

import pytest
from small_tasks import NEWER_MODELS, small_run
from support import command, read_json, rows

import muster

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", NEWER_MODELS)
def test_it_resumes_to_the_same_weights_and_exports(case):
    lines = [*small_run(case), "schedule=constant", "trainer.eval_every=2", "trainer.pictures=0"]
    lines += ["task.score_threshold=0"] if lines[0] == "task=detection" else []
    whole = muster.train(*lines, "trainer.steps=2")
    muster.train(*lines, "trainer.steps=1", "run_dir=run")
    assert command("resume", "run", "trainer.steps=2") == 0
    assert read_json("run/result.json")["weights_sha256"] == whole["weights_sha256"]
    assert command("export", "run") == 0
    assert lines[0] == "task=semantic" or command("export", "run", "--format=litert") == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", NEWER_MODELS)
def test_replicas_take_the_step_of_one_device(case):
    lines = [
        *small_run(case),
        "trainer.steps=1",
        "trainer.pictures=0",
        "trainer.eval_batch_size=64",
    ]
    lines += ["optimizer=sgd", "model.frozen_batch_norm=true", "trainer.clip_norm=10"]
    lines += {"detr": ["model.dropout=0"], "anchor_free": ["model.head_depth=0"]}.get(case, [])
    if lines[0] == "task=semantic":
        lines += ["trainer.sync_batch_norm=true", *["model.dropout=0"] * (case != "unet")]
    one, two = (rows(muster.train(*lines, f"strategy={x}"))[0] for x in ("one_device", "mirrored"))
    tolerance = 0.5 if case == "efficientnet" else 1e-3  # Its replicas drop other blocks.
    for name in ("loss", "gradient_norm"):
        assert two[name] == pytest.approx(one[name], rel=tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["semantic", "text", "table"])
def test_the_task_resumes_compiles_and_runs_on_replicas(case):
    muster.testing.check(*small_run(case))


@pytest.mark.parametrize("case", ["text", "table"])
def test_the_task_runs_in_folds(case):
    trials = muster.run_sweep(
        *small_run(case), "data.folds=2", "trainer.steps=2", "sweep_dir=folds"
    )
    assert list(trials["status"]) == ["completed"] * 2
    assert len(Path("folds/out_of_fold/000.jsonl").read_text().splitlines()) in (442, 2000)
