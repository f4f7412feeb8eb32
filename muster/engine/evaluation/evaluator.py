"""Evaluates a split: every example exactly once, whatever the batch size and replica count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from muster.config.run_config import TaskName
from muster.contracts import Examples, Task, tf
from muster.contracts.hooks import PredictsOnTiles
from muster.contracts.per_example import Ratio, Statistic
from muster.contracts.predictions import Predictions
from muster.contracts.seeds import make_rng, seed_scope
from muster.data.loader import EvalBatches
from muster.data.tf_dataset import TFDataFunction
from muster.engine import tracing
from muster.engine.distribute.runtime import Runtime
from muster.engine.evaluation.gallery import Gallery, add_thresholds
from muster.engine.evaluation.metrics import DivergedError, Evaluation, MetricSet, MetricValues
from muster.engine.evaluation.predictions import describe_batch
from muster.engine.evaluation.tiles import Tiles
from muster.engine.experiment import Experiment
from muster.engine.external.evaluator import ExternalEvaluator
from muster.engine.fed.evaluator import FedTaskEvaluator
from muster.engine.loop import inputs, tf_data_feed
from muster.engine.loop.feed import Feed
from muster.engine.model.build import ModelSet, TaskModel
from muster.engine.model.forward import check_batch_axis, check_losses, forward
from muster.engine.task_bundle import UNSEEN
from muster.engine.workers.pool import InputPool


class Evaluator:
    """Evaluates one split of each task, with the weights that the models have at the time."""

    def __init__(
        self,
        experiment: Experiment,
        split: str,
        models: ModelSet,
        runtime: Runtime,
        pool: InputPool,
    ) -> None:
        kind = FedTaskEvaluator if experiment.is_fed else partial(_TaskEvaluator, pool=pool)
        self._split, self._bundles = split, [model.bundle for model in models.tasks.values()]
        self._tasks: Sequence[Any]
        if models.external:
            self._tasks = [ExternalEvaluator(experiment, models.external, runtime)]
        else:
            self._tasks = [kind(experiment, split, x, runtime) for x in models.tasks.values()]

    def evaluate(
        self,
        after_batch: Callable[[int, int], None] = lambda *_: None,
        max_batches: int | None = None,
        split: str | None = None,
    ) -> Evaluation:
        """Returns the metrics and pictures of all tasks.

        Args:
            after_batch: Gets the number of a task's batches that are done, and their total.
            max_batches: For a dry run, whose metrics mean nothing.
            split: Another split than the evaluator's. It gets no pictures.
        """
        merged = Evaluation({}, {}, {})
        for task, bundle in zip(self._tasks, self._bundles, strict=True):
            own = task.evaluate(split or self._split, after_batch, max_batches)
            merged.metrics.update(own.metrics)
            merged.pictures.update(own.pictures)
            merged.captions.update(own.captions)
            can_rescore = UNSEEN in bundle.splits and not isinstance(task, ExternalEvaluator)
            if can_rescore and split is None and max_batches is None:
                for name, value in task.evaluate(UNSEEN, after_batch, None).metrics.items():
                    if "/" not in name.removeprefix(bundle.prefix):
                        merged.metrics[f"unseen/{name}"] = value
        return merged

    def per_example_statistics(self, task: TaskName) -> list[Statistic]:
        """Returns those of a task's last evaluation of the evaluator's split."""
        return self._find(task).per_example_statistics(self._split)

    def per_example_predictions(self, task: TaskName) -> tuple[np.ndarray, list[Predictions]]:
        """Returns the indices of the same evaluation's examples, and their predictions."""
        return self._find(task).per_example_predictions(self._split)

    def predictions(self, task: TaskName) -> list[dict[str, Any]]:
        """Returns a fold's last predictions, in the order of the split."""
        return self._find(task).predictions

    def _find(self, task: TaskName) -> _TaskEvaluator:
        index = [bundle.name for bundle in self._bundles].index(task)
        return cast(_TaskEvaluator, self._tasks[index])


class _EvalOutput(NamedTuple):
    """The results of a batch, each with a row per example. `counts` is from `Task.counts`."""

    index: Any
    losses: Mapping[str, Any]
    counts: Mapping[str, Any]
    count_offsets: Mapping[str, Any]
    metric_inputs: Any


class _TaskEvaluator:
    def __init__(
        self,
        experiment: Experiment,
        split: str,
        task_model: TaskModel,
        runtime: Runtime,
        pool: InputPool,
    ) -> None:
        self._pool, self._batches = pool, dict[str, EvalBatches]()
        self._bundle, self._task, self._model = task_model.bundle, task_model.task, task_model.model
        self._experiment, self._runtime, trainer = experiment, runtime, experiment.trainer
        key, self._batch_size = self._bundle.batch_size_setting(trainer, training=False)
        runtime.devices.check_batch(key, self._batch_size)
        self._pictured_split = split if trainer.pictures else None
        kind = type(self._task)
        shows = (kind.picture, kind.write_caption) != (Task.picture, Task.write_caption)
        self._gallery = None
        if trainer.pictures and shows:
            pairs = self._bundle.splitter.identify(self._bundle.splits[split]).pairs
            self._gallery = Gallery(
                trainer.pictures, self._bundle.evaluated_size(split, trainer), pairs
            )
        self._indices: dict[str, list[np.ndarray]] = {}
        self._predicted: dict[str, list[Predictions]] = {}
        self._metrics = {split: MetricSet(self._task.metrics(training=False), self._bundle, split)}
        self._losses: dict[str, _LossSums] = {}
        self._described_split = split if experiment.is_fold else None
        self.predictions: list[dict[str, Any]] = []
        predicts = experiment.is_fold and type(self._task).postprocess is not Task.postprocess
        self._tiles: dict[str, Tiles] = {}
        self._postprocesses = bool(self._metrics[split] or self._gallery or predicts)
        self._step = tracing.to_graph(self._distributed_step, runtime)

    def evaluate(
        self, split: str, after_batch: Callable[[int, int], None], max_batches: int | None
    ) -> Evaluation:
        bundle = self._bundle
        if split not in self._metrics:
            self._metrics[split] = MetricSet(self._task.metrics(training=False), bundle, split)
        metrics = self._metrics[split]
        metrics.reset()
        total = -(-len(self._find_rows(split)) // self._batch_size)
        count = min(total, max_batches or bundle.config.eval_batches or total)
        losses = self._losses[split] = _LossSums()
        if describes := split == self._described_split:
            self.predictions = []
        indices = self._indices[split] = []
        self._predicted.pop(split, None)
        if gallery := self._gallery if split == self._pictured_split else None:
            gallery.reset()
        with closing(self._run_batches(split, count, after_batch)) as outputs:
            for output in self._merge_tiles(split, outputs) if self._tiles else outputs:
                losses.add(output)
                for name, loss in losses.sums.items():
                    if not math.isfinite(loss) and max_batches is None:
                        name = bundle.prefix + name
                        raise DivergedError(f"The loss {name!r} is {loss} in evaluation.")
                metrics.update(output.metric_inputs)
                indices.append(output.index)
                if gallery:
                    worst = losses.rate_last_batch(self._task.loss_weights())
                    gallery.add(output.index, worst, output.metric_inputs[1])
                if describes:
                    examples = [bundle.splits[split][index] for index in output.index.tolist()]
                    self.predictions += describe_batch(
                        self._task, bundle, examples, output.metric_inputs
                    )
        means = {bundle.prefix + k: v for k, v in losses.means(self._task.loss_weights()).items()}
        evaluation = Evaluation(metrics.result() | means, {}, {})
        if gallery:
            self._draw(split, gallery, evaluation)
        if split == self._pictured_split:
            evaluation.pictures.update({self._name(k): x for k, x in metrics.pictures().items()})
        return evaluation

    def per_example_predictions(self, split: str) -> tuple[np.ndarray, list[Predictions]]:
        """Leaves out those whose rows are not the examples."""
        indices = np.concatenate(self._indices[split] or [np.zeros(0, int)])
        if split not in self._predicted:
            kept = self._metrics[split].per_example_predictions() if len(indices) else []
            self._predicted[split] = [x for x in kept if x.examples == len(indices)]
        return indices, self._predicted[split]

    def per_example_statistics(self, split: str) -> list[Statistic]:
        losses = self._losses[split].to_statistics(self._task.loss_weights())
        return [*self._metrics[split].per_example_statistics(), *losses]

    def _find_rows(self, split: str) -> Examples:
        """Returns what fills the rows of the batches: the examples, or their tiles."""
        task, bundle = self._task, self._bundle
        if not (isinstance(task, PredictsOnTiles) and task.is_tiled):
            return bundle.examples_to_load(split)
        if split not in self._tiles:
            self._tiles[split] = Tiles(bundle.splits[split], task, bundle.spec)
        return self._tiles[split]

    def _merge_tiles(self, split: str, outputs: Iterable[_EvalOutput]) -> Iterator[_EvalOutput]:
        """Yields a batch of one for each example. Its losses and counts are its tiles' sums."""
        tiles, bundle, task = self._tiles[split], self._bundle, cast(PredictsOnTiles, self._task)
        rows = (
            tf.nest.map_structure(itemgetter(row), output)
            for output in outputs
            for row in range(len(output.index))
        )
        for owner, group in groupby(rows, lambda row: int(tiles.owners[row.index])):
            own, index = list(group), np.array([owner])
            merged = task.merge_tiles(
                *(bundle.splits[split][owner], bundle.spec),
                *([tiles.tiles[x.index] for x in own], [x.metric_inputs[1] for x in own]),
            )
            yield _EvalOutput(
                index,
                {k: np.array([sum(x.losses[k] for x in own)]) for k in own[0].losses},
                {k: np.array([sum(x.counts.get(k, 1) for x in own)]) for k in own[0].losses},
                {name: offset[None] for name, offset in own[0].count_offsets.items()},
                (index, {name: values[None] for name, values in merged.items()}),
            )

    def _run_batches(
        self, split: str, count: int, after_batch: Callable[[int, int], None]
    ) -> Generator[_EvalOutput]:
        """Yields each batch's valid rows, while another thread has the device work on the next."""
        devices, examples = self._runtime.devices, self._find_rows(split)
        if isinstance(examples, TFDataFunction):
            batches = tf_data_feed.evaluation_batches(examples, self._batch_size, devices.shard)
        else:
            if split not in self._batches:
                size, shard = self._batch_size, devices.shard
                self._batches[split] = inputs.make_eval_batches(
                    self._bundle, split, size, shard, examples
                )
            batches = inputs.stream_batches(self._batches[split], count, self._pool)

        def run(number: int) -> _EvalOutput:
            rng = make_rng(self._experiment.config.seed, "evaluation", number)
            output = self._step(devices.place(Feed.create(next(batches), rng, devices.shard)))
            index = output.index.numpy()[: len(examples) - number * self._batch_size]
            rows = np.flatnonzero(index >= 0)
            return tf.nest.map_structure(lambda x: x.numpy()[rows], output)  # type: ignore[no-any-return]

        with closing(batches), ThreadPoolExecutor(1, "muster-evaluation") as device:
            upcoming = partial(run, 0)  # It may trace the user's code, which stays on this thread.
            for done in range(1, count + 1):
                output = upcoming()
                after_batch(done, count)  # It may use a collective, so no batch is under way.
                upcoming = partial(run, done)
                if done < count and not self._runtime.eager:
                    upcoming = partial(device.submit(upcoming).result)
                if len(output.index):
                    yield output

    def _draw(self, split: str, gallery: Gallery, evaluation: Evaluation) -> None:
        goal = self._experiment.trainer.picture_threshold
        spec = add_thresholds(self._bundle.spec, self.per_example_predictions(split)[1], goal)
        for name, index, prediction in gallery:
            arguments = self._bundle.splits[split][index], prediction, spec
            if (picture := self._task.picture(*arguments)) is not None:
                evaluation.pictures[self._name(name)] = picture
            if caption := self._task.write_caption(*arguments):
                evaluation.captions[self._name(name)] = caption

    def _name(self, picture: str) -> str:
        return self._bundle.prefix.replace("/", "-") + picture

    def _distributed_step(self, feed: Feed) -> Any:
        devices, runtime = self._runtime.devices, self._runtime
        # Each replica compiles a function of its own, which reads that replica's variables.
        outputs = devices.run(lambda x: tracing.jit_compile(self._replica_step, runtime)(x), feed)
        return devices.gather(outputs)

    def _replica_step(self, feed: Feed) -> _EvalOutput:
        task, model, metric_inputs = self._task, self._model, ()
        with seed_scope(feed.target_seeds):
            batch = tracing.call(task.targets, model, feed.batch, training=False)
        with seed_scope(feed.model_seeds):
            partitioned = self._runtime.devices.partition(batch, training=False)
            outputs = forward(task, model, partitioned, training=False)
            losses = check_losses(tracing.call(task.losses, batch, outputs), batch, task)
            if self._postprocesses:
                metric_inputs = tracing.call(task.postprocess, model, batch, outputs)
        check_batch_axis(metric_inputs, batch)
        counts = tracing.call(task.counts, batch)
        per_example = {name: tf.cast(c.per_example, tf.float32) for name, c in counts.items()}
        offsets = {name: tf.fill(batch["index"].shape, float(c.plus)) for name, c in counts.items()}
        return _EvalOutput(feed.batch["index"], losses, per_example, offsets, metric_inputs)


class _LossSums:
    """Computes the losses as if the whole split were one batch."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self._divisors: dict[str, float] = defaultdict(float)
        self._offsets: dict[str, float] = {}
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)  # [example, (loss, count)]

    def add(self, output: _EvalOutput) -> None:
        for name, values in output.losses.items():
            self.sums[name] += float(values.sum(dtype=np.float64))
            counts = output.counts.get(name, np.ones(len(values)))
            self._divisors[name] += float(counts.sum(dtype=np.float64))
            self._rows[name].append(np.column_stack([values, counts]).astype(np.float32))
        self._offsets = {name: float(rows[0]) for name, rows in output.count_offsets.items()}

    def rate_last_batch(self, weights: Mapping[str, float]) -> np.ndarray:
        """Returns each example's total loss, as if it were a batch of its own."""
        last = {name: rows[-1] for name, rows in self._rows.items()}
        return np.asarray(
            sum(weights.get(name, 1) * x[:, 0] / np.maximum(x[:, 1], 1) for name, x in last.items())
        )

    def means(self, weights: Mapping[str, float]) -> MetricValues:
        divisors = {name: n + self._offsets.get(name, 0.0) for name, n in self._divisors.items()}
        means = {name: self.sums[name] / n if n else 0.0 for name, n in divisors.items()}
        total = sum(weights.get(name, 1.0) * mean for name, mean in means.items())
        return {"loss": float(total), **{f"loss/{name}": mean for name, mean in means.items()}}

    def to_statistics(self, weights: Mapping[str, float]) -> list[Statistic]:
        if not (names := list(self._rows)):
            return []
        values, counts = np.stack([np.concatenate(self._rows[x]) for x in names]).T
        counts = counts + np.array([self._offsets.get(x, 0) for x in names], np.float32) / len(
            counts
        )
        # A metric is the mean of its cells, and the total loss their weighted sum.
        factors = np.array([weights.get(name, 1) for name in names], np.float32) * len(names)
        return [
            Ratio.of_tables({"loss": range(len(names))}, values * factors, counts),
            Ratio.of_tables({f"loss/{x}": [i] for i, x in enumerate(names)}, values, counts),
        ]
