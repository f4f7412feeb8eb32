"""Exports a run of an `ExternalTask` as a checkpoint of its own framework."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import numpy as np

from muster.config.run_config import RunConfig
from muster.contracts import MusterError
from muster.contracts.external import ExternalSteps
from muster.engine.distribute.runtime import Runtime
from muster.engine.experiment import Experiment
from muster.engine.external.takeover import name_values
from muster.engine.model import variables
from muster.engine.model.build import ModelSet
from muster.inference import export_folder
from muster.runs import checkpoints, environment, plugin_code, storage
from muster.runs.folder import FORMAT, RunFolder

KIND = "checkpoint"


def export(
    run: RunFolder, config: RunConfig, which: str, folder: Path, *, force: bool
) -> dict[str, Any]:
    """Writes the weights, reads them back, and returns the content of export.json."""
    export_folder.check(folder, KIND, force=force)
    checkpoint = checkpoints.load_best_or_last(run.checkpoints, which, with_state=False)
    step, experiment = checkpoint.progress["step"], Experiment.load(config)
    with (
        Runtime.create(config).activate() as runtime,
        export_folder.staging(folder, force=force) as (draft, _),
    ):
        models = ModelSet(experiment, runtime)
        variables.write(models.weights, checkpoint.weights)
        steps = cast(ExternalSteps, models.external)
        steps.write_checkpoint(draft, step)
        written = name_values(models, steps.read_weights(str(draft)))
        for name in models.weights:
            if not np.array_equal(written.get(name, ()), checkpoint.weights[name]):
                raise MusterError(f"The export lacks {name}, or has another value for it.")
        record = {
            "format": FORMAT,
            "kind": KIND,
            "task": config.task.to_dict(),
            "step": step,
            "weights_sha256": checkpoints.hash_arrays(checkpoint.weights),
            "classes": experiment.classes,
            "files": export_folder.list_files(draft),
            "code": plugin_code.hash_plugins(),
            "versions": environment.versions(),
        }
        storage.write_json(draft / export_folder.MARKER, record)
    return record
