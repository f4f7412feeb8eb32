"""Planning, sampling and ranking a sweep's trials, without running any."""

import os
from pathlib import Path

import pytest
import yaml
from support import command

from muster import ConfigError
from muster.config.compose import Composer
from muster.sweep import pool
from muster.sweep.plan import SweepPlan
from muster.sweep.ranking import rank_configs
from muster.sweep.state import SweepState
from muster.sweep.study import SweepStudy


def make_plan(*lines, config_dir=None):
    return SweepPlan.build(Composer(config_dir), ["task=toy", *lines])


@pytest.mark.parametrize(
    ("lines", "points"),
    [
        ("optimizer=adam,sgd seed=1,2", [("adam", 1), ("adam", 2), ("sgd", 1), ("sgd", 2)]),
        ("seed=range(0,6,2)", [(0,), (2,), (4,)]),
        ("seed=sort(3,1,2,reverse=true)", [(3,), (2,), (1,)]),
        ("optimizer=glob(adam*,exclude=*_ppo)", [("adam",), ("adamw",)]),
        ("trainer.freeze='^(a|b),',null", [("^(a|b),",), (None,)]),
        ("trainer.lr_scale={a:1},{b:2}", [({"a": 1},), ({"b": 2},)]),
        (
            "optimizer=adam,sgd seed=0,1 trainer.l2=0.1,0.2 search.paired=[optimizer,trainer.l2]",
            [("adam", 0.1, 0), ("adam", 0.1, 1), ("sgd", 0.2, 0), ("sgd", 0.2, 1)],
        ),
    ],
)
def test_grids(lines, points):
    plan = make_plan(*lines.split())
    assert [tuple(point.values()) for point in plan.points] == points
    for point in plan.points:
        config = plan.compose(plan.space.overrides_for(point)).config
        for key, value in point.items():
            group, _, name = key.partition(".")
            actual = config[group][name] if name else config[group]
            assert actual == value or actual["name"] == value


def test_a_recipe_can_hold_a_sweep():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/rates.yaml").write_text(
        "# @package _global_\nhydra: {sweeper: {params: {seed: '1,2', trainer.l2: '0.1,0.2'}}}"
    )
    plan = make_plan("experiment=rates", "seed=7", config_dir="mine")
    assert plan.points == [{"trainer.l2": 0.1}, {"trainer.l2": 0.2}]
    assert plan.first.config["seed"] == 7


RATE = "optimizer.learning_rate=interval(0.1,1)"
MISTAKES = {
    "-m optimizer=sgd,adam optimizer.momentum=0.5": "In the trial: optimizer=adam",
    "-m trainer.steps=5,4,-1": "trainer.steps=-1: out of range",
    "-m optimizer=adam,sdg": "Did you mean optimizer=sgd?",
    f"-m {RATE}": "a grid cannot cover an interval",
    "-m seed=range(200) trainer.steps=range(1,200)": "the limit is 10,000",
    "-m seed=1,2 trainer.l2=1,2,3 search.paired=[seed,trainer.l2]": "trainer.l2 has 3 values",
    "-m trainer.freeze=choice(a,b": "Hydra cannot read this",
    "-m seed=1,2 run_dir=x": "Use sweep_dir",
    "-m search.workers=1,2": "cannot be swept",
    "-m seed=1,2 search.prune=median": "search=tpe",
    "-m seed=1,2 sweep_dir=ram://x": "local or mounted folder",
    "-m seed=1,2 hydra/launcher=joblib search.workers=2": "the launcher decides",
    "-m seed=1,2 hydra/sweeper=optuna": "Use search=",
    "search=tpe": "nothing to search",
    "search=tpe optimizer.beta_1=interval(0.5,1)": "beta_1=1.0: out of range",
    "search=tpe trainer.steps=interval(1.5,9)": "int(interval(a,b))",
    "search=tpe trainer.l2=tag(log,interval(0,1))": "on a log scale be above 0",
    f"search=tpe {RATE} search.prune_after=3": "this needs search.prune",
    f"search=tpe {RATE} search.storage_env=DB": "needs both",
    f"search=tpe {RATE} search.storage_env=UNSET search.study=s": "that variable is not set",
    f"search=multi_objective {RATE}": "two or more",
    f"search=multi_objective {RATE} search.objectives={{AP:max,ap50:max}}": "Did you mean AP50?",
    f"search=multi_objective {RATE} search.objectives={{AP:max,loss:min}} search.prune=median": (
        "cannot prune with several objectives"
    ),
    "search.workers=2": "search.workers is for sweeps: add --multirun",
    "sweep_dir=x": "sweep_dir is for sweeps",
    "hydra/launcher=joblib": "hydra/launcher is for sweeps",
}


@pytest.mark.parametrize("argv", MISTAKES)
def test_a_mistake_stops_the_sweep_before_any_trial(argv, capsys):
    assert command(*argv.split()) == 2
    assert MISTAKES[argv] in capsys.readouterr().err
    assert not [path for path in Path().rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+nodriver://me:hunter2@127.0.0.1:1/db",
        "//me:hunter2@127.0.0.1/db",
        "sqlite://me:hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/db",
    ],
)
def test_a_bad_database_url_never_shows_its_password(url, capsys, monkeypatch):
    monkeypatch.setenv("DB", url)
    assert command("search=tpe", RATE, "search.storage_env=DB", "search.study=s") == 2
    assert command("search=tpe", RATE, f"search.storage_env={url}", "search.study=s") == 2
    shown = capsys.readouterr()
    assert "Cannot use the database in $DB" in shown.err
    assert "hunter2" not in shown.out + shown.err


def test_the_slurm_preset_requeues():
    launcher = make_plan("seed=0,1", "hydra/launcher=slurm").first.hydra.hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert launcher.max_num_timeout > 0


def make_state(plan, name="sweep"):
    Path(name).mkdir(exist_ok=True)
    header = {"id": name, "search": plan.first.sweep.search.to_dict()}
    header["objectives"] = [{"metric": metric, "goal": goal} for metric, goal in plan.objectives]
    return SweepState(Path(name).absolute(), header)


def finish_trial(trial, *scores, status="completed"):
    trial.status, trial.metric, trial.score = status, "loss", scores[0]
    trial.scores = list(scores) if status == "completed" else None


def test_ranking_averages_over_seeds_and_never_picks_a_broken_trial():
    state = make_state(make_plan("seed=0,1"))
    for size, seed, score in [(1, 0, 0.1), (1, 1, 0.9), (2, 0, 0.3), (2, 1, 0.4), (3, 0, 0.6)]:
        finish_trial(state.add([], {"size": size, "seed": seed}), score)
    for status in ("diverged", "failed", "pruned"):
        finish_trial(trial := state.add([], {"size": 3, "seed": 9}), 0.0, status=status)
        trial.step = 1
    ranks = rank_configs(state.trials, state.goals)
    assert [(rank.params["size"], rank.planned) for rank in ranks] == [(2, 2), (1, 2), (3, 4)]
    assert (ranks[1].means, ranks[1].list_scores()) == ([0.5], [0.1, 0.9])
    assert state.best().number == 0


def test_the_pareto_front():
    objectives = "search.objectives={mae:max,parameters:min}"
    state = make_state(make_plan("search=multi_objective", RATE, objectives))
    for scores in [(0.9, 100), (0.8, 50), (0.7, 60), (0.9, 120), (0.8, 50), (0.1, 10)]:
        finish_trial(trial := state.add([], {}), *scores)
        trial.study_number = trial.number
    assert [trial.number for trial in state.pareto_front()] == [0, 1, 4, 5]


def simulate_trials(plan, state, count):
    study = SweepStudy(plan.search, plan.space, state)
    study.synchronize()
    for _ in range(count):
        trial = study.ask()
        finish_trial(trial, abs(trial.params["optimizer.learning_rate"] - 0.01))
        study.tell(trial)
    return study


def test_tpe_resumes_with_its_history_and_converges():
    plan = make_plan(
        "search=tpe",
        "optimizer.learning_rate=tag(log,interval(1e-5,10))",
        "model.width=int(interval(2,9))",
        "seed=range(0,9,4)",
        "optimizer=shuffle(adam,sgd)",
    )
    whole, resumed = make_state(plan, "whole"), make_state(plan, "broken ? %20")
    simulate_trials(plan, whole, 30)
    for count in (3, 12, 15):
        simulate_trials(plan, resumed, count)
    assert [trial.params for trial in resumed.trials] == [trial.params for trial in whole.trials]
    assert Path("broken ? %20/study.sqlite3").exists()
    near = [1e-3 < trial.params["optimizer.learning_rate"] < 1e-1 for trial in whole.trials]
    assert sum(near[10:]) > 10  # A third of the range would get 7 of 20.
    assert {trial.params["seed"] for trial in whole.trials} == {0, 4, 8}
    assert all(type(trial.params["model.width"]) is int for trial in whole.trials)


def test_machines_share_a_study_and_its_budget(monkeypatch):
    monkeypatch.setenv("DB", f"sqlite:///{Path.cwd()}/shared.db")
    shared = ["search=random", "search.storage_env=DB", "search.study=s", "search.trials=5"]
    plan = make_plan(*shared, RATE)
    first, second = make_state(plan, "first"), make_state(plan, "second")
    study = simulate_trials(plan, first, 2)
    failed = study.ask()
    finish_trial(failed, None, status="failed")
    study.tell(failed)
    study.reopen(failed)  # A second try takes nothing from the budget.
    assert simulate_trials(plan, second, 1).has_budget()
    assert not simulate_trials(plan, second, 1).has_budget()
    assert not study.has_budget()
    assert len({str(trial.params) for trial in first.trials + second.trials}) == 5
    assert command("task=toy", *shared, "optimizer.learning_rate=interval(1,2)") == 2


def test_workers_divide_cores_and_gpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 5}, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    assert pool.divide_resources(1) == [pool.WorkerResources()]
    assert pool.divide_resources(2) == [
        pool.WorkerResources([2, 3], ["6"]),
        pool.WorkerResources([4, 5], ["7"]),
    ]
    assert [resources.gpus for resources in pool.divide_resources(4)] == [
        ["6"],
        ["7"],
        ["6"],
        ["7"],
    ]


def test_cfg_shows_a_trial_with_the_settings_of_its_sweep(capsys):
    assert command("task=detection", "search=tpe", "search.trials=3", "--cfg", "job") == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["search"]["trials"], shown["task"]["name"]) == (3, "detection")
    assert command("hydra/launcher=slurm", "--cfg", "job") == 0
    assert command("-m", "seed=1,2", "--cfg", "job") == 2
    assert "Drop --multirun" in capsys.readouterr().err


def test_cfg_shows_the_sweep_settings_of_a_recipe(capsys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/wide.yaml").write_text("# @package _global_\nsweep_dir: elsewhere\n")
    assert command("-cd", "mine", "experiment=wide", "--cfg", "job") == 0
    assert yaml.safe_load(capsys.readouterr().out)["sweep_dir"].endswith("elsewhere")
    assert command("-cd", "mine", "--cfg", "job") == 0
    assert "sweep_dir" not in yaml.safe_load(capsys.readouterr().out)


def test_a_large_grid_checks_only_its_extremes_in_advance():
    lines = ["task=toy", "seed=range(500)", "optimizer=adam,sgd"]
    plan = SweepPlan.build(Composer(), [*lines, "model.width=4,8,16"])
    assert (len(plan.points), len(plan.validated)) == (3000, 4)
    with pytest.raises(ConfigError, match=r"optimizer\.learning_rate=-1"):
        SweepPlan.build(Composer(), [*lines, "optimizer.learning_rate=0.1,-1.0,0.2"])
