"""Exports a run's model. The export is loaded again, and must agree with the checkpoint."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import ConfigError, DataError, Example, MusterError, tf
from muster.contracts.formats import ExportFormat
from muster.contracts.hooks import HasAdapters
from muster.contracts.serving import TOLERANCE, Serving, Signature
from muster.engine.datasets import data_sources
from muster.engine.task_bundle import TaskBundle
from muster.inference import export_folder, scoring
from muster.inference.loading import InferenceConfig, check_data_files
from muster.inference.predictor import Item, Predictor
from muster.inference.scoring import Call
from muster.inference.tracing import TracedPredictor, feed
from muster.registry import entries
from muster.registry.component import Component, flatten_settings
from muster.runs import checkpoints, environment, plugin_code, storage
from muster.runs.folder import FORMAT
from muster.runs.query import index

MAX_LOSS = 0.02
EXACT_RUNTIME = ("precision=float32", "strategy.device=cpu", "trainer.eager=false")
"""A GPU would round convolutions to fewer bits, and so blur a comparison."""

_CHECKED_EXAMPLES = 16

log = logging.getLogger("muster")


def compute_key(
    inference: InferenceConfig, kind: Component, files: Sequence[str], max_loss: float
) -> str:
    """Hashes all that decides an export, so that `reuse=true` can keep an earlier one."""
    root, which = inference.folder.checkpoints, inference.checkpoint
    weights = checkpoints.load_best_or_last(root, which, with_state=False).weights
    code = [environment.hash_source(), environment.versions(), plugin_code.hash_plugins()]
    settings = [
        kind.to_dict(),
        inference.config.to_dict(),
        inference.task,
        files,
        inference.thresholds,
        max_loss,
    ]
    return storage.hash_json([checkpoints.hash_arrays(weights), settings, code])


def export(
    predictor: Predictor,
    kind: Component,
    folder: Path,
    files: Sequence[str],
    key: str,
    *,
    force: bool = False,
    max_loss: float = MAX_LOSS,
) -> dict[str, Any]:
    """Writes and checks an export. If either fails, the folder is left as it was.

    Args:
        predictor: It must compute in float32.
        kind: The export format.
        folder: One that `export_folder.check` has accepted.
        files: The inputs to check the export on, in place of validation examples.
        key: From `compute_key`.
        force: Whether to write over files that are not an earlier export's.
        max_loss: How much of its validation score a quantised export may lose.

    Returns:
        The content of export.json.
    """
    exporter, serving = kind.build(), predictor.serving
    if not (signatures := exporter.signatures(serving)):
        built_in = (x for x in entries.of_kind("export_format").values() if x.is_built_in)
        others = [f"--format {x.name}" for x in built_in if _fits(x.target, serving)]
        raise ConfigError(
            f"{predictor.bundle.config.task} cannot be exported with --format {kind.name}. "
            f"Use {' or '.join([*others, 'muster predict'])}."
        )
    validation = predictor.load_split("validation") if exporter.is_lossy else None
    real = _read_examples(predictor, files) if files else _sample_validation(predictor)
    with (
        export_folder.staging(folder, force=force) as (draft, scratch),
        tf.device(predictor.device),
    ):
        makers = {name: x.trials or serving.trials for name, x in signatures.items()}
        trials = {x: _run_checkpoint(predictor, x(real, scratch)) for x in {*makers.values()}}
        if isinstance(predictor.model, HasAdapters):
            predictor.model.merge_adapters()
        traced = TracedPredictor(predictor, exporter.batch_size, scratch)
        exporter.write(traced, signatures, draft)
        calls = exact = {name: load_signature(exporter, draft, name) for name in signatures}
        if validation:
            exact = {name: _as_call(traced.trace(x)) for name, x in signatures.items()}
        checks = {
            name: _check_signature(predictor, name, x, exact[name], trials[makers[name]])
            for name, x in signatures.items()
        }
        quantization = None
        if validation:
            sides = {"checkpoint": exact, "export": calls}
            quantization = _compare_scores(predictor, validation, signatures, sides, max_loss)
            weights = (x.numpy().nbytes for x in predictor.model.weights)
            quantization["checkpoint"]["bytes"] = sum(weights)
            quantization["export"]["bytes"] = export_folder.measure_size(draft)
        record = {
            "format": FORMAT,
            "kind": kind.name,
            "settings": flatten_settings(kind.settings),
            "task": predictor.bundle.config.task.to_dict(),
            "task_name": predictor.inference.task,
            "thresholds": list(predictor.inference.thresholds) or None,
            "quantization": quantization,
            "step": predictor.step,
            "weights_sha256": predictor.weights_sha256,
            "classes": serving.spec.classes,
            "class_ids": serving.spec.class_ids,
            "signatures": checks,
            "files": export_folder.list_files(draft),
            "code": plugin_code.hash_plugins(),
            "versions": environment.versions(),
            "reuse_key": key,
        }
        storage.write_json(draft / export_folder.MARKER, record)
    return record


def load_signature(exporter: ExportFormat, folder: Path, name: str) -> Call:
    try:
        return exporter.load(folder, name)
    except (tf.errors.OpError, RuntimeError, OSError, ValueError) as error:
        raise MusterError(f"The export's own runtime cannot load it: {error}") from None


def _fits(kind: Callable[[], ExportFormat], serving: Serving) -> bool:
    try:
        return bool(kind().signatures(serving))
    except ConfigError:  # Its extra is not installed.
        return False


def _as_call(function: Any) -> Call:
    return lambda **inputs: function(**tf.nest.map_structure(tf.constant, inputs))


def _compare_scores(
    predictor: Predictor,
    validation: TaskBundle,
    signatures: Mapping[str, Signature],
    sides: Mapping[str, Mapping[str, Call]],
    max_loss: float,
) -> dict[str, Any]:
    """Scores the checkpoint and the export. An error's loss is relative, since it has a unit."""
    scores = {
        side: scoring.score(
            predictor,
            validation,
            f"The {side}",
            zip(signatures.values(), calls.values(), strict=True),
        )
        for side, calls in sides.items()
    }
    run = index.find_runs([str(predictor.inference.folder.path)])[0]
    goals = {
        str(run.metric).removeprefix(validation.prefix): run.goal,
        **predictor.serving.task.scores,
    }
    defined = scores["checkpoint"].metrics
    if not (names := [name for name in goals if defined.get(validation.prefix + name) is not None]):
        raise ConfigError(
            "--quantize: an export has no loss to compare. Train with a task.metric, and name it "
            "as trainer.monitor."
        )
    metric = validation.prefix + names[0]
    before, after = (
        math.nan if (x := each.metrics[metric]) is None else x for each in scores.values()
    )
    loss = before - after if goals[names[0]] == "max" else (after - before) / (abs(before) or 1)
    if not loss <= max_loss:
        raise MusterError(
            f"Quantisation takes {metric} from {before:.4f} to {after:.4f} on the validation data. "
            f"That is a loss above --max-loss {max_loss:g}, so nothing is exported. Raise the "
            "bound, or use --quantize float16."
        )
    compared = {
        side: {"score": x.metrics[metric], "latency_ms": x.latency_ms} for side, x in scores.items()
    }
    return {"metric": metric, "examples": scores["export"].examples, "loss": loss, **compared}


def _read_examples(predictor: Predictor, files: Sequence[str]) -> list[Example]:
    read = predictor.read_listed(predictor.list_files(files))
    items = [item for item in read if item.error or not item.source.get("frame")]  # A video's first
    if bad := next((item for item in items if item.error), None):
        raise DataError(f"--check {bad.source['file']}: {bad.error}.")
    return [item.example for item in items]


def _sample_validation(predictor: Predictor) -> list[Example]:
    """Returns a few examples from all over the split, or none if the data is gone."""
    config = predictor.bundle.config
    try:
        check_data_files(config)
        source = data_sources.read(config, spec := predictor.serving.spec)
        _, splitter = data_sources.standardise(config, source, spec)
        held = data_sources.hold_out(config, splitter, explains=False)["validation"]
    except (MusterError, OSError, ValueError) as error:
        log.warning(
            "The run's data cannot be read (%s), so the export is checked on made-up inputs. "
            "Name real ones with --check.",
            str(error).rstrip("."),
        )
        return []
    picks = np.unique(np.linspace(0, len(held) - 1, _CHECKED_EXAMPLES).astype(int))
    return [held[index] for index in picks.tolist()]


def _run_checkpoint(predictor: Predictor, examples: Sequence[Example]) -> list[Item]:
    """Returns the examples with the checkpoint's outputs, computed as in evaluation."""
    items = list(predictor.run(predictor.prepare({}, example) for example in examples))
    if bad := next((item for item in items if item.error), None):
        raise DataError(f"An example to check the export on cannot be read: {bad.error}")
    return items


def _check_signature(
    predictor: Predictor, name: str, signature: Signature, call: Call, trials: Sequence[Item]
) -> dict[str, Any]:
    """Compares a signature with the checkpoint, and returns its entry in export.json."""
    label, differences, seen = f"The signature {name}", [], defaultdict(list)
    for trial in trials:
        if (inputs := feed(predictor, signature, trial.example)) is None:
            continue
        actual = scoring.run(f"{label} fails, so nothing is exported", call, inputs)
        for key, values in actual.items():
            seen[key].append((values.dtype, values.shape))
        differences.append(predictor.serving.difference(trial.outputs, actual))
    if not differences:
        raise ConfigError(f"{label} takes none of the examples to check it on. Use --check.")
    compared = [difference for difference in differences if difference is not None]
    if failed := [difference for difference in compared if not difference <= TOLERANCE]:
        raise MusterError(
            f"{label} differs from the checkpoint on {len(failed)} of {len(differences)} examples, "
            f"by up to {max(failed):.3g}, so nothing is exported.\n"
            "  It must do in the graph what the task's `prepare` does on the host."
        )
    if not compared:
        log.warning(
            "%s finds nothing in any example, as does the checkpoint, which proves little. Name "
            "files with objects with --check, or lower task.score_threshold.",
            label,
        )
    return {
        "inputs": {
            name: _describe_tensor(x.dtype, x.shape) for name, x in signature.inputs.items()
        },
        "outputs": {key: _describe_outputs(seen[key]) for key in sorted(seen)},
        "checked": len(differences),
        "difference": max(compared, default=None),
    }


def _describe_outputs(seen: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> Mapping[str, Any]:
    """A side that differs between the examples is None."""
    sides = zip(*(shape for _, shape in seen), strict=True)
    return _describe_tensor(seen[0][0], [x[0] if len({*x}) == 1 else None for x in sides])


def _describe_tensor(dtype: Any, shape: Any) -> Mapping[str, Any]:
    """Describes one example's tensor, without the batch axis."""
    return {"dtype": tf.as_dtype(dtype).name, "shape": list(shape)}
