"""`muster --multirun`, and `muster resume SWEEP`."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muster.cli import arguments, console, sweep_display
from muster.cli.project import find_project
from muster.config import overrides
from muster.config.compose import Composer
from muster.contracts import ConfigError
from muster.report import reproduce
from muster.runs import trust
from muster.runs.folder import new_run_path
from muster.sweep import reuse, run
from muster.sweep.plan import SweepPlan
from muster.sweep.state import SweepState


def start(composer: Composer, args: argparse.Namespace, argv: list[str]) -> int:
    """Starts a sweep, or resumes the one in `sweep_dir`."""
    return _exit_status(*launch(composer, args, argv))


def launch(composer: Composer, args: argparse.Namespace, argv: list[str]) -> tuple[SweepState, int]:
    """Returns the sweep's final state, and the signal that has stopped it, or 0."""
    plan = SweepPlan.build(composer, args.overrides)
    sweep_dir, task = plan.first.sweep.sweep_dir, plan.first.run.task.name
    if sweep_dir and "://" in sweep_dir:
        raise ConfigError(f"sweep_dir={sweep_dir}: a sweep needs a local or mounted folder.")
    path = Path(sweep_dir) if sweep_dir else new_run_path("sweeps", task)
    if plan.first.run.reuse:
        path = reuse.find_same_sweep(plan, path if sweep_dir else None) or path
    sources = {name: getattr(args, name) for name in ("config_dir", "config_path", "config_name")}
    flags = reproduce.plugin_flags(args.plugin)
    for name, value in sources.items():
        if value:
            flags += [f"--{name.replace('_', '-')}", value]
    origin = arguments.launch_record(argv, overrides=args.overrides, sources=sources, flags=flags)
    return _run(plan, path, origin, force=args.force)


def resume(path: Path, args: argparse.Namespace) -> int:
    """Resumes a sweep, rebuilding its plan in the working directory of its launch."""
    header = SweepState.load(path).header
    _refuse_foreign_code(header, path)
    arguments.load_recorded_plugins(path, header, args.plugin)
    for line in args.overrides:
        if not line.startswith(("search.", "hydra/launcher", "hydra.launcher", "+hydra.launcher")):
            raise ConfigError(f"{line}: a resumed sweep takes only search.* and launcher settings.")
    lines, sources = [*header["overrides"], *args.overrides], dict(header["sources"])
    if args.config_dir and not (
        sources["config_dir"] and args.config_dir == find_project().config_dir
    ):
        sources["config_dir"] = os.path.abspath(args.config_dir)
    working_folder = header["working_folder"]
    with contextlib.chdir(working_folder if os.path.isdir(working_folder) else "."):
        plan = SweepPlan.build(Composer(**sources), lines)
        origin = arguments.launch_record(header["command"], overrides=lines, sources=sources)
        return _exit_status(*_run(plan, path, origin))


def _refuse_foreign_code(header: Mapping[str, Any], path: Path) -> None:
    """Refuses an unsigned sweep with Hydra settings or config folders, which can run any code."""
    risky = [line for line in header["overrides"] if "hydra" in line.partition("=")[0]]
    risky += filter(None, header["sources"].values())
    if risky and not trust.is_signed(header):
        typed = [word for word in header["command"] if not word.startswith("sweep_dir=")]
        typed.append(f"sweep_dir={overrides.quote_value(str(path))}")
        raise ConfigError(
            f"{path} was made elsewhere, and {risky[0]} could run code. If you trust it, resume "
            f"it with its original command:\n  {reproduce.format_command(typed)}"
        )


def _run(
    plan: SweepPlan, path: Path, origin: Mapping[str, Any], *, force: bool = False
) -> tuple[SweepState, int]:
    with console.outliving_readers():
        with contextlib.closing(sweep_display.SweepDisplay()) as display:
            state, signal = run.run_sweep(plan, path, origin, display.show, force=force)
        sweep_display.print_summary(state)
    return state, signal


def _exit_status(state: SweepState, signal: int) -> int:
    if signal:
        return 128 + signal
    return 0 if state.status == "completed" else 1
