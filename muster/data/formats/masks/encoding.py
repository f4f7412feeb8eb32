"""Works out which value of a data set's masks stands for which class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from muster.contracts import ConfigError, DataError, DataSpec
from muster.contracts.errors import suggest, truncate_list
from muster.data.formats.masks.class_lists import Entry, parse_colour, voc_colour
from muster.data.formats.masks.pixels import GREY, Census, Kind, pack, unpack

FACT = "mask_encoding"
IGNORED = -1

_VOID_NAMES = ("void", "ignore", "ignored", "__ignore__")
_VOID_ID = 255
_VOC_IDS = {voc_colour(index): index for index in range(256)}
_MIN_DISTANCE = 48  # Values that are this far apart in a channel survive JPEG.


@dataclass(frozen=True, eq=False)
class Encoding:
    """`labels` has each value's index into `classes`, or -1. Any other value is a stray one."""

    kind: Kind
    classes: Sequence[str]
    labels: Mapping[int, int]
    colours: Sequence[int] = ()

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        values = sorted(self.labels)
        return np.array(values), np.array([self.labels[x] for x in values], np.int16)

    @property
    def survives_noise(self) -> bool:
        channels = self._to_channels(self._table[0])
        distances = abs(channels[:, None] - channels).max(axis=-1) + 255 * np.eye(len(channels))
        return self.kind != "palette" and distances.min() >= _MIN_DISTANCE

    def to_labels(self, pixels: np.ndarray, *, snap: bool = False) -> np.ndarray:
        """Ignores a stray value, or with `snap` takes it for the nearest known one."""
        values, labels = self._table
        if snap:
            distinct, places = np.unique(pixels, return_inverse=True)
            offsets = self._to_channels(distinct)[:, None] - self._to_channels(values)
            return np.asarray(
                labels[(offsets**2).sum(axis=-1).argmin(axis=1)][places].reshape(pixels.shape)
            )
        if pixels.dtype == np.uint8:
            return np.asarray(self.to_labels(np.arange(256))[pixels])
        rows = np.searchsorted(values, pixels).clip(max=len(values) - 1)
        return np.where(values[rows] == pixels, labels[rows], np.int16(IGNORED))

    def format_value(self, value: int) -> str:
        return f"#{value:06x}" if self.kind == "colour" else str(value)

    def to_fact(self) -> dict[str, Any]:
        """A run keeps this, to write masks as its data has them. It takes a class's first value."""
        first = {label: value for value, label in reversed(list(self.labels.items()))}
        values = [first.get(label) for label in range(len(self.classes))]
        ignored = [value for value, label in self.labels.items() if label == IGNORED]
        return {
            "kind": self.kind,
            "values": values,
            "ignored": ignored,
            "colours": list(map(unpack, self.colours)),
        }

    def _to_channels(self, values: np.ndarray) -> np.ndarray:
        return np.array(
            list(map(unpack, values.tolist())) if self.kind == "colour" else values[:, None], int
        )


def to_image(labels: np.ndarray, spec: DataSpec) -> Image.Image:
    """Returns class indices in the run's encoding, or as they are if its data had none."""
    fact = spec.facts.get(FACT) or {"kind": "grey", "values": range(len(spec.classes))}
    if fact["kind"] == "colour":
        return Image.fromarray(np.array(fact["colours"], np.uint8)[labels])
    values = np.array(fact["values"])
    image = Image.fromarray(values.astype(np.min_scalar_type(values.max()))[labels])
    if fact["kind"] == "palette":
        palette = np.zeros((256, 3), np.uint8)
        palette[values] = fact["colours"]
        image.putpalette(palette.tobytes())
    return image


def list_trained(spec: DataSpec) -> list[Entry]:
    """Returns a run's classes with their ids and colours, for other data that names none."""
    if not (fact := spec.facts.get(FACT)):
        return [Entry(name, index) for index, name in enumerate(spec.classes)]
    count, is_colour = len(spec.classes), fact["kind"] == "colour"
    ids = [None] * count if is_colour else fact["values"]
    colours = pack(np.array(fact["colours"])).tolist() if fact["colours"] else [None] * count
    void = [Entry("void", None, x) if is_colour else Entry("void", x) for x in fact["ignored"]]
    return [*map(Entry, spec.classes, ids, colours), *void]


def is_noisy(census: Census) -> bool:
    """Returns whether a mask is a JPEG, or has been one, or was resized smoothly."""
    is_near_white = census.kind == "grey" and sum(200 < x < 255 for x in census.values) > 3
    return (
        census.is_jpeg
        or len(census.values) > (255 if census.kind == "grey" else 100)
        or (is_near_white and max(census.values) < 256)
    )


def infer(masks: Collection[Census], entries: Sequence[Entry], ignore: Any) -> Encoding:
    """`entries` are the classes that the user has named, and `ignore` is `data.ignore_label`."""
    kind, palette = _find_kind(masks)
    pixels, files = Counter[int](), Counter[int]()
    for census in (census for census in masks if not is_noisy(census)):
        for value, count in zip(census.read_as(kind), census.counts, strict=True):
            pixels[value], files[value] = pixels[value] + count, files[value] + 1
    if not pixels and all(map(_is_black_and_white, masks)):
        pixels = files = Counter({0: 1, 255: 1})
    is_binary = pixels.keys() <= {0, 255} or (
        kind == "grey" and _strays(pixels, files) >= pixels.keys() - {0, 255}
    )
    ignored = _parse_ignored(ignore, kind, palette, is_binary and len(entries) < 3)
    seen = sorted(pixels.keys() - ignored - _strays(pixels, files))
    if entries:
        names = _place_entries(entries, kind, palette, seen)
    elif kind == "colour":
        order = sorted(seen, key=_VOC_IDS.__getitem__) if _VOC_IDS.keys() >= {*seen} else seen
        names = {value: f"#{value:06x}" for value in order}
    else:
        names = (
            {0: "background", 255: "foreground"} if seen == [0, 255] else {x: str(x) for x in seen}
        )
    void = _find_void_names(ignore, names.values())
    if ignore == "auto":
        ignored -= names.keys()
    names = {value: name for value, name in names.items() if value not in ignored}
    classes = list(dict.fromkeys(name for name in names.values() if name not in void))
    labels = {
        value: IGNORED if name in void else classes.index(name) for value, name in names.items()
    }
    declared = {entry.name: entry.colour for entry in reversed(entries)}
    first = {name: value for value, name in reversed(list(names.items()))}
    if kind == "grey":
        colours = [colour for name in classes if (colour := declared.get(name)) is not None]
    else:
        colours = [
            first[x] if kind == "colour" else palette.get(first[x], voc_colour(first[x]))
            for x in classes
        ]
    return Encoding(
        kind,
        classes,
        labels | dict.fromkeys(sorted(ignored), IGNORED),
        colours if len(colours) == len(classes) else (),
    )


def _find_kind(masks: Collection[Census]) -> tuple[Kind, dict[int, int]]:
    """A palette's indices count only if all files agree on them: an optimiser renumbers each."""
    pairs = {pair for census in masks for pair in zip(census.values, census.colours, strict=False)}
    palette, kinds = dict(pairs), {census.kind for census in masks}
    is_grey = "colour" not in kinds and not any(colour % GREY for _, colour in pairs)
    has_twins = len(set(palette.values())) < len(palette)
    if kinds == {"palette"} and len(palette) == len(pairs) and (has_twins or not is_grey):
        return "palette", palette
    return "grey" if is_grey else "colour", {}


def _is_black_and_white(census: Census) -> bool:
    levels = np.array(census.read_as("grey"))
    is_extreme = np.minimum(levels, 255 - levels) < _MIN_DISTANCE
    return bool(
        np.average(is_extreme, weights=census.counts) > 0.9
        and (levels.max() > 200 or len(levels) == 1)
    )


def _strays(pixels: Counter[int], files: Counter[int]) -> set[int]:
    """Returns the values that cover a few pixels wherever they are, and continue no run of ids."""
    run = next(value for value in range(1, len(pixels) + 2) if value not in pixels)
    return {x for x in pixels if x >= run and pixels[x] < min(8 * files[x], 1e-3 * pixels.total())}


def _parse_ignored(
    ignore: Any, kind: Kind, palette: Mapping[int, int], is_binary: bool
) -> set[int]:
    if ignore == "auto":
        return set() if is_binary else {voc_colour(_VOID_ID) if kind == "colour" else _VOID_ID}
    values = set()
    for item in _as_list(ignore):
        if isinstance(item, int) and kind == "colour":
            raise ConfigError(
                f"data.ignore_label={item}: the masks are in colour. Give a class's name, or a "
                "colour as \"'#rrggbb'\"."
            )
        if (colour := parse_colour(item)) is not None:
            by_palette = {index for index, own in palette.items() if own == colour}
            values |= (
                by_palette
                if kind == "palette"
                else {colour if kind == "colour" else colour // GREY}
            )
        elif isinstance(item, int):
            values.add(item)
    return values


def _find_void_names(ignore: Any, names: Collection[str]) -> set[str]:
    if ignore == "auto":
        return {name for name in names if name.lower() in _VOID_NAMES}
    named = {x for x in _as_list(ignore) if isinstance(x, str) and parse_colour(x) is None}
    if unknown := min(named - {*names}, default=None):
        raise ConfigError(
            f"data.ignore_label={unknown}: there is no such class.{suggest(unknown, names)}"
        )
    return named


def _as_list(ignore: Any) -> Sequence[Any]:
    return [ignore] if isinstance(ignore, int | str) else ignore or ()


def _place_entries(
    entries: Sequence[Entry], kind: Kind, palette: Mapping[int, int], seen: Sequence[int]
) -> dict[int, str]:
    """Returns the name of each value. An entry without an id has that of its position."""
    if len(entries) == 1 and entries[0][1:] == (None, None):
        entries = [Entry("background"), *entries]
    ids = [index if entry.id is None else entry.id for index, entry in enumerate(entries)]
    colours = [entry.colour for entry in entries if entry.colour is not None]
    has_colours, has_ids = len(colours) == len(entries), any(x.id is not None for x in entries)
    if kind == "colour":
        values = colours if has_colours else [voc_colour(x % 256) for x in ids]
        if seen and not has_colours and not {*seen} <= {*values}:
            found = truncate_list((f"#{value:06x}" for value in seen), 12)
            raise DataError(
                f"The masks are in colour, so data.classes needs each class's colour. They "
                f"have {found}."
            )
    elif (
        has_colours
        and not has_ids
        and kind == "palette"
        and {palette[x] for x in seen} <= {*colours}
    ):
        indices = {colour: index for index, colour in palette.items()}
        spare = (index for index in range(256) if index not in palette)
        values = [indices[x] if x in indices else next(spare) for x in colours]
    elif (
        has_colours
        and not has_ids
        and {x * GREY for x in seen} <= {*colours}
        and not any(x % GREY for x in colours)
    ):
        values = [colour // GREY for colour in colours]
    else:  # Evenly spaced values, such as 0 and 255 or 1 to 3, are in the order of the names.
        is_even = len(seen) == len(entries) > 1 and np.ptp(np.diff(seen)) <= (
            np.diff(seen).min() > 2
        )
        values = list(seen) if is_even and not has_ids else ids
    if twice := [value for value, count in Counter(values).items() if count > 1]:
        both = (
            entry.name for entry, value in zip(entries, values, strict=True) if value == twice[0]
        )
        raise DataError(f"The classes {' and '.join(both)} have the same id or colour.")
    return {value: entry.name for value, entry in zip(values, entries, strict=True)}
