"""Applies a run's model, with a checkpoint's weights, to new inputs. It needs none of its data."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.contracts import Batch, Data, DataError, Example, tf
from muster.contracts.errors import truncate_list
from muster.contracts.facts import Facts
from muster.contracts.hooks import PredictsOnTiles
from muster.contracts.seeds import seed_scope
from muster.contracts.serving import Outputs, Tensors
from muster.data.discovery.file_index import FileIndex
from muster.data.formats.classification import videos
from muster.data.io.video import FileReader
from muster.data.loader import EvalBatches, ShardSpec, prefetch
from muster.engine import tracing
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluate import load_split
from muster.engine.experiment import Experiment
from muster.engine.model import loaded_runs, variables
from muster.engine.model.build import ModelSet
from muster.engine.model.forward import check_batch_axis, forward
from muster.engine.task_bundle import TaskBundle
from muster.inference.loading import InferenceConfig, check_data_files, find_serving_class
from muster.runs import checkpoints


@dataclass
class Item:
    """One input, with what has been computed from it so far.

    Attributes:
        source: Its `file`, if it has one, and its `index`, if that file holds several inputs. A
            video's has its `frame` and `time`.
        tiles: If the task scores it in parts, those, each with its prepared example.
        error: Why it has no outputs.
    """

    source: dict[str, Any]
    example: Example = field(default_factory=dict)
    prepared: Example = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)
    error: str | None = None
    tiles: Sequence[tuple[Any, Example]] = ()


class _Frame(NamedTuple):
    source: dict[str, Any]
    pixels: np.ndarray


class Predictor:
    """One task's model, run as in evaluation."""

    def __init__(self, inference: InferenceConfig) -> None:
        folder, config, task = inference.folder, inference.config, inference.task
        classes = {name: find_serving_class(each) for name, each in config.tasks.items()}
        checkpoint = checkpoints.load_best_or_last(
            folder.checkpoints, inference.checkpoint, with_state=False
        )
        self.step: int = checkpoint.progress["step"]
        self.weights_sha256 = checkpoints.hash_arrays(checkpoint.weights)
        runtime = Runtime.create(config)
        # A strategy places only the variables. Without a scope, ops would run on any GPU.
        (self.device,) = runtime.devices.names
        with tf.init_scope(), runtime.activate(), tf.device(self.device):
            # All are built, since the names of shared and of unnamed layers depend on the others.
            servings, bundles = {}, {}
            for name, each in config.tasks.items():
                built, (spec, _) = each.task.build(), folder.data(name)
                if name == task and inference.thresholds:
                    spec = Facts(thresholds=inference.thresholds).add_to(spec)
                servings[name] = classes[name](built, spec, each.data.to_dict())
                splits = {"blank": [servings[name].blank()]}
                bundles[name] = TaskBundle(name, each, built, Data(spec, splits), splits)
            experiment = Experiment(config, bundles)
            models = ModelSet(experiment, runtime, guest=True)
            variables.write(models.weights, checkpoint.weights)
        loaded_runs.note(str(folder.path), self.weights_sha256)
        self.inference, self.serving = inference, servings[task]
        self.serving.task, self.model = models.tasks[task].task, models.tasks[task].model
        self.bundle = bundles[task]
        self.blank = self.bundle.splits["blank"][0]
        self._seed, self._threads = config.seed, runtime.threads
        self._batch_size = self.bundle.batch_size(experiment.trainer, training=False)
        self._infer = tracing.to_graph(self.infer, runtime)

    def postprocess(self, batch: Batch) -> tuple[Any, Any]:
        """Maps prepared examples to the task's labels and predictions. It is traced."""
        task, model = self.serving.task, self.model
        with seed_scope(tf.constant([self._seed % 2**30, 0])):
            batch = tracing.call(task.targets, model, batch, training=False)
            outputs = forward(task, model, batch, training=False)
            labels, predictions = tracing.call(task.postprocess, model, batch, outputs)
        return labels, predictions

    def infer(self, batch: Batch) -> Tensors:
        """Maps them to the outputs that `Serving.describe` gets. It is traced."""
        named: Tensors = tracing.call(self.serving.outputs, self.postprocess(batch)[1])
        check_batch_axis(named, batch)
        return {**named, **{name: batch[name] for name in self.serving.echoed_fields}}

    def load_split(self, split: str | None) -> TaskBundle:
        """Reads one split of the run's data."""
        inference = self.inference
        config = inference.config.tasks[inference.task]
        try:
            check_data_files(config)
            return load_split(inference.folder, inference.task, config, split, reports=False)[0]
        except (DataError, OSError, ValueError) as error:
            raise DataError(f"This needs the run's data, which cannot be read: {error}") from None

    def read(self, sources: Iterable[Any]) -> Iterator[Item]:
        """Yields the prepared examples of files, folders and Python values, in order."""
        return self.read_listed(chain.from_iterable(map(self._expand_folder, sources)))

    def list_files(self, names: Sequence[str]) -> list[Any]:
        """Returns the files that some files and folders stand for, for `read_listed`."""
        paths = map(Path, names) if self.serving.takes_strings else names
        return list(chain.from_iterable(map(self._expand_folder, paths)))

    def read_listed(self, sources: Iterable[Any]) -> Iterator[Item]:
        frames = chain.from_iterable(map(self._expand_video, sources))
        with closing(prefetch(self._read_items, frames, self._threads)) as stream:
            yield from chain.from_iterable(stream)

    def prepare(self, source: dict[str, Any], example: Example | DataError) -> Item:
        """Prepares an example as for evaluation."""
        if isinstance(example, DataError):
            return Item(source, error=str(example))
        task, whole = self.serving.task, {**self.blank, **example}
        try:
            if not (isinstance(task, PredictsOnTiles) and task.is_tiled):
                return Item(source, example, self.bundle.prepare(whole, None))
            tiles = task.list_tiles(whole, self.bundle.spec)
            prepared = [self.bundle.prepare(whole | {"tile": tile}, None) for tile in tiles]
            return Item(source, example, tiles=list(zip(tiles, prepared, strict=True)))
        except DataError as error:
            return Item(source, error=str(error))

    def run(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yields the same items, with outputs for those that have no error."""
        items = iter(items)
        while chunk := list(islice(items, self._batch_size)):
            valid = [item for item in chunk if item.error is None]
            parts = ([x for _, x in item.tiles] or [item.prepared] for item in valid)
            rows = self._run_prepared(list(chain.from_iterable(parts)))
            for item in valid:
                if tiles := [tile for tile, _ in item.tiles]:
                    own, merge = list(islice(rows, len(tiles))), self.serving.task.merge_tiles
                    item.outputs = merge(item.example, self.bundle.spec, tiles, own)
                else:
                    item.outputs = next(rows)
            yield from chunk

    def _run_prepared(self, examples: Sequence[Example]) -> Iterator[Outputs]:
        # Each batch size needs a trace, so there are only two: a few examples go one by one.
        size = self._batch_size if 4 * len(examples) > self._batch_size else 1
        batches = stack_batches(examples, size)
        for number in range(len(batches)):
            with tf.device(self.device):
                batch = {name: tf.constant(rows[0]) for name, rows in batches[number].items()}
                outputs = {name: rows.numpy() for name, rows in self._infer(batch).items()}
            for row in range(batches.count_valid(number)):
                yield {name: rows[row] for name, rows in outputs.items()}

    def describe(self, item: Item) -> dict[str, Any]:
        """Returns the user's line of JSON for an item that has been run."""
        if item.error is not None:
            return item.source | {"error": item.error}
        return item.source | self.serving.describe(item.example, item.outputs)

    def _expand_folder(self, source: Any) -> Sequence[Any]:
        if not isinstance(source, os.PathLike if self.serving.takes_strings else str | os.PathLike):
            return [source]
        path = Path(os.path.expanduser(source))
        if not os.path.exists(path):
            return [Item({"file": os.fspath(source)}, error="there is no such file or folder")]
        if not path.is_dir():
            return [path]
        try:
            files = self.serving.listed(path, all_files := FileIndex(path).files)
            if files := [*files, *(x for x in all_files if self._is_video(x) and x not in files)]:
                _note_passed_over(path, all_files, set(files))
                return files
            suffixes = f" ({', '.join(self.serving.suffixes)})" if self.serving.suffixes else ""
            raise DataError(f"this folder holds no file to read{suffixes}")
        except DataError as error:
            return [Item({"file": str(path)}, error=str(error))]

    def _is_video(self, source: Any) -> bool:
        suffix = source.suffix.lower() if isinstance(source, Path) else None
        is_other = suffix not in self.serving.suffixes
        return self.serving.takes_frames and suffix in videos.SUFFIXES and is_other

    def _expand_video(self, source: Any) -> Iterator[Any]:
        """Decodes each frame only when it is asked for."""
        if not self._is_video(source):
            yield source
            return
        file, count = {"file": str(source)}, 0
        try:
            for count, (seconds, pixels) in enumerate(FileReader(source).stream(), 1):
                yield _Frame(file | {"frame": count - 1, "time": round(seconds, 6)}, pixels)
            if not count:
                raise DataError("it has no frames")
        except DataError as error:
            yield Item(file | ({"frame": count} if count else {}), error=str(error))

    def _read_items(self, value: Any) -> list[Item]:
        if isinstance(value, Item):
            return [value]
        source = {"file": str(value)} if isinstance(value, Path) else {}
        if isinstance(value, _Frame):
            source, value = value
        try:
            examples = self.serving.read(value)
        except (DataError, OSError) as error:
            return [Item(source, error=getattr(error, "strerror", None) or str(error))]
        if isinstance(examples, Mapping):
            return [self.prepare(source, examples)]
        items = [self.prepare(source | {"index": i}, example) for i, example in enumerate(examples)]
        return items or [Item(source, error="it holds no example")]


def _note_passed_over(folder: Path, files: Sequence[Path], chosen: Container[Path]) -> None:
    others = (file for file in files if file not in chosen and file.parent not in chosen)
    if kinds := Counter(file.suffix.lower() or "other" for file in others):
        counts = truncate_list(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
        logging.getLogger("muster").info("Passing over other files in %s: %s.", folder, counts)


def stack_batches(prepared: Sequence[Example], size: int) -> EvalBatches:
    return EvalBatches(prepared, lambda example, _: example, size, ShardSpec())
