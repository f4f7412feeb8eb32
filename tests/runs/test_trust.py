"""A run folder from elsewhere imports only what the user names."""

import hmac
import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import command, read_json, train_toy

import muster
from muster.api.functions import load
from muster.cli.commands import sweep
from muster.registry import plugins
from muster.runs import trust
from muster.sweep import run as sweep_run

MARKER = Path("imported")


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A plug-in that creates MARKER when it is imported."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "mine"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "marking.py").write_text(f"open({str(tmp_path / MARKER)!r}, 'w').close()")
    yield path
    unload_plugin()


def unload_plugin():
    """Unloads the plug-in, as if a new process had started."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).endswith("marking.py"):
            del sys.modules[name]
    plugins._requested.clear()
    MARKER.unlink(missing_ok=True)


def edit(path, **values):
    Path(path).write_text(json.dumps(read_json(path) | values))


def try_load(run):
    with suppress(muster.ConfigError):
        load(run)


COMMANDS = {
    "resume": lambda run: command("resume", run, "trainer.no_such_key=1"),
    "evaluate": lambda run: command("evaluate", run, "trainer.no_such_key=1"),
    "predict": lambda run: command("predict", run, "."),
    "export": lambda run: command("export", run, "trainer.no_such_key=1"),
    "repeat": lambda run: command("--config-path", run, "--cfg", "job"),
    "load": try_load,
}


def test_every_command_imports_recorded_plugins_only_if_signed(
    plugin, tmp_path, monkeypatch, capsys
):
    train_toy("--plugin", str(plugin), "trainer.steps=1", "run_dir=first")
    Path("first").rename("run")
    assert Path("mine/muster/key").stat().st_mode & 0o077 == 0
    for home, trusted in (("mine", True), ("theirs", False)):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / home))
        for name, open_run in COMMANDS.items():
            unload_plugin()
            capsys.readouterr()
            open_run("run")
            message = (
                f"Importing the recorded plug-in {plugin}" if trusted else f"add: --plugin {plugin}"
            )
            assert message in capsys.readouterr().err and MARKER.exists() == trusted, (home, name)

    # A resume signs the plug-in only if the user names it.
    assert command("resume", "run", "trainer.steps=2") == 0
    COMMANDS["evaluate"]("run")
    assert not MARKER.exists()
    assert command("resume", "run", "trainer.steps=3", "--plugin", plugin) == 0
    unload_plugin()
    COMMANDS["evaluate"]("run")
    assert MARKER.exists()


def test_the_key_is_found_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".local/state/muster").mkdir(parents=True)
    Path(".local/state/muster/key").write_bytes(b"key")
    seal = hmac.new(b"key", b'[["mine.py"]]', "sha256").hexdigest()
    assert trust.is_signed({"plugins": ["mine.py"], "seal": seal})


def test_an_edited_list_is_not_imported(plugin):
    train_toy("trainer.steps=1", "run_dir=run")
    edit("run/environment.json", plugins=[str(plugin)])
    assert command("evaluate", "run") == 0 and not MARKER.exists()
    assert command("evaluate", "run", "--plugin", plugin) == 0 and MARKER.exists()


def test_an_unsigned_sweep_gets_neither_plugins_nor_hydra_settings(
    plugin, tmp_path, monkeypatch, capsys
):
    def record_only(plan, path, origin, force=False):
        path.mkdir(exist_ok=True)
        (state := sweep_run.load_or_create_state(plan, path, origin)).save()
        state.status = "completed"
        return state, 0

    monkeypatch.setattr(sweep, "_run", record_only)
    argv = ["-m", "--plugin", plugin, "task=toy", "seed=0,1"]
    assert command(*argv, "sweep_dir=plain") == 0
    assert command(*argv, "sweep_dir=launched", "hydra/launcher=joblib") == 0
    for _ in range(2):  # A resume signs it again.
        unload_plugin()
        assert command("resume", "launched") == 0 and MARKER.exists()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
    unload_plugin()
    assert command("resume", "plain") == 0
    assert command("resume", "launched") == 2 and not MARKER.exists()
    advice = capsys.readouterr().err.splitlines()[-1]
    assert command(*shlex.split(advice)[1:]) == 0
    assert command("resume", "launched") == 0
