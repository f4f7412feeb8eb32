"""Writes a split that Muster has read as the TFRecords that Model Garden's vision Tasks read."""

from __future__ import annotations

import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from muster import ConfigError, DataError, DataSpec, Examples, tf
from muster.data import index_cache
from muster.tasks.garden.runtime.encoders import Encoder, choose_encoder
from muster.tasks.garden.settings.params import Params

_FORMAT = 1
_SHARD_SIZE, _FEWEST_SHARDS = 1024, 8
_SUMMARY = "summary.json"

log = logging.getLogger("muster")


def convert(
    params: Params, spec: DataSpec, splits: Mapping[str, tuple[Examples, str]], scratch: Path
) -> dict[str, Any]:
    """Returns the changes to the experiment's config with which it reads the splits."""
    encoder, root = choose_encoder(params, spec), Path(index_cache.find_folder() or scratch)
    changes: dict[str, Any] = {}
    for role, (examples, content) in splits.items():
        folder = root.absolute() / "tfrecords" / f"{encoder.name}-{_FORMAT}-{content[:32]}"
        try:
            summary = _write_once(folder, encoder, examples, role)
        except OSError as error:
            raise ConfigError(
                f"Cannot write TFRecords in {root}: {error.strerror}. Set "
                f"{index_cache.FOLDER_VARIABLE} to another folder."
            ) from None
        own: dict[str, Any] = {"input_path": [str(folder / name) for name in summary["shards"]]}
        own |= {"file_type": "tfrecord", **encoder.list_data_changes(summary)}
        changes |= {f"task.{role}_data.{key}": value for key, value in own.items()}
        if role == "validation" and summary["coco"]:
            changes["task.annotation_file"] = str(folder / summary["coco"])
    return changes | encoder.list_task_changes()


def _write_once(folder: Path, encoder: Encoder, examples: Examples, role: str) -> dict[str, Any]:
    """Returns the summary. The lock makes a sweep's other workers wait for the first."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if (folder / _SUMMARY).exists():
            summary = dict(json.loads((folder / _SUMMARY).read_bytes()))
            if all((folder / name).exists() for name in summary["files"]):
                return summary
        log.info("Writing %s %s examples as TFRecords, in %s.", f"{len(examples):,}", role, folder)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            (draft := Path(temporary, "draft")).mkdir()
            summary = _write(draft, encoder, examples)
            (draft / _SUMMARY).write_text(json.dumps(summary))
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    return summary


def _write(folder: Path, encoder: Encoder, examples: Examples) -> dict[str, Any]:
    """The order is random, since a shuffle buffer cannot mix data that is sorted by class."""
    order = np.random.default_rng(0).permutation(len(examples))
    count = min(max(math.ceil(len(order) / _SHARD_SIZE), _FEWEST_SHARDS), len(order))
    names = [f"part-{number:05}.tfrecord" for number in range(count)]

    def write_shard(name: str, indices: np.ndarray) -> list[dict[str, Any]]:
        notes = []
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for index in indices.tolist():
                try:
                    features, note = encoder.encode(examples[index], index + 1)
                except DataError as error:
                    if not (problem := getattr(error, "problem", None)):
                        raise
                    log.warning("Skipping %s: %s.", problem.file, problem.detail)
                    continue
                writer.write(_serialize(features))
                notes.append(note)
        return notes

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shards = pool.map(write_shard, names, np.array_split(order, count))
        summary = encoder.summarize([note for notes in shards for note in notes], folder)
    return {"coco": None, **summary, "shards": names, "files": os.listdir(folder)}


def _serialize(features: Mapping[str, Any]) -> bytes:
    example = tf.train.Example()
    for key, values in features.items():
        feature = example.features.feature[key]
        if isinstance(values, list):
            feature.bytes_list.value.extend(values)
        else:
            kind = feature.float_list if values.dtype.kind == "f" else feature.int64_list
            kind.value.extend(values.ravel().tolist())
    return bytes(example.SerializeToString())
