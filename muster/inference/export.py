"""Exports a run's model. The export is loaded again, and must agree with the checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster.contracts import ConfigError, DataError, Example, MusterError, tf
from muster.contracts.hooks import HasAdapters
from muster.contracts.serving import TOLERANCE, Signature
from muster.engine.datasets import data_sources
from muster.inference import export_folder
from muster.inference.loading import InferenceConfig
from muster.inference.predictor import Item, Predictor
from muster.inference.tracing import TracedPredictor
from muster.registry import entries, values
from muster.registry.component import Component, flatten_settings
from muster.runs import checkpoints, environment, plugin_code, storage
from muster.runs.folder import FORMAT

Call = Callable[..., Mapping[str, Any]]

_CHECKED_EXAMPLES = 16

log = logging.getLogger("muster")


def compute_key(inference: InferenceConfig, kind: Component, files: Sequence[str]) -> str:
    """Hashes all that decides an export, so that `reuse=true` can keep an earlier one."""
    root, which = inference.folder.checkpoints, inference.checkpoint
    weights = checkpoints.load_best_or_last(root, which, with_state=False).weights
    code = [environment.hash_source(), environment.versions(), plugin_code.hash_plugins()]
    settings = [kind.to_dict(), inference.config.to_dict(), inference.task, files]
    return storage.hash_json([checkpoints.hash_arrays(weights), settings, code])


def export(
    predictor: Predictor,
    kind: Component,
    folder: Path,
    files: Sequence[str],
    key: str,
    *,
    force: bool = False,
) -> dict[str, Any]:
    """Writes and checks an export. If either fails, the folder is left as it was.

    Args:
        predictor: It must compute in float32.
        kind: The export format.
        folder: One that `export_folder.check` has accepted.
        files: The inputs to check the export on, in place of validation examples.
        key: From `compute_key`.
        force: Whether to write over files that are not an earlier export's.

    Returns:
        The content of export.json.
    """
    exporter, serving = kind.build(), predictor.serving
    if not (signatures := exporter.signatures(serving)):
        built_in = (x for x in entries.of_kind("export_format").values() if x.is_built_in)
        others = [f"--format {x.name}" for x in built_in if x.target().signatures(serving)]
        raise ConfigError(
            f"{predictor.bundle.config.task} cannot be exported with --format {kind.name}. "
            f"Use {' or '.join([*others, 'muster predict'])}."
        )
    real = _read_examples(predictor, files) if files else _sample_validation(predictor)
    with (
        export_folder.staging(folder, force=force) as (draft, scratch),
        tf.device(predictor.device),
    ):
        trials = _run_checkpoint(predictor, serving.trials(real, scratch))
        if isinstance(predictor.model, HasAdapters):
            predictor.model.merge_adapters()
        exporter.write(TracedPredictor(predictor, exporter.batch_size), signatures, draft)
        checks = {
            name: _check_signature(
                predictor, f"The signature {name}", signature, exporter.load(draft, name), trials
            )
            for name, signature in signatures.items()
        }
        record = {
            "format": FORMAT,
            "kind": kind.name,
            "settings": flatten_settings(kind.settings),
            "task": predictor.bundle.config.task.to_dict(),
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


def _read_examples(predictor: Predictor, files: Sequence[str]) -> list[Example]:
    items = list(predictor.read_files(files))
    if bad := next((item for item in items if item.error), None):
        raise DataError(f"--check {bad.source['file']}: {bad.error}.")
    return [item.example for item in items]


def _sample_validation(predictor: Predictor) -> list[Example]:
    """Returns a few examples from all over the split, or none if the data is gone."""
    config = predictor.bundle.config
    try:
        for name, param in config.data.entry.own.items():
            if (value := config.data.settings[name]) is not None:
                values.parse(param.hint, values.to_plain(value))  # Its files must exist.
        source = data_sources.read(config, spec := predictor.serving.spec)
        _, splitter = data_sources.standardise(config, source, spec)
        held = data_sources.hold_out(config, splitter)["validation"]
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
    predictor: Predictor, label: str, signature: Signature, call: Call, trials: Sequence[Item]
) -> dict[str, Any]:
    """Compares a signature with the checkpoint, and returns its entry in export.json."""
    differences, outputs = [], {}
    for trial in trials:
        example = {**predictor.blank, **trial.example}
        if (fed := signature.feed(example) if signature.feed else example) is None:
            continue
        inputs = {
            name: np.array([fed[name]], spec.dtype.as_numpy_dtype)
            for name, spec in signature.inputs.items()
        }
        try:
            outputs = {name: np.asarray(rows) for name, rows in call(**inputs).items()}
        except (tf.errors.OpError, RuntimeError) as error:
            raise MusterError(f"{label} fails, so nothing is exported: {error}") from None
        actual = {name: rows[0] for name, rows in outputs.items()}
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
        "outputs": {
            name: _describe_tensor(x.dtype, x.shape[1:]) for name, x in sorted(outputs.items())
        },
        "checked": len(differences),
        "difference": max(compared, default=None),
    }


def _describe_tensor(dtype: Any, shape: Any) -> Mapping[str, Any]:
    """Describes one example's tensor, without the batch axis."""
    return {"dtype": tf.as_dtype(dtype).name, "shape": list(shape)}
