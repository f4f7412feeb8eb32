"""Decides which examples are held out."""

from __future__ import annotations

import numpy as np

from muster.contracts.seeds import make_rng
from muster.data.holdout.identity import ClassPairs


def choose_held_out(
    keys: np.ndarray, pairs: ClassPairs | None, fraction: float, seed: int
) -> np.ndarray:
    """Returns whether each example is held out. Those with equal keys stay together.

    A key's side depends only on itself and the seed, unless a class would otherwise be missing
    from a side. Then the key of that class that is nearest to the other side crosses over.
    """
    distinct, units = np.unique(keys, return_inverse=True)
    draws = draw_uniform(distinct, seed)
    held = draws < fraction
    if pairs and len(pairs.rows):
        _cover_classes(held, draws, units[pairs.rows], pairs.classes.astype(np.int64))
    if held.all():
        held[draws.argmax()] = False
    elif not held.any():
        held[draws.argmin()] = True
    return np.asarray(held[units])


def join_groups(groups: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Returns keys in which the groups that have an identical example in common are one."""
    group_keys, group_rows = np.unique(groups, return_inverse=True)
    content_keys, content_rows = np.unique(contents, return_inverse=True)
    if len(content_keys) == len(contents):
        return groups
    from scipy.sparse import coo_array, csgraph

    size, ends = len(group_keys) + len(content_keys), (group_rows, content_rows + len(group_keys))
    _, components = csgraph.connected_components(
        coo_array((np.ones(len(groups)), ends), (size,) * 2)
    )
    _, firsts = np.unique(components, return_index=True)  # Each is its component's lowest group.
    return np.asarray(group_keys[firsts[components[group_rows]]])


def draw_uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """Mixes each key with the seed, by SplitMix64's finalizer, into a number from 0 to 1."""
    x = keys ^ np.uint64(make_rng(seed, "holdout").bit_generator.random_raw())
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((x ^ (x >> np.uint64(31))) / 2.0**64)


def _cover_classes(
    held: np.ndarray, draws: np.ndarray, units: np.ndarray, classes: np.ndarray
) -> None:
    """Gives each class a unit in training, and then one in validation if training can spare it."""
    count = int(classes.max()) + 1
    units, classes = np.divmod(np.unique(units * count + classes), count)  # They ascend by unit.
    by_class = np.lexsort((draws[units], classes))
    starts = np.searchsorted(classes[by_class], np.arange(count + 1))
    totals, in_training = np.diff(starts), np.bincount(classes[~held[units]], minlength=count)

    if 2 * (totals == 1).sum() > len(held):  # Nearly nothing would be left to hold out.
        return

    def classes_of(unit: int) -> np.ndarray:
        return classes[slice(*np.searchsorted(units, [unit, unit + 1]))]

    for label in np.flatnonzero(totals).tolist():
        if not in_training[label]:
            held[unit := units[by_class[starts[label + 1] - 1]]] = False
            in_training[classes_of(unit)] += 1
    for label in np.flatnonzero(totals).tolist():
        if in_training[label] == totals[label]:
            members = units[by_class[starts[label] : starts[label + 1]]]
            spare = (unit for unit in members if (in_training[classes_of(unit)] > 1).all())
            if (unit := next(spare, None)) is not None:
                held[unit] = True
                in_training[classes_of(unit)] -= 1
