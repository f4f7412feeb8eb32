"""Initialises a new run from a model's pretrained weights, or from another run's (warm start)."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from muster.contracts import ConfigError, DataError
from muster.contracts.errors import truncate_list
from muster.contracts.hooks import HasPretrainedOrigin, HasPretrainedWeights
from muster.engine.datasets.data_sources import find_warm_start_run
from muster.engine.experiment import Experiment
from muster.engine.external import takeover
from muster.engine.external.tf_checkpoints import is_tf_checkpoint
from muster.engine.loop.train_state import TrainState
from muster.engine.model import class_outputs, variables
from muster.engine.model.build import TaskModel
from muster.runs import checkpoints, storage
from muster.runs.storage import to_path

log = logging.getLogger("muster")


def load_initial_weights(experiment: Experiment, state: TrainState) -> int:
    """Loads pretrained weights, then a warm start over them. A resumed run needs neither.

    Returns:
        The step that the run starts at, which is 0 unless it continues another framework's.
    """
    trainer, models = experiment.trainer, state.models
    models.pretrained, loaded = [], set[str]()
    if models.external:
        takeover.warn_if_all_is_scored(experiment)
        if (step := takeover.load_earlier_run(experiment, models, state.updater)) is not None:
            return step
        loaded = takeover.load_pretrained(models)
    values = _read_warm_start(experiment, state) if trainer.warm_start else {}
    for task_model in models.tasks.values():
        model = task_model.model
        has_weights = isinstance(model, HasPretrainedWeights) and model.pretrained_weights
        if has_weights and not _replaces_pretrained(task_model, values):
            own = load_matching(
                task_model.weights, model.pretrained_weights(), "the pretrained weights"
            )
            loaded |= {task_model.run_names[name] for name in own}
            if isinstance(model, HasPretrainedOrigin):
                models.pretrained.append(dict(model.pretrained_origin()))
    if trainer.warm_start:
        loaded |= load_matching(models.weights, values, f"trainer.warm_start={trainer.warm_start}")
    untrained = [name for name in models.trainable if name not in loaded]
    if not experiment.steps and untrained:
        message = "trainer.steps=0 scores a model with untrained variables: %s."
        log.warning(message, truncate_list(untrained, 3))
    state.updater.averages.restart()
    return 0


def load_matching(
    weights: variables.NamedVariables, values: Mapping[str, np.ndarray], source: str
) -> set[str]:
    """Sets and returns the variables whose name and shape match, and logs the rest."""
    common = [name for name in weights if name in values]
    matching = {n: weights[n] for n in common if values[n].shape == tuple(weights[n].shape)}
    if not matching:
        raise ConfigError(
            f"{source}: none of its {len(values)} weights fits this model.\n"
            f"  It has {truncate_list(values, 3)}.\n  The model has {truncate_list(weights, 3)}."
        )
    variables.write(matching, values)
    log.info("Loaded %d of the model's %d variables from %s.", len(matching), len(weights), source)
    for level, label, candidates, loaded in (
        (logging.WARNING, "Not loaded, for another shape", common, matching),
        (logging.INFO, "Left as initialised", weights, values),
        (logging.INFO, "In those weights but not in the model", values, weights),
    ):
        if names := [name for name in candidates if name not in loaded]:
            log.log(level, "%s: %s.", label, truncate_list(names, 3))
            log.debug("%s: %s.", label, ", ".join(names))
    return set(matching)


def _read_warm_start(experiment: Experiment, state: TrainState) -> checkpoints.Arrays:
    setting = str(experiment.trainer.warm_start)
    run, path = find_warm_start_run(setting), to_path(setting)
    if state.models.external and is_tf_checkpoint(setting):
        values = takeover.name_values(state.models, state.models.external.read_weights(setting))
        state.models.pretrained.append({"source": setting})
    elif run.path != path:
        values = checkpoints.load(path, with_state=False).weights
    elif run.started:
        values = checkpoints.load_best_or_last(run.checkpoints, "best", with_state=False).weights
    else:
        raise ConfigError(f"trainer.warm_start={path}: this is neither a run nor a checkpoint.")
    if pattern := experiment.trainer.warm_start_only:
        names = variables.match_names(values, pattern, "trainer.warm_start_only")
        values = {name: values[name] for name in names}
    for name, model in () if state.models.external else state.models.tasks.items():
        try:
            values |= class_outputs.align(model, run.data(name).spec, values)
        except DataError:  # A checkpoint may have been copied out of its run.
            if model.bundle.spec.classes and not storage.exists(run.path / "data.json"):
                log.warning("The warm start names no classes, so theirs load by position.")
    return values


def _replaces_pretrained(model: TaskModel, values: Mapping[str, np.ndarray]) -> bool:
    """Returns whether a warm start sets all that pretrained weights could."""
    names = list(model.weights)
    # A built-in model's are only a backbone's, unless it has DETR's transformer.
    if model.bundle.config.model.entry.is_built_in:
        names = [name for name in names if name.startswith(("backbone/", "transformer/"))] or names
    shapes = ((model.run_names[name], tuple(model.weights[name].shape)) for name in names)
    return all(name in values and values[name].shape == shape for name, shape in shapes)
