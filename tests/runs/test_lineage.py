"""References to runs, the record of parents, and `muster reproduce`."""

import json
import shutil
from pathlib import Path

import fake_runs
import numpy as np
import pytest
import safetensors.numpy
from fake_runs import make_run, make_sweep, trial
from support import ROOT, TOY, finish, launch, read_json, train_toy
from trained import write_swatches

import muster
from muster.models import pretrained
from muster.runs.query import references

cli = fake_runs.cli


def trace(cli, *arguments):
    return json.loads(cli("runs", "--lineage", *arguments, "--format=json").out)


def test_references_resolve_to_one_run_or_say_why_not(cli):
    trials = [trial(n, {"seed": n}, scores=[0.1 * n]) for n in range(3)]
    make_sweep("sweeps/new", trials, best_trials=[1, 0], best=trials[2])
    make_sweep("sweeps/old", trials, best=trials[2])
    make_sweep("sweeps/none", trials)
    make_sweep("sweeps/front", trials, pareto=[0, 2])
    make_run("tag:folder")
    cli("runs", "sweeps/new", "--top=2", "--tag", "two")
    cli("runs", "best:old", "--tag", "one")
    found = map(references.resolve, ("best:sweeps/new/", "best:old", "tag:one", "tag:folder"))
    assert list(found) == ["sweeps/new/001", "sweeps/old/002", "sweeps/old/002", "tag:folder"]
    for reference, message in {
        "tag:two": "2 runs have this tag",
        "tag:onne": "Did you mean tag:one",
        "best:none": "no trial is the best",
        "best:front": "Pareto front: 000, 002",
        "best:sweeps/new/000": "name a sweep's folder",
    }.items():
        assert message in cli("predict", reference, "x.jpg", status=2).err
        assert (
            f"trainer.warm_start={reference}"
            in cli(f"trainer.warm_start={reference}", status=2).err
        )


def test_the_chain_is_found_after_folders_have_moved_and_a_lost_link_is_named(cli):
    first = train_toy("run_dir=runs/first")
    cli("runs", "runs/first", "--tag", "base")
    train_toy("run_dir=runs/second", "trainer.warm_start=tag:base")
    train_toy("run_dir=third", "trainer.warm_start=runs/second/checkpoints/step-0000006")
    assert f"warm_start: {first['run_dir']}\n" in Path("runs/second/config.yaml").read_text()
    parent, grandparent = trace(cli, "third")
    assert (parent["depth"], parent["location"], grandparent["depth"]) == (1, "found", 2)
    assert (grandparent["reference"], grandparent["weights_sha256"]) == (
        "tag:base",
        first["weights_sha256"],
    )

    (
        Path("archive").mkdir(),
        Path("runs/first").rename("archive/x"),
        Path("runs/second").rename("runs/y"),
    )
    train_toy("run_dir=runs/first")  # The same weights, but not the run that was used.
    assert [(x["source"], x["location"]) for x in trace(cli, "third", "archive")] == [
        ("runs/y", "moved"),
        ("archive/x", "moved"),
    ]
    assert trace(cli, "third")[1]["location"] == "missing"
    cli("resume", "runs/y", "trainer.steps=12", "trainer.keep_checkpoints=1")
    assert "which it no longer has" in cli("runs", "--lineage", "third").out
    assert (
        "--top: --lineage takes only" in cli("runs", "--lineage", "third", "--top=1", status=2).err
    )


def test_pretrained_weights_are_recorded_by_hub_revision(cli, tmp_path, monkeypatch):
    tiny = [
        "task=classification",
        "model=resnet18",
        "data.image_size=32",
        "trainer.steps=1",
        "trainer.batch_size=2",
    ]
    (snapshot := tmp_path / "snapshots" / ("c0ffee" * 6)).mkdir(parents=True)
    arrays = {"bn1.bias": np.ones(64, np.float32), "bn1.running_mean": np.ones(64, np.float32)}
    safetensors.numpy.save_file(arrays, file := str(snapshot / "model.safetensors"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: file)
    monkeypatch.setattr("muster.models.pretrained.conversion.check_complete", lambda *_: None)
    muster.train(*tiny, f"data.path={write_swatches(tmp_path / 'swatches', 3)}", "run_dir=run")
    (origin,) = trace(cli, "run")
    assert (origin["source"], origin["revision"]) == ("timm/resnet18.a1_in1k", snapshot.name)
    assert len(pretrained.describe_origin(file)["sha256"]) == 64


def test_a_run_is_reproduced_from_its_moved_parent_and_a_failure_names_what_differs(cli):
    train_toy("run_dir=runs/parent", "seed=3")
    train_toy("run_dir=runs/child", "trainer.warm_start=runs/parent", "model.dropout=0.5")
    Path("runs/parent").rename("runs/moved")
    assert "Reproduced: the weights are the same" in cli("reproduce", "runs/child").out

    for name, change in (
        ("environment", lambda x: x["versions"].update(numpy="1.0")),
        ("result", lambda x: (x.update(weights_sha256=""), x["best"].update(value=9.0))),
    ):
        change(content := read_json(f"runs/child/{name}.json"))
        Path(f"runs/child/{name}.json").write_text(json.dumps(content))
    outcome = json.loads(cli("reproduce", "runs/child", "--json", status=1).out)
    assert not outcome["same_weights"] and outcome["scores"][0] == 9.0
    assert [x["name"] for x in outcome["changes"]] == ["trainer.warm_start", "numpy"]
    assert "only run_dir" in cli("reproduce", "runs/child", "seed=1", status=2).err
    assert "holds a run" in cli("reproduce", "runs/child", "run_dir=runs/moved", status=2).err


@pytest.mark.slow
def test_reproduce_runs_the_recorded_code_only_if_it_is_intact_and_the_users_own():
    shutil.copy(ROOT / "tests" / "toy.py", "mine.py")
    assert finish(launch("--plugin", "mine.py", *TOY[2:], "run_dir=run"))[0] == 0
    Path("mine.py").write_text(Path("mine.py").read_text().replace('"tanh"', '"relu"'))
    assert "Reproduced:" in finish(launch("reproduce", "run"))[1]
    status, output = finish(launch("reproduce", "run", "--plugin", "mine.py"))
    assert (
        status == 1
        and "Not reproduced" in output
        and "mine.py" in output.partition("differs in")[2]
    )

    status, output = finish(
        launch("reproduce", "run", env={"XDG_STATE_HOME": str(Path("other").absolute())})
    )
    assert status == 2 and "made elsewhere" in output
    next(Path("run/code").glob("*/mine.py")).write_text("open('ran', 'w')")
    assert "is damaged" in finish(launch("reproduce", "run"))[1] and not Path("ran").exists()
