"""Chooses the folder of a sweep with `reuse=true`."""

from __future__ import annotations

import logging
import select
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from muster.contracts import ConfigError, DataError
from muster.registry import plugins
from muster.runs import superseded
from muster.runs.folder import SWEEP_FILE
from muster.sweep import run
from muster.sweep.plan import SweepPlan
from muster.sweep.pool import Worker, WorkerResources
from muster.sweep.state import SweepState

log = logging.getLogger("muster")


def find_same_sweep(plan: SweepPlan, sweep_dir: Path | None) -> Path | None:
    """Returns an earlier sweep that the plan can continue. Any other in `sweep_dir` is renamed."""
    earlier = sorted(Path("sweeps").absolute().glob("*"), reverse=True)
    for path in [sweep_dir] if sweep_dir else earlier:
        with suppress(DataError):
            state = SweepState.load(path)
            if not run.list_changes(plan, state) and _is_up_to_date(plan, state):
                log.info("Reusing %s, which has the same config, code, data and parents.", path)
                return path
    if sweep_dir and (sweep_dir / SWEEP_FILE).exists():
        superseded.rename(sweep_dir)
    return None


def _is_up_to_date(plan: SweepPlan, state: SweepState) -> bool:
    """A worker computes the trials' keys, since reading a user's data may claim the GPUs."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Worker(WorkerResources(), Path(scratch, "log"), plan.search)) as worker,
    ):
        for trial in state.trials:
            if not (folder := state.path / trial.folder).joinpath("result.json").exists():
                if trial.status == "completed":
                    return False
                continue
            config = plan.compose(trial.overrides).run
            worker.start(
                {
                    "config": config.to_dict(),
                    "named_runs": config.named_runs,
                    "origin": {"plugins": plugins.in_use()},
                    "fresh": False,
                    "check": str(folder),
                }
            )
            while (reply := worker.poll()) is None:
                select.select([worker], [], [], 0.2)
            if reply["error"]:
                raise ConfigError(reply["error"])
            if not reply.get("is_up_to_date"):
                return False
    return True
