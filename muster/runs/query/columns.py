"""Defines the columns by which runs are filtered, sorted and tabulated."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from muster.contracts import ConfigError
from muster.contracts.errors import suggest
from muster.runs.query.summary import RunSummary

if TYPE_CHECKING:
    import pandas

_RESULT = ("status", "rank", "score", "metric", "goal", "best_step", "step", "steps", "started")
_SPEED = ("examples_per_s", "input_wait")

FIXED: dict[str, Callable[[RunSummary], Any]] = {
    "run": attrgetter("path"),
    **{name: attrgetter(name) for name in (*_RESULT, *_SPEED, "tags", "ranking", "error")},
    "sweep": lambda run: run.sweep and run.sweep.path,
}
BEST_PREFIX, METRIC_PREFIX, TEST_PREFIX = PREFIXES = "best.", "metrics.", "test."


def make_getter(column: str) -> Callable[[RunSummary], Any]:
    """Returns a function that reads the column from a run, or gives None if the run lacks it."""
    if column in FIXED:
        return FIXED[column]
    if column.startswith(METRIC_PREFIX):
        metric = column.removeprefix(METRIC_PREFIX)
        return lambda run: run.metrics.get(metric)
    if column.startswith(BEST_PREFIX):
        metric = column.removeprefix(BEST_PREFIX)
        return lambda run: run.best_metrics.get(metric)
    if column.startswith(TEST_PREFIX):
        metric = column.removeprefix(TEST_PREFIX)
        return lambda run: run.test_metrics.get(metric)
    return lambda run: run.settings.get(column)


def is_measured(column: str) -> bool:
    """Returns whether the column holds numbers that vary between the repeats of a config."""
    return column in ("score", "best_step", "step", "steps", *_SPEED) or column.startswith(PREFIXES)


def setting_columns(runs: Sequence[RunSummary]) -> list[str]:
    return list({key: None for run in runs for key in run.settings})


def metric_columns(runs: Sequence[RunSummary], *prefixes: str) -> list[str]:
    """Returns those of the last, the best and the test evaluation, or those with `prefixes`."""
    validated = {name: None for run in runs for name in (*run.metrics, *run.best_metrics)}
    tested = {name: None for run in runs for name in run.test_metrics}
    names = {METRIC_PREFIX: validated, BEST_PREFIX: validated, TEST_PREFIX: tested}
    return [prefix + name for prefix in prefixes or names for name in names[prefix]]


def list_test_scores(runs: Sequence[RunSummary]) -> list[str]:
    """Returns the monitored metric on the test split, if any of the runs has been tested."""
    return list({f"{TEST_PREFIX}{x.metric}": None for x in runs if x.metric in x.test_metrics})


def all_columns(runs: Sequence[RunSummary]) -> list[str]:
    return list(dict.fromkeys([*FIXED, *setting_columns(runs), *metric_columns(runs)]))


def resolve(name: str, known: Sequence[str], flag: str) -> str:
    """Returns the column that `name` refers to. `AP50` is short for `best.AP50`."""
    for column in (name, BEST_PREFIX + name, name.removesuffix(".name")):
        if column in known:
            return column
    spelt_out = re.sub(r"\blr$", "learning_rate", name)
    hint = suggest(spelt_out, [column.removeprefix(BEST_PREFIX) for column in known])
    raise ConfigError(
        f"{flag}: no run has a column {name!r}.{hint}\n"
        f"  Columns: {', '.join(FIXED)}, any setting, {'NAME, '.join(PREFIXES)}NAME"
    )


def to_dataframe(runs: Sequence[RunSummary]) -> pandas.DataFrame:
    """Returns a DataFrame of every column. Missing values do not change a numeric dtype."""
    import pandas

    cells = {column: list(map(make_getter(column), runs)) for column in all_columns(runs)}
    integers = dict.fromkeys(("rank", "best_step", "step", "steps"), "Int64")
    floats = dict.fromkeys(("score", *_SPEED, *metric_columns(runs)), "float64")
    table = pandas.DataFrame(cells).astype(integers | floats)
    table["started"] = pandas.to_datetime(table["started"], utc=True, errors="coerce")
    return table
