"""The inputs of each training step: a batch for each task that trains in it."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING

from muster.config.run_config import TaskName
from muster.contracts import DataError, Examples, Problem
from muster.data.loader import Arrays, EvalBatches, ShardSpec, TaskPrepare, TrainBatches
from muster.engine.experiment import Experiment
from muster.engine.task_bundle import TaskBundle
from muster.engine.workers.pool import InputPool

if TYPE_CHECKING:
    from muster.engine.loop.loop_state import LoopState

StepBatch = dict[str, dict[TaskName, Arrays]]
"""By split and task, arrays with the leading axes [local replica, micro-batch, example]."""

_WARNED_PROBLEMS = 5
_PROBED_STEPS = 1000

log = logging.getLogger("muster")


def stream_name(task: TaskName, split: str) -> str:
    """Returns the suffix of the random streams of a task's split. Stored runs depend on it."""
    return (task or "") + ("" if split == "train" else f"/{split}")


class StepLoader:
    """Loads any batch of any task, by default from each split that one of the updates reads."""

    def __init__(
        self,
        experiment: Experiment,
        shard: ShardSpec,
        accumulate: int,
        splits: Sequence[str] = (),
        schedule_steps: int = 0,
    ) -> None:
        lengths = _count_batches(experiment, schedule_steps)
        self._streams = {
            split: {
                task: TrainBatches(
                    bundle.examples_to_load(split),
                    TaskPrepare.of(bundle.task, bundle.spec),
                    experiment.config.seed,
                    bundle.batch_size(experiment.trainer, training=True),
                    accumulate,
                    shard,
                    stream_name(task, split),
                    _label(bundle, split),
                    partial(_record_problem, bundle),
                    lengths.get(task, math.inf),
                    bundle.train_lengths if split == "train" else None,
                )
                for task, bundle in experiment.tasks.items()
            }
            for split in splits or dict.fromkeys(update.split for update in experiment.updates)
        }
        streams = [x for split in self._streams.values() for x in split.values()]
        self._is_small = all(x.is_small for x in streams)
        self.needs_no_workers = all(x.is_gathered or x.in_order for x in streams)

    def load(self, positions: Mapping[TaskName, int]) -> StepBatch:
        """Takes the number of the batch for each task that trains in the step."""
        return {
            split: {task: streams[task][position] for task, position in positions.items()}
            for split, streams in self._streams.items()
        }

    def stream(
        self, steps: Iterable[Mapping[TaskName, int]], pool: InputPool
    ) -> Generator[StepBatch]:
        """Yields what `load` returns for each of the steps, prepared ahead."""
        if self._is_small:
            yield from map(self.load, steps)
            return
        ahead, behind = tee(steps)
        splits = self._streams
        requests = ([(x[task], n) for x in splits.values() for task, n in s.items()] for s in ahead)
        with closing(pool.stream(requests)) as results:
            for tasks, batches in zip(behind, map(iter, results), strict=True):
                yield {split: {task: next(batches) for task in tasks} for split in splits}


def _count_batches(experiment: Experiment, steps: int) -> dict[TaskName, float]:
    """Returns how many batches each task takes in a schedule. For sampled tasks, an estimate."""
    probes = range(0, steps, -(-steps // _PROBED_STEPS) or 1)
    counts = Counter(task for step in probes for task in experiment.sample_tasks(step, steps))
    return {task: steps * count / len(probes) for task, count in counts.items()}


def dataset_batches(
    experiment: Experiment,
    shard: ShardSpec,
    pool: InputPool,
    progress: LoopState,
    schedule_steps: int,
) -> Generator[StepBatch]:
    """Yields the remaining steps' batches. A task's data advances only when it is sampled."""
    steps = range(progress.step, experiment.steps)
    counts = {task: progress.task_steps.get(task, 0) for task in experiment.tasks}

    def positions() -> Iterator[dict[TaskName, int]]:
        for step in steps:
            sampled = {task: counts[task] for task in experiment.sample_tasks(step, schedule_steps)}
            counts.update({task: position + 1 for task, position in sampled.items()})
            yield sampled

    loader = StepLoader(experiment, shard, experiment.trainer.accumulate, (), schedule_steps)
    if loader.needs_no_workers and (workers := experiment.trainer.input_workers) not in ("auto", 0):
        log.warning(
            "trainer.input_workers=%d: threads read this data, since it is arrays with nothing to "
            "prepare, or a tf.data.Dataset.",
            workers,
        )
    return loader.stream(positions(), pool)


def make_eval_batches(
    bundle: TaskBundle, split: str, size: int, shard: ShardSpec, rows: Examples | None = None
) -> EvalBatches:
    """`rows` stand in for the split's examples."""
    prepare, report = TaskPrepare.of(bundle.task, bundle.spec), partial(_record_problem, bundle)
    examples = bundle.splits[split] if rows is None else rows
    return EvalBatches(examples, prepare, size, shard, _label(bundle, split), report)


def stream_batches(batches: EvalBatches, count: int, pool: InputPool) -> Generator[Arrays]:
    """Yields the first `count` batches. A row to leave out has the `index` -1."""
    if batches.is_small:
        yield from map(batches.__getitem__, range(count))
        return
    with closing(pool.stream([(batches, number)] for number in range(count))) as results:
        yield from map(list.pop, results)


def _label(bundle: TaskBundle, split: str) -> str:
    return f"the {split} split" + (f" of {bundle.name}" if bundle.name else "")


def _record_problem(bundle: TaskBundle, problem: Problem) -> None:
    """Notes a bad example that a read has turned up, and warns of the first few."""
    if bundle.config.data_settings.bad_examples == "stop":
        key = f"tasks.{bundle.name}.data" if bundle.name else "data"
        raise DataError(f"{key}.bad_examples=stop, and {problem.file} is bad: {problem.detail}.")
    if problem in bundle.found_problems:
        return
    bundle.found_problems[problem] = None
    if (count := len(bundle.found_problems)) <= _WARNED_PROBLEMS:
        more = " Further ones are only listed in data.json." if count == _WARNED_PROBLEMS else ""
        log.warning("%s: %s (%s).%s", problem.kind, problem.file, problem.detail, more)
