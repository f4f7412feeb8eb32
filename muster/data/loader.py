"""Builds batches. The seed and the step alone determine a batch's examples and augmentation."""

from __future__ import annotations

import abc
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from muster.contracts import DataError, DataSpec, Example, Examples, Problem, Task
from muster.contracts.data import BadExampleError
from muster.contracts.seeds import make_rng
from muster.contracts.stream import POSITION, StreamPosition
from muster.data.collate import Arrays as Arrays
from muster.data.collate import Layout, aligned_block, collate, write_row
from muster.data.columns import Columns
from muster.data.splits import Mixture
from muster.data.tf_dataset import ReadyExample, TFDataAdapter

_Key = TypeVar("_Key")
_Loaded = TypeVar("_Loaded")

Prepare = Callable[[Example, np.random.Generator | None], Example]

# Gathering this many bytes takes about as long as handing the job to a thread.
_SMALL_BYTES = 2**20
# With half of the examples bad, this many draws never all fail. With 99%, they often do.
_REPLACEMENT_DRAWS = 100
_SORTED_BATCHES = 50


@dataclass(frozen=True)
class TaskPrepare:
    """A task's `prepare` with its spec, and nothing else that a worker would have to be sent."""

    task: Task
    spec: DataSpec

    @classmethod
    def of(cls, task: Task, spec: DataSpec) -> TaskPrepare | None:
        """Returns None if the task takes its examples as they are."""
        return cls(task, spec) if task.needs_prepare(spec) else None

    def __call__(self, example: Example, rng: np.random.Generator | None) -> Example:
        if isinstance(example, ReadyExample):
            return example
        return self.task.prepare(example, self.spec, rng)


@dataclass(frozen=True)
class ShardSpec:
    """The replicas that this process feeds: `count` of `total`, starting at index `first`."""

    first: int = 0
    count: int = 1
    total: int = 1

    def select(self, items: np.ndarray) -> np.ndarray:
        """Splits the last axis into one row per replica, and returns this process's rows."""
        rows = items.reshape(*items.shape[:-1], self.total, -1)
        return np.moveaxis(rows, -2, 0)[self.first : self.first + self.count]


class Rows(NamedTuple):
    """Consecutive rows of a batch from `start` on: their examples, and places in the stream."""

    start: int
    indices: list[int]
    positions: list[int]

    def part(self, start: int, stop: int | None = None) -> Rows:
        return Rows(self.start + start, self.indices[start:stop], self.positions[start:stop])


@dataclass
class Outcome:
    """What preparing some rows has produced, apart from the arrays that it wrote.

    Attributes:
        misfits: The examples whose shapes or types are not those of the arrays, by row.
        replaced: The `index` of each row whose own example was bad.
        problems: What was wrong with the bad examples.
        seconds_per_row: The time that it took.
    """

    misfits: dict[int, Example] = field(default_factory=dict)
    replaced: dict[int, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    seconds_per_row: float = 0.0


class Batches(abc.ABC):
    """Numbered batches, of which any thread or process can prepare any rows.

    Args:
        examples: The split.
        prepare: None takes the examples as they are.
        shape: The leading axes of a batch.
        seed: With `name`, selects the random streams.
        name: The suffix of the streams' names.
        label: What errors call the split.
        report: Is told of each bad example, in the process that finishes the batch.

    Attributes:
        in_order: Whether the examples can be read only one after another.
        is_gathered: Whether a batch is copied from arrays, with no Python for each example.
        is_small: Whether that takes too little time to be worth a thread.
    """

    def __init__(
        self,
        examples: Examples,
        prepare: Prepare | None,
        shape: tuple[int, ...],
        seed: int,
        name: str,
        label: str,
        report: Callable[[Problem], None] | None,
    ) -> None:
        self.examples, self.shape, self.label = examples, shape, label
        self._prepare, self._seed, self._name, self._report = prepare, seed, name, report
        self._columns = None if prepare else Columns.find(examples)
        self.in_order = isinstance(examples, TFDataAdapter)
        self.is_gathered = self._columns is not None
        row_bytes = self._columns.row_bytes if self._columns else math.inf
        self.is_small = row_bytes * math.prod(shape) <= _SMALL_BYTES

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what only the process that plans and finishes the batches needs."""
        return vars(self) | {"_report": None, "_order": None, "_example_lengths": None}

    @abc.abstractmethod
    def _locate(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index and the position in the stream of each of a batch's rows."""

    @abc.abstractmethod
    def _rng(self, position: int) -> np.random.Generator | None:
        """Returns the generator that `prepare` gets at a position."""

    @abc.abstractmethod
    def _replacements(self, position: int) -> np.ndarray | int:
        """Returns the indices that may replace a bad example, or their number if all may."""

    @abc.abstractmethod
    def _replaced_index(self, replacement: int) -> int:
        """Returns the `index` of a row that holds a replacement."""

    def __getitem__(self, number: int) -> Arrays:
        if self._columns and self.is_small:
            indices = self._locate(number)[0].reshape(self.shape)
            return {"index": indices.astype(np.int32), **self._columns.gather(indices)}
        rows = self.rows(number)
        layout, first = self.read_first(rows)
        arrays = layout.view(aligned_block(layout.nbytes))
        return self.finish(arrays, rows, [first, self.fill(arrays, rows.part(1))])

    def rows(self, number: int) -> Rows:
        indices, positions = self._locate(number)
        return Rows(0, indices.tolist(), positions.tolist())

    def read_first(self, rows: Rows) -> tuple[Layout, Outcome]:
        """Prepares a batch's first row, to learn the layout. The outcome holds the example."""
        outcome, began = Outcome(), time.perf_counter()
        index, position = rows.indices[0], rows.positions[0]
        example = self._read(0, index, position, self._rng(position), outcome)
        layout = Layout.of(example, index, self.shape)
        # A copy, in case `prepare` writes its next result into the same arrays.
        outcome.misfits[0] = {name: np.array(value) for name, value in example.items()}
        outcome.seconds_per_row = time.perf_counter() - began
        return layout, outcome

    def fill(self, arrays: Arrays, rows: Rows) -> Outcome:
        """Prepares rows, and writes them into a batch's arrays from `Layout.view`."""
        outcome, began = Outcome(), time.perf_counter()
        if self._columns:
            self._gather(self._columns, arrays, rows)
        else:
            self._prepare_each(arrays, rows, outcome)
        outcome.seconds_per_row = (time.perf_counter() - began) / max(len(rows.indices), 1)
        return outcome

    def finish(self, arrays: Arrays, rows: Rows, outcomes: Sequence[Outcome]) -> Arrays:
        """Returns the batch, once all of its rows have been filled."""
        indices, per_replica = np.array(rows.indices, np.int32), math.prod(self.shape[1:])
        misfits = {}
        for outcome in outcomes:
            for row, index in outcome.replaced.items():
                indices[row] = index
            for row, example in outcome.misfits.items():
                if not write_row(arrays, divmod(row, per_replica), example):
                    misfits[row] = example
            if self._report:
                for problem in outcome.problems:
                    self._report(problem)
        if not misfits:
            shaped = {name: x.reshape(self.shape + x.shape[2:]) for name, x in arrays.items()}
            return {"index": indices.reshape(self.shape), **shaped}
        examples = [
            misfits.get(row, {name: x[divmod(row, per_replica)] for name, x in arrays.items()})
            for row in range(len(indices))
        ]
        return collate(examples, indices.reshape(self.shape))

    def _gather(self, columns: Columns, arrays: Arrays, rows: Rows) -> None:
        indices, per_replica = np.array(rows.indices), math.prod(self.shape[1:])
        replica, row = divmod(rows.start, per_replica)
        while len(indices):
            part, indices = np.split(indices, [per_replica - row])
            targets = {name: x[replica, row : row + len(part)] for name, x in arrays.items()}
            columns.gather_into(targets, part)
            replica, row = replica + 1, 0

    def _prepare_each(self, arrays: Arrays, rows: Rows, outcome: Outcome) -> None:
        per_replica, last = math.prod(self.shape[1:]), (-1, -1)
        # Creating the generators in a loop of their own is faster, because of the CPU's caches.
        rngs = [self._rng(position) for position in rows.positions]
        # A tf.data.Dataset must be read in the order of the stream.
        for offset in sorted(range(len(rngs)), key=rows.positions.__getitem__):
            row, position = rows.start + offset, rows.positions[offset]
            if position != last[0]:
                example = self._read(row, rows.indices[offset], position, rngs[offset], outcome)
                last = position, row
            elif last[1] in outcome.replaced:  # Padding repeats the last example.
                outcome.replaced[row] = outcome.replaced[last[1]]
            if not write_row(arrays, divmod(row, per_replica), example):
                outcome.misfits[row] = dict(example)

    def _read(
        self, row: int, index: int, position: int, rng: np.random.Generator | None, outcome: Outcome
    ) -> Example:
        """Returns a prepared example, or another one if it is bad."""
        try:
            return self._prepared(index, position, rng)
        except BadExampleError as error:
            outcome.problems.append(problem := error.problem)
        draw = make_rng(self._seed, f"replace{self._name}", position)
        for other in dict.fromkeys(draw.choice(self._replacements(position), _REPLACEMENT_DRAWS)):
            try:
                example = self._prepared(int(other), position, self._rng(position))
            except BadExampleError as error:
                outcome.problems.append(error.problem)
            else:
                outcome.replaced[row] = self._replaced_index(int(other))
                return example
        raise DataError(
            f"Nearly all examples of {self.label} are bad: {_REPLACEMENT_DRAWS} random draws "
            f"found none to replace {problem.file} ({problem.detail}).\n"
            "  `muster inspect` lists them."
        )

    def _stream_position(self, position: int) -> StreamPosition | None:
        return None

    def _prepared(self, index: int, position: int, rng: np.random.Generator | None) -> Example:
        token = POSITION.set(self._stream_position(position))
        try:
            example = self.examples[index]
            return self._prepare(example, rng) if self._prepare else example
        except BadExampleError:
            raise
        except Exception as error:
            where = f"in example {index} of {self.label}"
            if error.args == (str(error),):  # Notes appear only in a traceback.
                error.args = (f"{error} ({where})",)
            else:
                error.add_note(f"Raised {where}.")
            raise
        finally:
            POSITION.reset(token)


class _Group(NamedTuple):
    """Examples with epochs of their own, and the local rows that they fill in each step."""

    indices: np.ndarray
    rows: np.ndarray
    draws: np.ndarray  # For each of those rows, which of the group's draws in the step it gets.
    per_step: int


class TrainBatches(Batches):
    """The training batch of each step. Every epoch is a permutation drawn from the seed.

    A step's arrays have the leading axes [local replica, micro-batch, example]. A bad example is
    replaced by one of its group that depends only on the seed and the position. `length` is the
    number of batches in the whole schedule. With `example_lengths`, a batch's are similar.
    """

    def __init__(
        self,
        examples: Examples,
        prepare: Prepare | None,
        seed: int,
        batch_size: int,
        accumulate: int,
        shard: ShardSpec,
        name: str = "",
        label: str = "the data",
        report: Callable[[Problem], None] | None = None,
        length: float = math.inf,
        example_lengths: np.ndarray | None = None,
    ) -> None:
        self._example_lengths = example_lengths
        self._step_size, self._length = accumulate * batch_size, length
        offsets = shard.select(np.arange(self._step_size).reshape(accumulate, batch_size))
        super().__init__(examples, prepare, offsets.shape, seed, name, label, report)
        self._offsets = offsets.ravel()
        groups, counts = [np.arange(len(examples))], [batch_size]
        if isinstance(examples, Mixture):
            groups = list(examples.groups.values())
            counts = list(examples.counts(batch_size).values())
        # Interleave the groups of a mixture, so that every replica gets examples from each.
        slots = [(group, i) for group, count in enumerate(counts) for i in range(count)]
        slots.sort(key=lambda slot: (slot[1] + 0.5) / counts[slot[0]])
        self._slot_groups, ranks = np.array(slots).T
        micro_batch, slot = np.divmod(self._offsets, batch_size)
        self._groups = []
        for number, (indices, count) in enumerate(zip(groups, counts, strict=True)):
            rows = np.flatnonzero(self._slot_groups[slot] == number)
            draws = micro_batch[rows] * count + ranks[slot[rows]]
            self._groups.append(_Group(indices, rows, draws, accumulate * count))
        self._order = lru_cache(4 * len(groups))(self._permutation)

    def _permutation(self, epoch: int, group: int = 0) -> np.ndarray:
        if self.in_order:
            return self._groups[group].indices
        rng = make_rng(self._seed, f"order{self._name}{group or ''}", epoch)
        order, size = rng.permutation(self._groups[group].indices), self._groups[group].per_step
        if self._example_lengths is not None:
            whole = order[-epoch * len(order) % size :]  # The first batch began in the last epoch.
            _group_by_length(whole[: len(whole) // size * size], self._example_lengths, size, rng)
        return order

    def _locate(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        indices = np.empty(len(self._offsets), np.int64)
        for which, group in enumerate(self._groups):
            first, start = divmod(number * group.per_step, len(group.indices))
            last = first + (start + group.per_step - 1) // len(group.indices)
            epochs = [self._order(epoch, which) for epoch in range(first, last + 1)]
            order = epochs[0] if first == last else np.concatenate(epochs)
            indices[group.rows] = order[start:][group.draws]
        return indices, number * self._step_size + self._offsets

    def _rng(self, position: int) -> np.random.Generator | None:
        return make_rng(self._seed, f"augment{self._name}", position) if self._prepare else None

    def _stream_position(self, position: int) -> StreamPosition:
        progress = position // self._step_size / self._length
        return StreamPosition(progress, partial(self._sample, position))

    def _sample(self, position: int, rng: np.random.Generator) -> Example:
        if self.in_order:
            raise DataError(
                "A transform asks for other examples, and a tf.data.Dataset has no index."
            )
        indices = self._replacements(position)
        return self.examples[int(indices[rng.integers(len(indices))])]

    def _replacements(self, position: int) -> np.ndarray:
        return self._groups[int(self._slot_groups[position % len(self._slot_groups)])].indices

    def _replaced_index(self, replacement: int) -> int:
        return replacement


def _group_by_length(
    order: np.ndarray, lengths: np.ndarray, size: int, rng: np.random.Generator
) -> None:
    """Sorts runs of several batches by length, and then shuffles the batches, in place."""
    count = len(order) // size
    runs = np.arange(len(order)) // (size * min(count // 4 + 1, _SORTED_BATCHES))
    batches = order[np.lexsort((lengths[order], runs))].reshape(count, size)
    order[:] = batches[rng.permutation(count)].ravel()


class EvalBatches(Batches):
    """Batches with each example once, in order, and the leading axes [local replica, example].

    The last batch is padded with copies of the last example, which the caller must drop. It must
    also drop a row with the `index` -1, where a good example stands in for a bad one.
    """

    def __init__(
        self,
        examples: Examples,
        prepare: Prepare | None,
        batch_size: int,
        shard: ShardSpec,
        label: str = "the data",
        report: Callable[[Problem], None] | None = None,
    ) -> None:
        offsets = shard.select(np.arange(batch_size))
        super().__init__(examples, prepare, offsets.shape, 0, "/evaluation", label, report)
        self._size, self._offsets = batch_size, offsets.ravel()

    def __len__(self) -> int:
        return -(-len(self.examples) // self._size)

    def count_valid(self, number: int) -> int:
        """Returns the number of examples in a batch that are not padding."""
        return min(self._size, len(self.examples) - number * self._size)

    def _locate(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        indices = np.minimum(number * self._size + self._offsets, len(self.examples) - 1)
        return indices, indices

    def _rng(self, position: int) -> None:
        return None

    def _replacements(self, position: int) -> int:
        return len(self.examples)

    def _replaced_index(self, replacement: int) -> int:
        return -1


def prefetch(
    load: Callable[[_Key], _Loaded], keys: Iterable[_Key], threads: int
) -> Generator[_Loaded]:
    """Yields `load(key)` for each key in order, computed ahead on threads. Close it when done."""
    keys = iter(keys)
    pending: deque[Future[_Loaded]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="muster-input")
    try:
        while True:
            next_keys = itertools.islice(keys, threads + 2 - len(pending))
            pending.extend(pool.submit(load, key) for key in next_keys)
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
