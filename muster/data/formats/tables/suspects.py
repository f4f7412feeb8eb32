"""Finds the columns that look like an id, or that give the target away."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from muster.contracts import Problem

_MIN_ROWS, _MAX_ROWS = 20, 100_000
_ID_TITLE = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|no|number|uuid))$|[a-z]I[dD]$")
_NUMBER_WITH_UNIT = re.compile(r"\W{0,2}[\d.,]+\s?[^\d\s]{0,4}")
_MAX_UNEXPLAINED = 0.01


def find(
    number_titles: Sequence[str],
    category_titles: Sequence[str],
    numbers: np.ndarray,
    categories: np.ndarray,
    labels: np.ndarray,
) -> list[Problem]:
    if len(labels) < _MIN_ROWS:
        return []
    rows, problems = np.random.default_rng(0).permutation(len(labels))[:_MAX_ROWS], []
    columns = zip([*number_titles, *category_titles], [*numbers.T, *categories.T], strict=True)
    for title, column in columns:
        advice = "To leave it out, add it to data.ignore"
        distinct, codes = np.unique(column[rows], return_inverse=True)
        if has_units(distinct):
            kind, advice = (
                "column of numbers with units, taken as categories",
                f"as in {distinct[-1]!r}",
            )
        elif len(distinct) > 0.95 * len(rows) and _may_be_id(title, column):
            kind = "column that looks like an id, kept"
        elif _gives_away(codes, labels[rows], is_ordered=column.dtype != object):
            kind = "column that gives the target away, kept"
        else:
            continue
        problems.append(Problem(kind, title, advice, bad=False))
    return problems


def has_units(distinct: np.ndarray) -> bool:
    if distinct.dtype != object or len(distinct) < _MIN_ROWS:
        return False
    return sum(bool(_NUMBER_WITH_UNIT.fullmatch(x)) for x in distinct) > 0.9 * len(distinct)


def _may_be_id(title: str, column: np.ndarray) -> bool:
    if column.dtype == object:
        return True
    is_dense = np.ptp(column) < 2 * len(column)
    return bool((column % 1 == 0).all() and (is_dense or _ID_TITLE.search(title)))


def _gives_away(codes: np.ndarray, labels: np.ndarray, *, is_ordered: bool) -> bool:
    """Whether rows that are neighbours in this column have all but equal labels.

    The rows are in random order, so their own neighbours show how much labels differ by chance.
    """
    order = np.argsort(codes, kind="stable")
    are_comparable = is_ordered | (np.diff(codes[order]) == 0)
    if 2 * are_comparable.sum() < len(codes):
        return False
    steps, by_chance = np.diff(labels[order], axis=0)[are_comparable], np.diff(labels, axis=0)
    if labels.dtype.kind == "f":
        return bool(((steps**2).mean(0) < _MAX_UNEXPLAINED * (by_chance**2).mean(0)).any())
    boundaries = (len(np.unique(labels)) - 1) * is_ordered
    return bool(
        np.count_nonzero(steps) - boundaries < _MAX_UNEXPLAINED * np.count_nonzero(by_chance)
    )
