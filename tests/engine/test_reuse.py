"""`reuse=true`, for runs, sweeps and exports."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import in_process as in_process_helper
import numpy as np
import pytest
from support import ROOT, TOY, command, finish, launch, read_json, train_toy
from trained import refused

import muster
from muster.engine.callbacks.early_stopping import EarlyStopping
from muster.engine.loop.train_loop import TrainLoop

in_process = in_process_helper.in_process
ARRAYS = ["task=supervised", "data.path=xy.npz", "trainer.steps=2", "reuse=true"]


@pytest.fixture
def trained(monkeypatch):
    """The seeds of the runs that have trained in this process."""
    seeds, run = [], TrainLoop.run
    monkeypatch.setattr(
        TrainLoop, "run", lambda x: seeds.append(x.experiment.config.seed) or run(x)
    )
    return seeds


def write_arrays(seed=0):
    rng = np.random.default_rng(seed)
    np.savez("xy.npz", x=rng.normal(size=(40, 3)), y=rng.normal(size=40))


def test_only_the_same_config_is_reused_wherever_its_folder_is(trained):
    first = train_toy()
    Path(first["run_dir"]).rename("runs/renamed")
    again = train_toy("reuse=true")
    assert again == first | {"run_dir": str(Path("runs/renamed").absolute()), "reused": True}
    assert "reuse" not in Path("runs/renamed/config.yaml").read_text()
    assert "reused" not in train_toy("reuse=true", "seed=1")
    assert command("resume", "runs/renamed", "trainer.steps=8") == 0
    assert "reused" not in train_toy("reuse=true", "trainer.steps=8")  # Its schedule was shorter.
    assert trained == [0, 1, 0, 0]


def test_changed_data_trains_again():
    for seed, is_reused in ((0, False), (0, True), (1, False)):
        write_arrays(seed)
        assert ("reused" in muster.train(*ARRAYS)) == is_reused


@pytest.mark.slow
def test_a_reused_run_loads_no_tensorflow():
    write_arrays()
    script = f"import muster, sys; muster.train(*{ARRAYS}); sys.exit('tensorflow' in sys.modules)"
    assert [subprocess.call([sys.executable, "-c", script]) for _ in range(2)] == [1, 0]


def test_an_unfinished_run_is_resumed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(EarlyStopping, "after_evaluation", lambda *_: signal.raise_signal(15))
        assert command(*TOY, "trainer.eval_every=2") == 143
    assert command(*TOY, "trainer.eval_every=2", "reuse=true") == 0
    (run,) = Path("runs").iterdir()
    assert [x["from_step"] for x in read_json(run / "environment.json")["resumes"]] in ([2], [4])


def test_run_dir_gets_the_wanted_run_and_no_other_is_lost(trained):
    hashes = [
        train_toy("reuse=true", "run_dir=out", f"seed={seed}")["weights_sha256"]
        for seed in (0, 1, 0)
    ]
    assert trained == [0, 1]
    stored = {x.parent.name: read_json(x)["weights_sha256"] for x in Path().glob("*/result.json")}
    assert stored == {"out": hashes[0], "out.old2": hashes[1]}
    elsewhere = train_toy("seed=2")
    assert train_toy("reuse=true", "run_dir=copy", "seed=2")["reused"]
    shutil.rmtree(elsewhere["run_dir"])
    assert command("evaluate", "copy") == 0


def test_a_folder_of_other_files_is_left_alone(capsys):
    train_toy()
    Path("mine").mkdir(), Path("mine/notes.txt").write_text("mine")
    assert "holds other files" in refused(capsys, *TOY, "reuse=true", "run_dir=mine")
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_a_parent_counts_by_its_weights_and_not_by_its_path(trained):
    train_toy("run_dir=parent", "seed=7")
    train_toy("trainer.warm_start=parent")
    Path("parent").rename("moved")
    assert train_toy("trainer.warm_start=moved", "reuse=true")["reused"]
    assert command("resume", "moved", "trainer.steps=12") == 0
    assert "reused" not in train_toy("trainer.warm_start=moved", "reuse=true")


@pytest.mark.slow
def test_edited_plugin_code_trains_again():
    shutil.copy(ROOT / "tests" / "toy.py", "mine.py")
    for edit, runs in (("", 1), ("", 1), ("# edited\n", 2)):
        Path("mine.py").write_text(Path("mine.py").read_text() + edit)
        assert finish(launch("--plugin", "mine.py", "task=toy", "reuse=true"))[0] == 0
        assert len(list(Path("runs").iterdir())) == runs


@pytest.mark.parametrize("place", [[], ["sweep_dir=grid"]])
def test_a_wider_grid_trains_only_the_new_cells(place, in_process, trained):
    write_arrays()
    for seeds in ("1,2", "0,1,2", "0,1,2"):
        table = muster.run_sweep(*ARRAYS, f"seed={seeds}", *place)
    assert trained == [1, 2, 0]
    assert table.seed.tolist() == [0, 1, 2] and set(table.status) == {"completed"}
    assert len(list(Path().glob("**/sweep.json"))) == 2
    write_arrays(1)
    muster.run_sweep(*ARRAYS, "seed=0,1,2", *place)
    assert trained[3:] == [0, 1, 2]


def test_an_export_is_kept_until_its_weights_or_files_change(capsys):
    write_arrays()
    muster.train(*ARRAYS, "run_dir=run")

    def is_reused():
        capsys.readouterr()
        assert command("export", "run", "--output", "served", "reuse=true") == 0
        return "Reusing" in capsys.readouterr().out

    assert (is_reused(), is_reused()) == (False, True)
    Path("served/saved_model.pb").unlink()
    assert not is_reused()
    muster.train(*ARRAYS, "run_dir=run", "seed=1")
    assert not is_reused()
    for other in ("resume", "evaluate"):
        assert "reuse: this is for" in refused(capsys, other, "run", "reuse=true")
