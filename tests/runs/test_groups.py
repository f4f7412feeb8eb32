"""`muster runs --group`, and tables for papers."""

import csv
import io
import json
import shlex

import fake_runs
import markdown
import numpy as np
import pytest
from bs4 import BeautifulSoup
from fake_runs import add_evaluation, make_fold, make_run
from scipy import stats

cli = fake_runs.cli
SCORES = {"adam": [0.50, 0.60, 0.58], "sgd": [0.62, 0.61, 0.66]}


def list_groups(cli, *arguments):
    return json.loads(cli("runs", "--group", "--format=json", *arguments).out)


@pytest.fixture
def seeds(cli):
    return [
        make_run(
            f"runs/{name}{seed}",
            x,
            {"optimizer": name, "seed": seed, "data.path": "/d/pets"},
            best_metrics={"AP": x, "AP50": 1 - x},
        )
        for name, scores in SCORES.items()
        for seed, x in enumerate(scores)
    ]


def test_a_group_has_the_mean_the_deviation_and_scipys_interval(cli, seeds):
    first, second = list_groups(cli)
    assert (first["rank"], first["optimizer"], first["count"], second["rank"]) == (1, "sgd", 3, 2)
    scores = SCORES["sgd"]
    expected = [
        np.mean(scores),
        np.std(scores, ddof=1),
        *stats.ttest_1samp(scores, 0).confidence_interval(),
    ]
    assert [first[f"score.{x}"] for x in ("mean", "std", "low", "high")] == pytest.approx(expected)
    assert second["best.AP50.mean"] == pytest.approx(0.44)
    table = cli("runs", "--group", "--show", "AP50").out
    assert "Ranking by max AP on pets\n" in table
    assert "0.6300 ± 0.0265  0.5643 to 0.6957  0.3700 ± 0.0265" in table
    (row, _) = csv.DictReader(io.StringIO(cli("runs", "--group", "--format=csv").out))
    assert row["runs"] == "runs/sgd0,runs/sgd1,runs/sgd2"


def test_selection_flags_apply_to_whole_groups(cli, seeds):
    assert [x["optimizer"] for x in list_groups(cli, "--sort", "AP50", "--reverse")] == [
        "adam",
        "sgd",
    ]
    assert [x["count"] for x in list_groups(cli, "--where", "seed<2")] == [2, 2]
    cli("runs", "--group", "--top", "1", "--tag", "best")
    assert [folder.tags() for folder in seeds] == [[]] * 3 + [["best"]] * 3


def test_a_repeated_seed_counts_once_and_other_code_is_another_group(cli, seeds):
    settings = {"optimizer": "sgd", "data.path": "/d/pets"}
    make_run("runs/again", 0.65, settings, launch={"started": "2027-01-01"})
    make_run("runs/nan", None, settings | {"seed": 9}, status="diverged")
    make_run("runs/edited", 0.1, settings, launch={"code": {"m": {"mine.py": "0"}}})
    best, *_, edited = list_groups(cli)
    assert (best["count"], best["tried"], best["score.mean"]) == (3, 4, pytest.approx(0.64))
    assert edited["runs"] == ["runs/edited"]
    assert "3 of 4" in (table := cli("runs", "--group").out) and "version 2" in table


def test_folds_get_the_corrected_interval_and_an_incomplete_group_no_rank(cli):
    scores = [0.6, 0.7, 0.8, 0.65, 0.9]
    for fold, score in enumerate(scores):  # Each fold's size gives it a length of its own.
        length = {
            "trainer.epochs": 2,
            "schedule.total_steps": 100 + fold,
            "trainer.eval_every": 20 + bool(fold),
        }
        make_fold(f"runs/a{fold}", score, fold, length, steps=100 + fold)
    make_fold("runs/lucky", 0.95, 4, {"optimizer": "sgd"})
    whole, lucky = list_groups(cli)
    error = np.sqrt(np.var(scores, ddof=1) * (1 / 5 + 1 / 4))
    assert whole["score.low"] == pytest.approx(stats.t.interval(0.95, 4, 0.73, error)[0])
    assert (whole["rank"], whole["count"], lucky["rank"]) == (1, 5, None)
    assert whole["ranking"] == "max AP on pets (data.folds=5)"


def test_test_scores_are_marked_and_only_those_of_the_best_weights_on_the_same_data(cli, seeds):
    for folder, score in zip(seeds[3:], (0.4, 0.5), strict=False):
        add_evaluation(folder, "test", {"AP": score})
    add_evaluation(seeds[5], "test", {"AP": 0.9}, step=100)
    add_evaluation(seeds[5], "test", {"AP": 0.9}, data="cars")
    add_evaluation(seeds[5], "test", {"AP": 0.9}, changes={"task.scale_jitter": [1, 1]})
    table = cli("runs", "--group").out
    assert "test.AP" in table and "0.4500 ± 0.0707 (n=2)" in table
    assert "test.AP" in cli("runs").out
    assert len(json.loads(cli("runs", "--where", "test.AP>0", "--format=json").out)) == 2


def test_data_of_one_name_that_has_changed_is_numbered(cli):
    make_run("runs/old", settings={"data.path": "/d/pets"}, data="a" * 64)
    make_run(
        "runs/new", settings={"data.path": "/d/pets"}, data="b" * 64, launch={"started": "2027"}
    )
    titles = [line for line in cli("runs").out.splitlines() if line.startswith("Ranking")]
    assert titles == [
        f"Ranking by max AP on pets, version {n} of the data or split" for n in (2, 1)
    ]


def test_the_suggested_comparison_runs(cli, seeds):
    line = next(x for x in cli("runs").out.splitlines() if "muster compare" in x)
    assert "runs/sgd2" in cli(*shlex.split(line.partition("muster ")[2])).out


@pytest.mark.parametrize("flags", [[], ["--group"]])
def test_users_text_stays_text_in_markdown_and_latex(cli, flags):
    text = r"[a]|*b*_c_ <i>&amp; 5% $x$ \input{y} ~^#--"
    make_run("runs/a", 0.5, {"model": text, "data.path": "/d/my_pets}"})
    make_run("runs/b", 0.4, {"model": "two\nlines", "data.path": "/d/my_pets}"})
    page = markdown.markdown(cli("runs", "--format=markdown", *flags).out, extensions=["tables"])
    assert {text, r"two\nlines"} < {cell.text for cell in BeautifulSoup(page, "html.parser")("td")}
    latex = cli("runs", "--format=latex", *flags).out
    assert (
        r"{[}a{]}\textbar{}{*}b{*}\_c\_ \textless{}i\textgreater{}\&amp; 5\% \$x\$ "
        r"\textbackslash{}input\{y\} \textasciitilde{}\textasciicircum{}\#-{}-"
    ) in latex
    assert r"on my\_pets\}" in latex and latex.count(r"\\") == 3
