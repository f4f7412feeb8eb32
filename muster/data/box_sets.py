"""Tells which box format a data set is in, and indexes it, or takes its index from the cache."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from muster.contracts import DataError, DataSpec
from muster.contracts.collector import in_bulk
from muster.contracts.errors import some
from muster.data import (
    box_records,
    box_tables,
    boxes,
    cache,
    class_lists,
    coco,
    cvat,
    images,
    labelme,
    layout,
    tfrecords,
    voc,
    yolo,
)
from muster.data.box_index import Index
from muster.data.boxes import Format, Reading
from muster.data.labelled import warn_of_lookalikes
from muster.data.layout import Part, Places
from muster.data.tree import Tree

BY_ENTRY: dict[str, tuple[str, Format]] = {
    "voc": ("Pascal VOC", voc),
    "coco": ("COCO", coco),
    "yolo": ("YOLO", yolo),
    "box_csv": ("box CSV", box_tables),
    "labelme": ("LabelMe", labelme),
    "cvat": ("CVAT XML", cvat),
    "box_records": ("TFRecords", box_records),
}
"""Each format's name and reader, by the data source that chooses it."""

FORMATS = dict(BY_ENTRY.values())

log = logging.getLogger("muster")


def read(
    path: Path | None,
    annotations: Places,
    media: Places,
    formats: Mapping[str, Format],
    trained: DataSpec | None,
) -> tuple[Index, str]:
    """The index, and a few words about the data set."""
    with in_bulk():
        parts = layout.parts(path, annotations, media, root_of=_root_of)
        entry = _entry(parts, formats, trained)
        if stored := entry.load():
            log.debug("The index is from the cache.")
            index, names = Index.restored(*stored), stored[0]["formats"]
            for level, message in stored[0]["log"]:
                log.log(level, "%s", message)
        else:
            with _overheard() as said:
                names, readings = zip(*(_read(part, formats) for part in parts), strict=True)
                index = boxes.index(_merged(readings), trained)
            del readings
            # An image may be unreadable only for now, as on a network drive.
            if entry.usable and not any(p.kind == images.UNREADABLE for p in index.problems):
                value, arrays = index.stored()
                entry.save(value | {"formats": names, "log": said}, arrays)
                # Made anew, since its objects lie among the readers' and would keep their memory.
                text = json.dumps(value)
                del index, value
                index = Index.restored(json.loads(text), arrays)
    warn_of_lookalikes(index.class_ids)
    return index, f"{layout.name_of(parts)} ({' and '.join(dict.fromkeys(names))})"


def _root_of(tree: Tree, file: Path) -> Path:
    if tfrecords.is_named_so(file) or not file.suffix:
        return tree.root
    if stated := yolo.stated_root(tree, file):
        return stated
    return (
        tree.root if tree.images and tree.root.name.lower() != "annotations" else tree.root.parent
    )


def _entry(
    parts: Sequence[Part], formats: Mapping[str, Format], trained: DataSpec | None
) -> cache.Entry:
    """Other readers, such as those of masks, hold more than an entry does."""
    state = None
    if all(FORMATS.get(name) is reader for name, reader in formats.items()):
        lists = {id(own): own for part in parts for own in (part.tree.files, part.tree.media)}
        above = [file for part in parts for file in class_lists.above(part.tree)]
        above += [part.file for part in parts if part.file]
        state = cache.signature(file for own in (*lists.values(), above) for file in own)
    places = [(p.place.absolute(), p.place, p.tree.media_root, p.tree.split) for p in parts]
    classes = trained and (trained.classes, trained.class_ids)
    return cache.Entry("boxes", (places, list(formats), classes), state)


def _read(part: Part, formats: Mapping[str, Format]) -> tuple[str, Reading]:
    name, files = _detected(part, formats)
    reading = formats[name].read(part.tree, files)
    reading.splits = part.own(reading.splits)
    return name, reading


def _detected(part: Part, formats: Mapping[str, Format]) -> tuple[str, list[Path]]:
    tree, file = part.tree, part.file
    candidates = tree.only(file) if file else tree
    found = {name: files for name, reader in formats.items() if (files := reader.find(candidates))}
    if file and not found:  # The likeliest reader says what it lacks.
        likeliest = {".json": "COCO", ".csv": "box CSV"}.get(file.suffix.lower())
        found = {name: [file] for name in formats if likeliest and name.startswith(likeliest)}
    if not found:
        kinds = Counter(file.suffix.lower() or "other" for file in tree.files).most_common()
        held = some(f"{count} {suffix}" for suffix, count in kinds) or "no"
        *first, last = formats
        known = f"{', '.join(first)} or {last}" if first else last
        raise DataError(
            f"{part.setting}: found no {known} annotations."
            + f" It holds {held} files." * (file is None)
        )
    if len(found) > 1:
        both = " and ".join(f"{name} ({tree.name(files[0])})" for name, files in found.items())
        choices = [f"data={entry}" for entry, (name, _) in BY_ENTRY.items() if name in found]
        how = f"Choose with {' or '.join(choices)}." if choices[1:] else "Name one of the files."
        raise DataError(f"{part.setting} holds {both}. {how}")
    return found.popitem()


def _merged(readings: Sequence[Reading]) -> Reading:
    """Where splits share a folder of images, what one lacks annotations for may be another's."""
    if len(readings) == 1:
        return readings[0]
    merged = Reading()
    items = (item for own in readings for split in own.splits.values() for item in split)
    taken = {item.image for item in items if not item.presumed}
    for reading in readings:
        for name, key in reading.class_ids.items():
            merged.declare({key: name})
        merged.problems += reading.problems
        merged.spare |= reading.spare
        merged.last |= reading.last
        for split, own in reading.splits.items():
            merged.splits[split] = [i for i in own if not (i.presumed and i.image in taken)]
            taken |= {item.image for item in own}
    return merged


@contextmanager
def _overheard() -> Iterator[list[tuple[int, str]]]:
    """The warnings of a block, each given once, and again by the launches that skip it."""
    said: list[tuple[int, str]] = []

    def note(record: logging.LogRecord) -> bool:
        if (record.levelno, record.getMessage()) in said:  # Each split may have its own reading.
            return False
        if record.levelno >= logging.WARNING:
            said.append((record.levelno, record.getMessage()))
        return True

    log.addFilter(note)
    try:
        yield said
    finally:
        log.removeFilter(note)
