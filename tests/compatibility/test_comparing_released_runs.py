"""A release's runs group and compare, and `muster evaluate` gives them per-example results."""

import json
import shutil
from pathlib import Path

import artefacts
import pytest
from artefacts import RELEASES, read_json, run_command


def copy_run(name, seed, rate, gain):
    """Copies the stored detector, as if it had been trained with another seed and rate."""
    folder = shutil.copytree("runs/detector", Path("study", name))
    config = (folder / "config.yaml").read_text().replace("\nseed: 0", f"\nseed: {seed}")
    (folder / "config.yaml").write_text(
        config.replace("learning_rate: 0.02", f"learning_rate: {rate}")
    )
    result = read_json(folder / "result.json")
    result["best"]["value"] = result["metrics"]["AP"] = result["metrics"]["AP"] + gain
    (folder / "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize("release", RELEASES[:1], ids=lambda release: release.name)
def test_released_runs_group_and_compare(release, tmp_path):
    artefacts.unpack(release, tmp_path)
    for seed, gain in enumerate((0.0, 0.01, 0.03)):
        copy_run(f"a{seed}", seed, 0.02, gain)
        copy_run(f"b{seed}", seed, 0.05, 0.1 + 1.1 * gain)
    groups = json.loads(run_command("runs", "study", "--group", "--format=json"))
    assert [(x["optimizer.learning_rate"], x["count"]) for x in groups] == [(0.05, 3), (0.02, 3)]
    assert groups[0]["ranking"] == "max AP on blocks"
    text = run_command("compare", "study")
    assert "learning_rate=0.05 is better" in text and "muster evaluate study/b2" in text

    for name in ("a0", "b0"):
        run_command("evaluate", f"study/{name}")
    (found,) = json.loads(run_command("compare", "study/a0", "study/b0", "--json"))["comparisons"]
    assert found["metrics"]["AP"]["over_examples"] == {"low": 0, "high": 0, "count": 4}
    best = read_json("sweeps/search/sweep.json")["best"]["folder"]
    assert f"sweeps/search/{best}" in run_command("runs", "--lineage", "best:search")
