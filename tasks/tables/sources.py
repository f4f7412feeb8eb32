"""The data source for tables."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from muster import Data, DataError, DataSpec, Example, register
from muster.bounds import PathOrUrl
from muster.data.formats.tables import features, files
from muster.data.formats.tables.cells import SPELLINGS
from muster.data.formats.tables.features import CATEGORIES, FACT, NUMBERS
from muster.data.formats.tables.files import SUFFIXES

__all__ = ["CATEGORIES", "FACT", "NUMBERS", "SPELLINGS", "SUFFIXES", "read_rows", "table"]

Titles = Sequence[str] | str


@register.data(defaults={"trainer.epochs": 20, "trainer.step_limits": [200, 50000]})
def table(
    trained: DataSpec | None,
    /,
    *,
    path: PathOrUrl | None = None,
    target: Titles = (),
    ignore: Titles = (),
    categorical: Titles = (),
) -> Data:
    """Numbers and categories in CSV, TSV or JSON Lines. Without a path, the diabetes set.

    Args:
        path: A file, or a folder with one for each split.
        target: The column to predict, or for regression several.
        ignore: Columns that are no features, such as ids.
        categorical: Columns whose numbers stand for categories.
    """
    targets, *others = ([x] if isinstance(x, str) else x for x in (target, ignore, categorical))
    if path:
        return features.read(path, targets, others[0], others[1], trained)
    from sklearn.datasets import load_diabetes

    frame = load_diabetes(as_frame=True, scaled=False).frame
    sample = files.from_records(Path("diabetes"), frame.to_dict("records"), range(len(frame)))
    splits = {"train": [sample]}
    return features.from_tables(
        "diabetes", splits, targets or ["target"], others[0], others[1], trained, []
    )


def read_rows(source: object, spec: DataSpec) -> list[Example | DataError]:
    """Returns the features of a file, a DataFrame, or one row as a dict."""
    columns = features.Columns(**spec.facts[FACT])
    rows = files.read_source(source, [*columns.numbers, *columns.categories])
    errors: dict[int, str] = {}
    arrays = columns.parse(rows, errors.__setitem__)
    return [
        DataError(errors[row]) if row in errors else {name: x[row] for name, x in arrays.items()}
        for row in range(len(rows.lines))
    ]
