"""Solves many linear assignment problems at once, with static shapes, so that XLA compiles it.

The method is that of shortest augmenting paths (Jonker and Volgenant, 1987). Indices are floats,
since without XLA a GPU leaves most int32 ops to the host.
"""

from __future__ import annotations

import math
from functools import partial

from muster import tf

_NONE = -1.0


def solve(costs: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Returns [problem, column]: the row that each column gets at the least total cost, or -1.

    Args:
        costs: [problem, row, column].
        counts: [problem], as floats: how many of the first rows to assign. At most the columns.
    """
    costs = tf.stop_gradient(tf.where(tf.math.is_finite(costs), costs, 0.0))  # or it might not end
    problems, _, columns = costs.shape
    places, counts = tf.range(columns, dtype=tf.float32), tf.minimum(counts, columns)[:, None]
    loop = partial(tf.while_loop, parallel_iterations=1)

    def pick(values: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(places == column, values, 0.0), axis=1, keepdims=True)

    def add_row(row: tf.Tensor, owners: tf.Tensor, prices: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def owner_of(column: tf.Tensor) -> tf.Tensor:
            return tf.where(column < 0, row, pick(owners, column))

        def visit(is_open: tf.Tensor, column: tf.Tensor, *search: tf.Tensor) -> list[tf.Tensor]:
            """Dijkstra's step: go on from the owner of the nearest column, until one is free."""
            distances, previous, is_seen = search
            current = tf.cast(tf.maximum(owner_of(column)[:, 0], 0.0), tf.int64)
            reduced = tf.gather(costs, current, batch_dims=1) - prices
            through = pick(distances, column) + reduced - pick(reduced, column)
            is_nearer = is_open & ~is_seen & (through < distances)
            distances = tf.where(is_nearer, through, distances)
            previous = tf.where(is_nearer, column, previous)
            nearest = tf.argmin(tf.where(is_seen, math.inf, distances), axis=1)[:, None]
            column = tf.where(is_open, tf.cast(nearest, tf.float32), column)
            is_seen |= places == column
            return [is_open & (pick(owners, column) >= 0), column, distances, previous, is_seen]

        def hand_over(column: tf.Tensor, new_owners: tf.Tensor) -> list[tf.Tensor]:
            before = tf.where(column < 0, _NONE, pick(previous, column))
            return [before, tf.where(places == column, owner_of(before), new_owners)]

        table = partial(tf.fill, [problems, columns])
        start = [row < counts, tf.fill([problems, 1], _NONE), table(math.inf), table(_NONE)]
        _, free, distances, previous, is_seen = loop(
            lambda is_open, *_: tf.reduce_any(is_open), visit, [*start, table(0.0) > 0]
        )
        _, new_owners = loop(lambda at, _: tf.reduce_any(at >= 0), hand_over, [free, owners])
        changes = tf.where(is_seen, distances - pick(distances, free), 0.0)
        return row + 1, new_owners, prices + changes

    start = (tf.constant(0.0), tf.fill([problems, columns], _NONE), tf.zeros([problems, columns]))
    _, owners, _ = loop(lambda row, *_: row < tf.reduce_max(counts), add_row, start)
    return tf.cast(tf.stop_gradient(owners), tf.int64)
