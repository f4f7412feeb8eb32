"""Composing and validating a config."""

import os
import re
import subprocess
import sys
import textwrap
from itertools import zip_longest
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, command

import muster
from muster.config import overrides
from muster.config.compose import Composer
from muster.contracts import ConfigError
from muster.registry import entries


def compose(*lines, config_dir=None):
    return Composer(config_dir).compose(lines).config


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


# Validation reports all of these together.
INVALID_SETTINGS = {
    "optimzer=adam": "optimzer=adam: there is no such key. Did you mean optimizer?",
    "trainer.stpes=3": "Did you mean trainer.steps?",
    "traner.steps=3": "Did you mean trainer.steps?",
    "batch_size=3": "Did you mean trainer.batch_size?",
    "trainer.seed=3": "Did you mean seed?",
    "optimizer.lr=1": "Did you mean optimizer.learning_rate?",
    "+optimizer.typo=1": "adam has no parameter 'typo'",
    "optimizer.momentum=0.9": "optimizer=sgd",
    "trainer.steps=many": "trainer.steps=many: expected a whole number (at least 0)",
    "optimizer.beta_1=1": "out of range: expected a number (at least 0, below 1)",
    "optimizer.learning_rate=nan": "expected a number",
    "precision=flaot16": "Did you mean float16?",
    "trainer.eager=ture": "Did you mean true?",
    "model.backbone=resnet19": "Did you mean resnet18?",
    "model.anchor_ratios=[]": "too short",
    "model.pretrained=weights/r18.safetensors": "there is no file",
    "task.scale_jitter=[1]": "expected [a number (above 0), a number (above 0)]",
    "trainer.freeze=(": "not a regular expression",
    "data.path=nowhere": "data.path=nowhere: there is no file or folder",
    "strategy.partition=[1,2,1,1]": "For partition, use strategy=tpu",
}
MISTAKES = {
    "optimizer=adma": "Did you mean optimizer=adam?",
    "model=retinanet_r19": "Did you mean model=retinanet_r18?",
    "experiment=retina_coco": "Did you mean experiment=retinanet_coco?",
    "optimizer.name=sgd": "choose an entry with optimizer=NAME",
    "trainer.steps=1.5": "expected a whole number",
    "trainer.steps=true": "expected a whole number",
    "trainer.steps=-1": "trainer.steps=-1: out of range",
    "trainer.steps=null": "set trainer.steps or trainer.epochs",
    "task.positive_iou=0.3": "below task.negative_iou",
    "data=coco": "data.path is required",
    "trainer.steps=1 trainer.epochs=1": "both set",
    "trainer.ema_decay=0.5": "this needs trainer.average=ema",
    "trainer.loss_scale=8": "only precision=float16",
    "trainer.eager=true trainer.xla=true": "not compiled",
    "optimizer=adam,sgd": "add --multirun",
    "seed=${nowhere}": "seed: Interpolation key 'nowhere' not found",
    "model.anchor_ratios=[1,": "quote it twice",
    "hydra.run.dir=x": "Use run_dir",
    "task=detection adam": "adam: expected key=value",
    "lsit": "Did you mean list?",
    "--plugn x.py": "Did you mean --plugin?",
    "--plugin nothing.py": "there is no file",
    "--plugin no_such_module": "no such module",
    "--config-dir nowhere": "there is no folder",
    "list optimiser": "Did you mean optimizer?",
    "list optimizer adma": "Did you mean adam?",
    "resume nowhere": "not a run folder",
}


def test_invalid_settings_exit_2_and_each_gets_its_fix(capsys):
    assert command(*INVALID_SETTINGS) == 2
    errors = re.split(r"\n(?=\S)", capsys.readouterr().err.removeprefix("error: ").strip())
    by_key = {error.partition("=")[0]: error for error in errors}
    assert len(errors) == len(INVALID_SETTINGS)
    for override, message in INVALID_SETTINGS.items():
        assert message in by_key[override.lstrip("+").partition("=")[0]]
    assert not os.listdir()


@pytest.mark.parametrize("argv", MISTAKES)
def test_a_mistake_exits_2_and_suggests_the_fix(argv, capsys):
    assert command(*argv.split()) == 2
    assert MISTAKES[argv] in capsys.readouterr().err
    assert not os.listdir()


def test_mistakes_and_listings_never_load_tensorflow_and_print_on_an_ascii_terminal():
    write("mine/model/x.yaml", "# \u732b\ndefaults: [retinanet]")
    script = f"""
import sys, muster
for argv in ["trainer.stpes=3", "data.path=nowhere", "data.path=.", "list", "list optimizer adam",
             "--help", "--cfg job model=retinanet_r18", "list model --config-dir mine",
             "--plugin {ROOT / "examples/own_components.py"} list task curve_fit"]:
    try:
        muster.main(argv.split())
    except SystemExit as stopped:
        print("status", stopped.code)
sys.exit("tensorflow" in sys.modules)
"""
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^status (\d+)$", done.stdout, re.MULTILINE) == ["2"] * 3 + ["0"] * 6
    assert done.stderr.count("error: ") == 3
    assert "task.loss=log_cosh" in done.stdout
    assert "\\u732b" in done.stdout


@pytest.mark.parametrize(
    "name", ["my data", "a=b", "a,b", "[x] (1)", "données 数据", "it's", "007", "a\\"]
)
def test_awkward_paths_need_no_quotes_and_are_made_absolute(name):
    Path(name).mkdir()
    config = compose(f"data.path={name}", f"run_dir={name}")
    assert config["data"]["path"] == config["run_dir"] == str(Path.cwd() / name)


def test_a_missing_path_gets_a_spelling_suggestion():
    Path("photos").mkdir()
    with pytest.raises(muster.ConfigError, match=f"Did you mean {Path.cwd()}/photos"):
        compose("data.path=potos/train")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text(st.characters(min_codepoint=32, max_codepoint=0x2FF), min_size=1))
def test_formatted_text_parses_to_the_same_text(text):
    assert overrides.parse_override(f"key={overrides.quote_value(text)}").value() == text


def test_every_option_composes():
    composer = Composer()

    def overrides_for(group):
        registered = entries.of_kind(group) if group != "experiment" else ()
        names = (name for name in (*composer.presets(group), *registered) if name != "garden")
        return [f"{group}={name}" for name in names]  # Those need an experiment, in their tests.

    # Options that do not affect one another share a composition. Some models set other groups.
    plain_models = [
        f"model={name}"
        for name, entry in entries.of_kind("model").items()
        if not entry.defaults.keys() & entries.GROUPS and name != "garden"
    ]
    independent = map(overrides_for, ("data", "optimizer", "schedule", "strategy"))
    commands = [list(filter(None, lines)) for lines in zip_longest(plain_models, *independent)]
    for group in ("task", "model", "trainer", "experiment"):
        commands += [[line] for line in overrides_for(group) if line not in plain_models]
    for lines in commands:
        try:
            choices = composer.compose(lines).choices
        except muster.ConfigError as error:
            needed = "task=multitask" if lines[0].startswith("trainer=") else "data.path=."
            assert needed.strip("=.") in str(error)
            choices = composer.compose([*lines, needed]).choices
        assert set(lines) <= {f"{group}={name}" for group, name in choices.items()}


def test_every_entry_and_setting_is_described():
    for group in entries.GROUPS:
        for entry in entries.of_kind(group).values():
            if entry.target.__module__.startswith("muster."):
                assert entry.summary, entry.name
                assert all(param.description for param in entry.params.values()), entry.name


def test_signature_task_preset_recipe_and_command_line_rise_in_precedence():
    write(
        "mine/trainer/long.yaml",
        "defaults: [standard, _self_]\nsteps: 5000\nbatch_size: 4\nl2: 0.1",
    )
    write(
        "mine/experiment/best.yaml",
        """\
        # @package _global_
        defaults:
          - override /trainer: long
          - override /model: retinanet_r18
        trainer: {batch_size: 2, l2: 0.2, log_every: "${trainer.batch_size}"}
        """,
    )
    trainer = compose("experiment=best", "trainer.l2=0.3", config_dir="mine")["trainer"]
    names = ("accumulate", "clip_norm", "steps", "batch_size", "l2", "log_every")
    assert [trainer[name] for name in names] == [1, 10.0, 5000, 2, 0.3, 2]
    config = compose("+experiment=best", "trainer.epochs=3", "model=retinanet", config_dir="mine")
    assert (config["trainer"]["steps"], config["trainer"]["epochs"]) == (None, 3)
    assert config["model"]["pretrained"] is None
    schedule = compose("schedule.warmup_epochs=1")["schedule"]
    assert (schedule["warmup_steps"], schedule["warmup_epochs"]) == (None, 1)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("model/x", "defaults: [retinanet, _self_]\nchanels: 3", "Did you mean model.channels"),
        ("model/x", "defaults: [retinant, _self_]", "Did you mean retinanet"),
        ("model/x", "channels: 3", "names the entry that it extends"),
        ("model/x", "channels: [3", r"(?s)x\.yaml.*line 1"),
        ("model/retinanet_r18", "channels: 3", "defined twice"),
        ("optimizer/adam", "beta_1: 0.5", "defined twice"),
        ("experiment/x", "# @package _global_\nhydra: {job: {chdir: true}}", "hydra.job.chdir"),
        ("experiment/x", "# @package _global_\noptimizer: sgd", "override /optimizer: sgd"),
        (
            "experiment/x",
            "# @package _global_\ndefaults: [optimizer: sgd]",
            "override /optimizer: sgd",
        ),
        ("experiment/x", "trainer: {steps: 3}", "# @package _global_"),
    ],
)
def test_mistakes_in_users_yaml(file, text, message):
    write(f"mine/{file}.yaml", text)
    with pytest.raises(muster.ConfigError, match=message):
        compose(file.replace("/", "="), config_dir="mine")


def test_cfg_list_and_completion(capsys):
    assert command("--cfg", "job", "optimizer=sgd") == 0
    assert yaml.safe_load(capsys.readouterr().out) == compose("optimizer=sgd")
    assert command("list") == 0
    assert "retinanet_r18" in capsys.readouterr().out
    assert command("list", "optimizer", "adam") == 0
    shown = capsys.readouterr().out
    for text in (
        "learning_rate=0.001",
        "beta_1=0.9",
        entries.find("optimizer", "adam").params["beta_1"].description[:20],
        "standard.py:",
    ):
        assert text in shown


def test_numbers_may_come_as_text(monkeypatch):
    monkeypatch.setenv("STEPS", "1500")
    config = compose("trainer.steps=${oc.env:STEPS}", "optimizer.learning_rate='1e-2'")
    assert (config["trainer"]["steps"], config["optimizer"]["learning_rate"]) == (1500, 0.01)


def test_a_url_with_one_slash_is_not_taken_for_a_local_folder():
    with pytest.raises(ConfigError, match="two slashes: s3://bucket/run"):
        Composer().compose(["run_dir=s3:/bucket/run"])
