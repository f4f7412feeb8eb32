"""Evaluates a run's checkpoint, on any split of its own data or of other data."""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
import logging
from contextlib import closing
from typing import Any

from muster.config.run_config import RunConfig, TaskConfig, TaskName
from muster.contracts import ConfigError, DataError
from muster.contracts.errors import suggest, truncate_list
from muster.data.holdout.splitter import HOLDOUT_KEYS, Holdout
from muster.data.io.images import to_png
from muster.data.splits import infer_split
from muster.engine import resume
from muster.engine.callbacks.base import LoopCallback
from muster.engine.datasets import bad_examples, data_sources, overlap
from muster.engine.distribute import cluster
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluation import scored_examples
from muster.engine.evaluation.evaluator import Evaluator
from muster.engine.experiment import Experiment
from muster.engine.model import variables
from muster.engine.model.build import ModelSet
from muster.engine.task_bundle import TaskBundle
from muster.engine.workers.pool import InputPool
from muster.runs import checkpoints, per_example, plugin_code, storage
from muster.runs.folder import CAPTIONS_FILE, FORMAT, RunFolder
from muster.runs.per_example import PredictedExamples

_MAY_CHANGE = (
    "precision",
    "deterministic",
    "threads",
    "task.*",
    "data.*",
    "strategy.*",
    "eval_batches",
    "trainer.eval_batch_size",
    "trainer.input_workers",
    "trainer.xla",
    "trainer.eager",
    "trainer.picture*",
)

log = logging.getLogger("muster")


def evaluate(
    folder: RunFolder, config: RunConfig, split: str | None, which: str, callback: LoopCallback
) -> tuple[dict[str, Any], list[PredictedExamples]]:
    """Returns the result and the predictions, and saves them in `evaluations/` if it can.

    Args:
        folder: The run.
        config: The run's config, with the user's overrides.
        split: By default, the validation split. Other data that has none is scored whole.
        which: The checkpoint: `best` or `last`.
        callback: Is told of the progress.
    """
    recorded = folder.config()
    lines = resume.diff_configs(config.to_dict(), recorded, _MAY_CHANGE)
    if config.task.name != recorded["task"]["name"]:
        lines.append(f"  task: {recorded['task']['name']} -> {config.task.name}")
    if lines:
        raise ConfigError("These cannot change in an evaluation:\n" + "\n".join(lines))
    checkpoint = checkpoints.load_best_or_last(folder.checkpoints, which, with_state=False)
    step = checkpoint.progress["step"]

    with Runtime.create(config).activate() as runtime:
        tasks = {}
        for name, task in config.tasks.items():
            tasks[name], split = load_split(folder, name, task, split)
        experiment, split = Experiment(config, tasks), str(split)
        experiment, trained_on = _mark_trained_on(folder, experiment, split)
        count = sum(bundle.evaluated_size(split, experiment.trainer) for bundle in tasks.values())
        models = ModelSet(experiment, runtime)
        variables.write(models.weights, checkpoint.weights)
        scored = f"{count:,} {split}" if count else split
        header = {
            "weights": f"{folder.path}, step {step} ({which})",
            "data": f"{' and '.join(b.data_name for b in tasks.values())}: {scored}",
            "device": str(runtime),
        }
        callback.before_run(header, 0, 0)
        with closing(InputPool(experiment.trainer.input_workers, runtime.threads)) as pool:
            evaluator = Evaluator(experiment, split, models, runtime, pool)
            evaluation = evaluator.evaluate(callback.after_evaluation_batch)
        tasks_scored = scored_examples.add_statistics(
            scored_examples.identify(experiment, split), evaluator
        )
        predicted = scored_examples.add_predictions(
            experiment, split, evaluator, evaluation.metrics
        )

    fingerprint = " ".join(str(bundle.data.fingerprint) for bundle in tasks.values())
    result = {
        "format": FORMAT,
        "time": datetime.datetime.now(datetime.UTC).isoformat(),
        "step": step,
        "split": split,
        "examples": count or None,
        "trained_on": trained_on,
        "metrics": evaluation.metrics,
        "weights_sha256": checkpoints.hash_arrays(checkpoint.weights),
        "data_fingerprint": fingerprint,
        "code": plugin_code.hash_plugins(),
        "config": config.to_dict(),
    }
    if cluster.is_chief(config.strategy.name):
        sha = hashlib.sha256(
            json.dumps([result["config"], fingerprint, result["code"]]).encode()
        ).hexdigest()
        path = folder.path / "evaluations" / f"{split}-step-{step}-{sha[:8]}"
        try:
            per_example.write(path / per_example.FILE, step, tasks_scored)
            if predicted:
                per_example.write(path / per_example.PREDICTIONS_FILE, step, predicted)
            storage.write_json(path / "result.json", result)
            for picture, pixels in evaluation.pictures.items():
                storage.write_atomic(path / f"{picture}.png", to_png(pixels))
            if evaluation.captions:
                storage.write_json(path / CAPTIONS_FILE, evaluation.captions)
            result["saved_in"] = str(path)
        except OSError as error:
            log.warning("The metrics are not saved: cannot write %s: %s.", path, error.strerror)
    return result, predicted


def _mark_trained_on(
    folder: RunFolder, experiment: Experiment, split: str
) -> tuple[Experiment, int | None]:
    """Also returns how many scored examples the run has trained on, or None if that is unknown."""
    trained = overlap.read_trained(folder, experiment.tasks)
    experiment = overlap.mark_trained_on(experiment, split, trained or {})
    bundles = experiment.tasks.values()
    is_partial = any(name.endswith(overlap.UNKNOWN) for name in trained or ())
    is_own_split = all(b.splits[split] is b.splitter.splits.get(split) for b in bundles)
    is_unsure = trained is None or not (trained or is_own_split)
    if is_partial or (is_unsure and _has_other_holdout(folder, experiment)):
        overlap.warn_of_unknown(folder)
    return experiment, sum(b.trained_on for b in bundles) if trained and not is_partial else None


def _has_other_holdout(folder: RunFolder, experiment: Experiment) -> bool:
    config = folder.config()
    for name, bundle in experiment.tasks.items():
        before = (config["tasks"][name] if name else config)["data"]
        is_other_data = bundle.data.fingerprint != folder.data(name).fingerprint
        holdout = Holdout.from_settings(before, bundle.config.data.entry.own)
        if is_other_data or bundle.holdout != holdout:
            return True
    return False


def load_split(
    folder: RunFolder,
    task: TaskName,
    config: TaskConfig,
    split: str | None,
    *,
    reports: bool = True,
) -> tuple[TaskBundle, str]:
    """Returns the task with only the split to evaluate, and its name. It `reports` bad examples."""
    trained_spec, fingerprint = recorded = folder.data(task)
    source = data_sources.read(config, trained_spec, recorded)
    if data_sources.is_lazy(source) and source.fingerprint != fingerprint:
        source = data_sources.read(config, trained_spec)  # Other data, which may be small.
    data, splitter = data_sources.standardise(config, source, trained_spec)
    splits = splitter.splits
    if reports:
        bad_examples.report(data, config)
    if data.spec.classes != trained_spec.classes:
        raise DataError(
            f"The data's classes ({truncate_list(data.spec.classes)}) are not the run's "
            f"({truncate_list(trained_spec.classes)})."
        )
    settings = config.data.to_dict()
    section = folder.config()["tasks"][task] if task else folder.config()
    recorded_data = {"group": None, "folds": None, "fold": None, **section["data"]}
    changed = {key for key, value in settings.items() if recorded_data.get(key, value) != value}
    same_data = data.fingerprint == fingerprint
    if not changed and not same_data:
        log.warning("The data has changed since the run began.")
    if same_data or not changed or changed & ({*HOLDOUT_KEYS} - {*config.data.entry.own}):
        splits = data_sources.hold_out(config, splitter, explains=reports)
    if split is None:
        split = next(name for name in ("validation", "test", *splits) if name in splits)
    name = split if split in splits else infer_split(split)
    if name is None or name not in splits:
        raise ConfigError(
            f"--split {split}: the data has only {', '.join(splits)}.{suggest(split, splits)}"
        )
    # On the run's own data the task surveys all splits, as in training, so that the metrics agree.
    chosen = {name: splits[name]}
    surveyed = splits if same_data else chosen
    bundle = TaskBundle.create(task, config, data, surveyed, splitter, trained_spec)
    return dataclasses.replace(bundle, splits=chosen), name
