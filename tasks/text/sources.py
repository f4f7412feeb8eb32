"""The data source for texts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from muster import ConfigError, Data, DataError, DataSpec, Example, register
from muster.bounds import PathOrUrl
from muster.data.formats.tables import files
from muster.data.formats.tables import texts as reader
from muster.data.io.text import read_text
from muster.data.synthetic import requests

SUFFIXES = (*files.SUFFIXES, ".txt")

_EMPTY = "the text is empty"


@register.data
def texts(
    trained: DataSpec | None,
    /,
    *,
    path: PathOrUrl | None = None,
    text: tuple[str, str] | str | None = None,
    target: Sequence[str] | str = (),
) -> Data:
    """Labelled texts in CSV, TSV, JSON Lines or class folders. Without a path, made-up requests.

    Args:
        path: A file, or a folder with a file for each split or a folder for each class.
        text: The column of texts, or the two of a pair. Null finds it by its title.
        target: The column of labels, or a column of 0 and 1 for each class. Empty finds it.
    """
    if path:
        return reader.read(path, _as_list(text), _as_list(target), trained)
    if text or target:
        raise ConfigError(f"data.{'text' if text else 'target'}: this needs data.path.")
    splits = {
        name: requests.generate(name, n) for name, n in (("train", 2000), ("validation", 200))
    }
    return Data(DataSpec((), requests.CLASSES), splits, "made-up requests", "requests-1")


def read_texts(
    source: object, titles: Sequence[str] | str, count: int
) -> Example | list[Example | DataError]:
    """Reads `count` texts an example, from a file, a `str`, a dict or a DataFrame."""
    if isinstance(source, Path) and source.suffix.lower() not in files.SUFFIXES:
        source = read_text(source)
    is_single = isinstance(source, str | dict)
    names = _as_list(titles)
    table = files.read_source(
        {"text": source} if isinstance(source, str) else source, [*names, *reader.TITLES]
    )
    found = [table.find(name) or "" for name in names]
    found = found if found and all(found) else reader.find_texts(table)
    if len(found) != count:
        raise DataError(f"the model takes {count} text(s) an example, and this has {len(found)}")
    rows = zip(*(map(reader.to_plain_text, table.columns[title]) for title in found), strict=True)
    examples: list[Example] = [dict(zip(reader.FIELDS, row, strict=False)) for row in rows]
    if is_single and not examples[0]["text"]:
        raise DataError(_EMPTY)
    return examples[0] if is_single else [x if x["text"] else DataError(_EMPTY) for x in examples]


def _as_list(titles: Sequence[str] | str | None) -> list[str]:
    return [titles] if isinstance(titles, str) else list(titles or ())
