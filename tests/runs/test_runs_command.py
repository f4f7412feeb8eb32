"""`muster runs` and `muster.list_runs`."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import fake_runs
import pytest
from fake_runs import make_run, make_sweep, result_with, trial

import muster
from muster.runs import lock, storage

cli = fake_runs.cli
RATE = "optimizer.learning_rate"


def list_json(cli, *arguments):
    """Returns the JSON records, by the run's folder name."""
    records = json.loads(cli("runs", "--format", "json", *arguments).out)
    by_name = {Path(record["run"]).name: record for record in records}
    assert len(by_name) == len(records)
    return by_name


def column(cli, name, *arguments):
    return {run: record[name] for run, record in list_json(cli, *arguments).items()}


@pytest.fixture
def three_runs(cli):
    make_run("runs/a", 0.3, {RATE: 0.1})
    make_run("runs/b", 0.7, {RATE: 0.01}, launch={"started": "2026-03-01T00:00:00+00:00"})
    make_run("runs/c", 0.5, {"optimizer": "sgd", RATE: 0.001, "optimizer.momentum": 0.9})


def test_the_table_says_which_was_best_and_why(cli, three_runs):
    lines = cli("runs").out.splitlines()
    assert lines[0] == "Ranking by max AP on pets"
    assert lines[1].split() == ["rank", "run", "status", "score", "step", "optimizer", RATE]
    assert lines[2].split() == ["1", "runs/b", "completed", "0.7000", "100", "adam", "0.01"]
    assert "Best: runs/b, AP 0.7000 at step 50." in lines
    why = f"0.2000 higher than runs/c, with optimizer=adam (not sgd), {RATE}=0.01 (not 0.001)."
    assert f"It scores {why}" in lines


def test_settings_that_do_not_fit_the_terminal_wrap_below_their_row(cli, three_runs, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")
    lines = cli("runs").out.splitlines()
    assert (lines[2].split()[-1], lines[3].strip()) == ("adam", f"{RATE}=0.01")


def test_a_single_run_still_shows_the_settings_that_differ(cli, three_runs):
    assert column(cli, RATE, "--top", "1") == {"b": 0.01}


def test_a_goal_of_min_puts_the_lowest_first_and_ties_share_a_rank(cli):
    for name, score in {"a": 0.9, "b": 0.0, "c": 0.0, "d": -1.0}.items():
        make_run(f"runs/{name}", score, metric="loss", goal="min")
    assert list(column(cli, "rank").items()) == [("d", 1), ("b", 2), ("c", 2), ("a", 4)]


@pytest.mark.parametrize("status", ["failed", "diverged", "pruned", "stopped", "running"])
def test_only_a_completed_run_can_be_the_best(cli, status):
    make_run("runs/broken", 0.9, status=status)
    assert "none is the best" in cli("runs").out
    make_run("runs/whole", 0.1)
    assert list(column(cli, "rank").items()) == [("whole", 1), ("broken", None)]


@pytest.mark.parametrize(
    "other",
    [
        {"metric": "AP50"},
        {"data": "cars"},
        {"settings": {"data.holdout": 0.5}},
        {"settings": {"data.holdout_seed": 1}},
    ],
)
def test_scores_of_other_metrics_or_data_are_ranked_apart(cli, other):
    make_run("runs/a", 0.3)
    make_run("runs/b", 0.9, **other)
    assert column(cli, "rank", "--top", "1") == {"a": 1, "b": 1}
    output = cli("runs")
    assert output.out.count("Best: ") == 2
    assert "2 rankings" in output.err
    mixed = cli("runs", "--sort", "AP").out
    assert "ranking" in mixed.splitlines()[0]
    assert "Best: " not in mixed


def test_a_run_is_live_only_while_its_lock_is_held(cli):
    folder = make_run("runs/a", status="running")
    with lock.hold_lock(folder.path):
        assert column(cli, "status") == {"a": "running"}
        storage.remove(folder.path / "result.json")  # A run that has just started has none.
        assert column(cli, "status") == {"a": "running"}
        folder.write_result(result_with(0.5, "running"))
    assert column(cli, "status") == {"a": "dead"}
    assert "muster resume runs/a" in cli("runs").out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", None),
        ("result.json", b'{"format": 1, "sta'),
        ("result.json", b'{"format": 2}'),
        ("result.json", json.dumps({"format": 1, **result_with("high")}).encode()),
        ("result.json", json.dumps({"format": 1, **result_with(0.9, goal="up")}).encode()),
        ("environment.json", b"[]"),
        ("environment.json", b'{"format": 1, "started": "2026", "data": 3}'),
        ("config.yaml", None),
        ("config.yaml", b""),
        ("config.yaml", b"\xff\xfe"),
        ("config.yaml", b"task:\n  name: [\n"),
    ],
)
def test_a_damaged_folder_is_flagged_and_the_rest_are_listed(cli, name, content):
    make_run("runs/good", 0.1)
    make_run("runs/bad", 0.9)
    Path("runs/bad", name).unlink()
    if content is not None:
        Path("runs/bad", name).write_bytes(content)
    runs = list_json(cli)
    assert (runs["good"]["rank"], runs["bad"]["rank"]) == (1, None)
    assert runs["bad"]["status"] == "damaged"
    assert f"runs/bad/{name}" in cli("runs").out
    assert "damaged" in cli("report").out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--where", "optimizer=sgd"], "c"),
        (["--where", "optimizer.name!=sgd"], "ba"),
        (["--where", f"{RATE}=1e-2,1e-3"], "bc"),
        (["--where", "score >= 0.5", "--where", "optimizer=ad*"], "b"),
        (["--where", "AP<0.5"], "a"),
        (["--where", "rank<=2"], "bc"),
        (["--where", "started>2026-02"], "b"),
        (["--where", "optimizer.momentum=null"], "ba"),
        (["--where", "task.scale_jitter=[0.8,1.25]"], "bca"),
        (["--where", "status=failed"], ""),
        (["--reverse"], "acb"),
        (["--sort", RATE], "cba"),
        (["--sort", RATE, "--reverse", "--top", "2"], "ab"),
        (["--sort", "optimizer.momentum", "--reverse"], "cba"),
    ],
)
def test_filters_and_orders(cli, three_runs, flags, expected):
    assert "".join(list_json(cli, *flags)) == expected


def test_show_adds_columns(cli, three_runs):
    assert "model.channels" not in list_json(cli)["a"]
    assert column(cli, "model.channels", "--show", "seed,model.*")["a"] == 48
    assert "best.AP" in cli("runs", "--show", "AP").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nowhere"], "nowhere: there is no such folder"),
        (["optimizer=adam"], "--where 'optimizer=adam'"),
        (["ram://nowhere"], "ram://nowhere: there is no such folder"),
        (["ram://"], "name a bucket"),
        (["--where", "score"], "expected a column"),
        (["--where", "optimiser=adam"], "Did you mean optimizer?"),
        (["--where", "seed==0"], "write one ="),
        (["--where", "score>high"], "'high' is not a number"),
        (["--where", "tags>a"], "no order"),
        (["--where", "status=complete"], "Did you mean completed?"),
        (["--sort", "scor"], "Did you mean score?"),
        (["--show", "nothing.*"], "no run has a column"),
        (["--top", "0"], "--top 0"),
        (["--tag", "good"], "--where 'tags=good'"),
        (["runs", "--tag", "a,b"], "no comma"),
        (["runs", "--tag", "a", "--untag", "a"], "both name"),
        (["--where", "seed=1", "--tag", "a"], "No tag has changed"),
    ],
)
def test_mistakes_are_explained(cli, three_runs, flags, message):
    assert message in cli("runs", *flags, status=2).err
    assert not list(Path("runs").rglob("tags.json"))


def test_tags_are_kept_found_and_removed(cli, three_runs):
    cli("runs", "--top", "2", "--tag", "paper", "--tag", "v2")
    cli("runs", "runs/c", "--untag", "v2")
    assert column(cli, "tags") == {"a": [], "b": ["paper", "v2"], "c": ["paper"]}
    assert list(list_json(cli, "--where", "tags=paper", "--where", "tags!=v2")) == ["c"]
    assert "none of these runs has" in cli("runs", "--untag", "typo").err


def test_damaged_tags_affect_neither_the_rank_nor_other_runs(cli, three_runs):
    Path("runs/b/tags.json").write_text("{")
    assert "runs/b/tags.json" in cli("runs", "runs", "--tag", "x", status=2).err
    assert column(cli, "tags") == {"a": ["x"], "b": [], "c": ["x"]}
    assert list_json(cli)["b"]["rank"] == 1


def test_formulas_stay_text_in_csv_and_numbers_stay_numbers(cli):
    make_run("runs/a", -2.0, {"data.path": "@SUM(A1)"}, metric="=1+1")
    cli("runs", "runs/a", "--tag", "=1+1")
    (row,) = csv.DictReader(io.StringIO(cli("runs", "--format=csv", "--show=data.path").out))
    assert (row["tags"], row["metric"], row["data.path"]) == ("'=1+1", "'=1+1", "'@SUM(A1)")
    assert row["score"] == row["metrics.=1+1"] == "-2.0"
    assert column(cli, "tags", "--where", "tags==1+1") == {"a": ["=1+1"]}


def test_json_stays_strict_when_a_setting_is_infinite(cli):
    make_run("runs/a", settings={"trainer.clip_norm": float("inf")})
    assert column(cli, "trainer.clip_norm", "--show", "trainer.*") == {"a": "Infinity"}


def test_control_characters_in_a_name_are_escaped(cli):
    make_run("runs/a\x1b[2J\nb")
    out = cli("runs").out
    assert "\x1b" not in out
    assert r"runs/a\x1b[2J\nb" in out


def test_an_error_that_names_a_latin_1_file_does_not_damage_the_run(cli):
    make_run("runs/a", status="failed", error="caf\udce9.jpg", metrics={"AP/caf\udce9": 0.5})
    assert (column(cli, "status"), column(cli, "error")) == (
        {"a": "failed"},
        {"a": "caf\udce9.jpg"},
    )


def test_a_sweep_adds_its_trials_with_their_causes(cli):
    trials = [
        trial(0, {RATE: 0.1}, scores=[0.4]),
        trial(1, {RATE: 0.2}, "pruned", [0.9]),
        trial(2, {RATE: 0.3}, "failed", error="no such backbone"),
        trial(3, {RATE: 0.4}, "failed", error="killed by SIGKILL"),
        trial(4, {RATE: 0.5}, "running"),
        trial(5, {RATE: 0.6}, "pending"),
    ]
    make_sweep("sweeps/s", trials, status="running")
    make_run("sweeps/s/003", 0.95, {RATE: 0.4}, status="running")
    runs = list_json(cli)
    assert {name: (run["status"], run["rank"], run["error"]) for name, run in runs.items()} == {
        "000": ("completed", 1, None),
        "001": ("pruned", None, None),
        "002": ("failed", None, "no such backbone"),
        "003": ("failed", None, "killed by SIGKILL"),
        "004": ("dead", None, None),
        "005": ("pending", None, None),
    }
    assert (runs["002"][RATE], runs["000"]["sweep"]) == (0.3, "sweeps/s")
    assert column(cli, "status", "sweeps/s/003") == {"003": "failed"}
    assert list_json(cli, "sweeps/s/003", "sweeps").keys() == runs.keys()
    with lock.hold_lock(Path("sweeps/s")):
        assert column(cli, "status")["004"] == "running"
    cli("runs", "sweeps", "--tag", "x")
    assert not Path("sweeps/s/005").exists()


@pytest.mark.parametrize("content", ["{", '{"format": 1, "status": "running", "trials": 3}'])
def test_a_damaged_sweep_file_hides_no_trial(cli, content):
    make_sweep("sweeps/s", [trial(0, {RATE: 0.1}, scores=[0.4])])
    Path("sweeps/s/sweep.json").write_text(content)
    assert column(cli, "status") == {"000": "completed", "s": "damaged"}


def test_each_run_is_found_once_and_other_folders_are_ignored(cli):
    make_run("runs/deep/down/a")
    Path("runs/deep/loop").symlink_to(Path("runs").absolute())
    Path("runs/broken").symlink_to("nowhere")
    Path("runs/notes.txt").write_text("")
    Path("conf").mkdir()
    shutil.copy("runs/deep/down/a/config.yaml", "conf")
    assert list(list_json(cli, ".", "runs/deep/")) == ["a"]


def test_finding_no_runs_is_not_an_error(cli):
    assert "There are no runs in runs or sweeps" in cli("runs").err
    assert list_json(cli) == {}
    assert cli("runs", "--format=csv").out.startswith("run,status,")
    assert muster.list_runs().empty


def test_list_runs_gives_every_column(cli, three_runs):
    make_run("more/d", None, status="failed")
    table = muster.list_runs("runs", Path("more"))
    assert list(table["run"]) == ["runs/b", "runs/c", "runs/a", "more/d"]
    assert list(table["rank"].dropna()) == [1, 2, 3]
    assert table["metrics.AP"].mean() == pytest.approx(0.5)
    assert set(table["model.channels"]) == {48}
    assert table["started"][0].month == 3
    table["task.scale_jitter"][0].clear()
    assert muster.list_runs()["task.scale_jitter"][0] == [0.8, 1.25]
    with pytest.raises(muster.ConfigError, match="each path as one argument"):
        muster.list_runs(["runs"])


def test_listing_and_reporting_load_neither_tensorflow_nor_pandas(cli, three_runs):
    script = (
        "import sys; from muster.cli.main import dispatch;"
        "dispatch(['runs']); dispatch(['report']);"
        "print('loaded', {'tensorflow', 'pandas', 'mlflow'} & sys.modules.keys())"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert "Best: runs/b" in out
    assert out.endswith("loaded set()\n")
