"""The race's own arithmetic, and that it keeps Model Garden away from outside hosts."""

import sys

import pytest
import yaml
from support import ROOT


@pytest.fixture
def versus(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import versus

    for name, module in list(sys.modules.items()):  # Each test's registry needs the plug-in anew.
        if str(vars(module).get("__file__")).endswith("race/slim.py"):
            monkeypatch.delitem(sys.modules, name)
    return versus


def test_a_verdict_is_the_median_of_the_pairs(versus, capsys):
    samples = {"ours": [1, 4, 9], "peer": [4, 8, 10], "other": [1, 1, 1]}
    assert versus._report("seconds", samples, {"peer": (None, 0.5)})
    assert "ratio 0.500 (0.250 to 0.900, 3 pairs)" in capsys.readouterr().out
    assert not versus._report("seconds", samples, {"peer": (None, 0.49)})
    assert not versus._report("speed", samples, {"peer": (0.4, None), "other": (4.1, None)})


def test_a_program_that_fails_ends_the_race(versus, tmp_path):
    from race.clock import Launch

    argv = [sys.executable, "-c", "print('step 1'); raise SystemExit('broken')"]
    with Launch(argv, {}, tmp_path) as launch:
        assert launch.until(r"step (\d)")[1] == "1"
        with pytest.raises(SystemExit, match="broken"):
            launch.until("step 2")


@pytest.mark.parametrize("device", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("name", ["DETECTOR", "CLASSIFIER", "SMALL"])
def test_both_sides_take_their_settings_for_each_device(
    versus, monkeypatch, tmp_path, name, device
):
    from official.core import exp_factory
    from official.vision import configs  # noqa: F401 (registers the experiments)
    from race import contenders

    from muster.cli import arguments

    monkeypatch.setattr(contenders, "Launch", lambda argv, environment, cwd: (argv, cwd))
    workload, track = getattr(versus, name), versus.Track(tmp_path, tmp_path, device, "float32")
    _, folder = versus.Garden(track, "peer", {}).launch(workload, 10, 5)
    theirs = exp_factory.get_exp_config(workload.experiment)
    theirs.override(yaml.safe_load((folder / "config.yaml").read_text()), is_strict=True)
    theirs.validate()
    assert "gs://" not in str(theirs.as_dict())
    assert not theirs.trainer.preemption_on_demand_checkpoint
    assert theirs.runtime.num_gpus == (device == "gpu")

    for data in ("bccd", workload.records):
        (tmp_path / data).mkdir()
    given = arguments.of_a_run(versus.Muster(track).launch(workload, 10, 5)[0][2:], "race")
    ours = arguments.composer(given).compose(given.overrides).config
    assert device in (ours["strategy"]["name"], ours["strategy"].get("device"))
    assert ours["trainer"]["batch_size"] == theirs.task.train_data.global_batch_size
    assert ours["data"]["image_size"] == theirs.task.model.input_size[0]
    assert ours["optimizer"]["momentum"] == theirs.trainer.optimizer_config.optimizer.sgd.momentum
