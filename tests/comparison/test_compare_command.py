"""`muster compare`, on run folders that are written without training."""

import json
from pathlib import Path

import fake_runs
import numpy as np
import pytest
from fake_runs import add_evaluation, make_fold, make_run, make_scored_run
from scipy import stats

cli = fake_runs.cli
WEAK, STRONG = np.arange(200) < 120, np.arange(200) < 150
IDS = np.arange(200, dtype=np.uint64) * 7919


def compare(cli, *arguments):
    return json.loads(cli("compare", *arguments, "--json").out)["comparisons"]


def make_seeds(name, scores, **options):
    for seed, score in enumerate(scores):
        make_run(f"runs/{name}{seed}", score, {"optimizer": name, "seed": seed}, **options)


def test_two_runs_show_what_differs_and_end_in_a_verdict(cli):
    make_scored_run("runs/a", WEAK, launch={"code": {"m": {"mine.py": "a" * 64}}})
    make_scored_run(
        "runs/b", STRONG, {"optimizer": "sgd"}, launch={"code": {"m": {"mine.py": "b" * 64}}}
    )
    lines = cli("compare", "runs/a", "runs/b").out.splitlines()
    rows = [line.split() for line in lines]
    assert ["settings", "optimizer", "adam", "sgd"] in rows
    assert ["code", "mine.py", "a" * 12, "b" * 12] in rows
    assert lines[-1].startswith("runs/b is better than runs/a: accuracy differs by +0.1500 (95%")
    assert any("luck of training is left out" in line for line in lines)
    assert "runs/a is worse than runs/b" in cli("compare", "runs/b", "runs/a").out
    found = compare(cli, "runs/a", "runs/b")[0]["metrics"]["accuracy"]["over_examples"]
    half = 1.96 * np.sqrt(0.15 * 0.85 / 200)
    assert [found["low"], found["high"]] == pytest.approx([0.15 - half, 0.15 + half], abs=0.011)


def test_five_examples_are_too_few_to_claim_a_difference(cli):
    make_scored_run("runs/a", WEAK)
    make_scored_run("runs/b", np.arange(200) < 125, {"seed": 1})
    (found,) = compare(cli, "runs/a", "runs/b")
    assert found["metrics"]["accuracy"]["over_examples"]["low"] > 0
    assert not found["significant"] and "only 5 of the examples" in found["verdict"]


def test_examples_are_paired_by_content_when_the_rest_of_the_data_differs(cli):
    order = np.random.default_rng(0).permutation(200)
    make_scored_run("runs/a", WEAK, ids=IDS)
    make_scored_run("runs/b", STRONG, ids=IDS)
    make_scored_run("runs/shuffled", STRONG[order], ids=IDS[order], data="more pets")
    make_scored_run("runs/other", STRONG, ids=IDS + 1, data="cars")
    (same,), (shuffled,) = compare(cli, "runs/a", "runs/b"), compare(cli, "runs/a", "runs/shuffled")
    assert shuffled["metrics"] == same["metrics"]
    assert {
        "kind": "data",
        "name": "fingerprint",
        "before": "pets",
        "after": "more pets",
    } in shuffled["changes"]
    (other,) = compare(cli, "runs/a", "runs/other")
    assert not other["metrics"] and "scored on different examples" in other["verdict"]


def test_related_examples_are_resampled_as_groups(cli):
    for name, correct in (("a", WEAK), ("b", STRONG)):
        make_scored_run(f"runs/{name}", correct, groups=np.arange(200) // 10)
    (found,) = compare(cli, "runs/a", "runs/b")
    assert found["metrics"]["accuracy"]["over_examples"]["count"] == 20
    assert not found["significant"]  # All 30 gains are in three groups.


@pytest.mark.parametrize("content", [None, b"", b"PK\3\4 cut short", "stale"])
def test_without_usable_per_example_results_it_says_what_to_run(cli, content):
    make_scored_run("runs/a", WEAK)
    file = make_scored_run("runs/my b", STRONG).path / "per_example.npz"
    if content == "stale":
        result = json.loads(Path("runs/my b/result.json").read_text())
        result["best"]["step"] = 100
        Path("runs/my b/result.json").write_text(json.dumps(result))
    elif content is None:
        file.unlink()
    else:
        file.write_bytes(content)
    output = cli("compare", "runs/a", "runs/my b")
    assert "muster evaluate 'runs/my b'" in output.out and "No verdict" in output.out
    assert ("is damaged" in output.err) == isinstance(content, bytes)


def test_groups_are_paired_by_seed_and_corrected_for_the_number_of_variants(cli):
    adam, sgd, lamb = [0.50, 0.60, 0.70], [0.52, 0.63, 0.725], [0.5, 0.7]
    for name, scores in (("adam", adam), ("sgd", sgd), ("lamb", lamb)):
        make_seeds(name, scores)
    (alone,) = compare(cli, "optimizer=adam", "optimizer=sgd")
    paired = stats.ttest_rel(sgd, adam)
    low, high = paired.confidence_interval()
    expected = {"low": low, "high": high, "p_value": paired.pvalue, "method": "paired"}
    assert alone["metrics"]["AP"]["over_runs"] == pytest.approx(expected) and alone["significant"]

    unpaired, corrected = compare(cli, "optimizer=adam", "runs")
    assert (unpaired["variant"]["name"], corrected["confidence"]) == ("optimizer=lamb", 0.975)
    assert corrected["metrics"]["AP"]["over_runs"]["low"] == pytest.approx(
        paired.confidence_interval(0.975).low
    )
    welch = stats.ttest_ind(lamb, adam, equal_var=False)
    assert unpaired["metrics"]["AP"]["over_runs"]["p_value"] == pytest.approx(welch.pvalue)
    assert compare(cli, "runs") == [unpaired, corrected]


def test_a_steady_gain_over_seeds_is_no_proof_if_the_examples_are_too_few(cli):
    for seed, extra in enumerate([4, 5, 4]):
        make_scored_run(f"runs/a{seed}", WEAK, {"seed": seed})
        make_scored_run(
            f"runs/b{seed}",
            np.roll(np.arange(200) < 120 + extra, 30),
            {"seed": seed, "optimizer": "sgd"},
        )
    (found,) = compare(cli, "runs")
    assert found["metrics"]["accuracy"]["over_runs"]["low"] > 0
    assert not found["significant"] and "over examples" in found["verdict"]


def test_folds_take_the_corrected_resampled_t_test_on_the_folds_that_both_have(cli):
    a, b = np.array([0.6, 0.7, 0.8, 0.65, 0.9]), np.array([0.63, 0.71, 0.84, 0.66])
    for fold in range(5):
        make_fold(f"runs/a{fold}", a[fold], fold)
        score, status = (b[fold], "completed") if fold < 4 else (None, "diverged")
        make_fold(f"runs/b{fold}", score, fold, {"optimizer": "sgd"}, status=status)
    (found,) = compare(cli, "runs")
    gaps = b - a[:4]
    low, high = stats.t.interval(0.95, 3, gaps.mean(), np.sqrt(gaps.var(ddof=1) * (1 / 4 + 1 / 4)))
    interval = found["metrics"]["AP"]["over_runs"]
    assert (interval["low"], interval["high"]) == pytest.approx((low, high))
    assert sum("1 of the 5 runs" in note for note in found["caveats"]) == 2


def test_the_test_split_needs_an_evaluation_of_every_run(cli):
    for name, scores in (("adam", [0.5, 0.52]), ("sgd", [0.4, 0.43])):
        for seed, score in enumerate(scores):
            folder = make_run(f"runs/{name}{seed}", 0.9, {"optimizer": name, "seed": seed})
            if (name, seed) != ("sgd", 1):
                add_evaluation(folder, "test", {"AP": score})
    assert (
        "muster evaluate runs/sgd1 --split test"
        in cli("compare", "runs", "--split=test", status=2).err
    )
    add_evaluation(folder, "test", {"AP": 0.43})
    assert compare(cli, "runs", "--split=test")[0]["metrics"]["AP"]["difference"] == pytest.approx(
        -0.095
    )


def test_other_data_is_used_only_when_it_is_named(cli):
    for name, score in (("a", 0.5), ("b", 0.6)):
        folder = make_run(f"runs/{name}", score, {"optimizer": name}, data=name)
        for time, shift in (("1", 0.0), ("2", score)):  # The file has changed in between.
            changes = {"data.path": str(Path("clinic").absolute())}
            add_evaluation(folder, "train", {"AP": shift}, data=time, changes=changes, time=time)
    assert "--data DIR" in compare(cli, "runs")[0]["verdict"]
    (found,) = compare(cli, "runs", "--data", "./clinic/")
    assert found["metrics"]["AP"]["difference"] == pytest.approx(0.1)
    assert "evaluations/train-step-50" in found["evaluations"][0]
    output = cli("compare", "runs", "--data", "clinic").out
    assert "train of clinic" in output and "chosen on these same examples" not in output
    assert "muster evaluate runs/b data.path=x" in cli("compare", "runs", "--data=x", status=2).err


def test_sides_with_different_folds_are_told_to_compare_the_same_ones(cli):
    make_fold("runs/a", 0.5, 0)
    make_fold("runs/b", 0.6, 1, {"optimizer": "sgd"})
    assert "Compare the same folds" in compare(cli, "runs")[0]["verdict"]


def test_losses_of_different_kinds_are_not_compared(cli):
    for name in ("focal", "dice"):
        make_run(f"runs/{name}", 0.5, {"task.loss": name}, best_metrics={"AP": 0.5, "loss": 1.0})
    assert list(compare(cli, "runs")[0]["metrics"]) == ["AP"]
    assert "no loss that means the same" in cli("compare", "runs", "--metric=loss").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/adam0"], "is one config"),
        (["runs/adam0", "runs/adam0"], "on another side already"),
        (["runs", "runs/sgd0"], "baseline must be one config"),
        (["runs/adam0", "runs/none"], "no such folder"),
        (["runs/adam0", "optimiser=sgd"], "Did you mean optimizer"),
        (["runs/adam0", "optimizer=lamb"], "no such run in runs or sweeps"),
        (["runs/adam0", "runs/failed"], "runs/failed is failed"),
        (["runs/adam0", "runs/sgd0", "--in", "runs"], "--in runs"),
        (["runs", "--metric", "ap"], "Did you mean AP"),
        (["runs/adam0", "tag:none"], "no run in runs or sweeps has this tag"),
    ],
)
def test_a_mistake_is_named(cli, arguments, message):
    make_seeds("adam", [0.5, 0.6])
    make_seeds("sgd", [0.5, 0.6])
    make_run("runs/failed", None, {"optimizer": "lion"}, status="failed")
    assert message in cli("compare", *arguments, status=2).err
