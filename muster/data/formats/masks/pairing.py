"""Finds each image's mask and split: by lists, or by the names of files and folders."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from muster.contracts import DataError, Problem
from muster.contracts.errors import truncate_list
from muster.data.discovery.file_index import FileIndex, normalize_name, split_path
from muster.data.io import csv_table, images, text
from muster.data.splits import infer_split, split_or_train

Pairs = dict[str, list[tuple[Path, Path]]]
"""Each split's images, with their masks."""

_MASK_WORD = r"masks?|annot(ation)?s?|labels?|seg(mentation)?s?|trimaps?|ground.?truth|gt|targets?"
_MASK_FOLDER = re.compile(
    r"mask|annot|label|segm|trimap|truth|target|manual|(\b|_)(gt|segs?\b|anns?\b)"
)
_IMAGE_FOLDER = re.compile(r"image|img|photo|picture|frame|rgb|input")
_OTHER_FOLDER = re.compile(r"segmentationobject|instance|visuali[sz]|preview|overlay|thumb")
_MASK_STEM = re.compile(rf"(^|[\W\d_])({_MASK_WORD})($|[\W\d_])")
_LIST_SUFFIXES = (".txt", ".lst", ".csv", ".tsv")


def find_pairs(tree: FileIndex, suffix: str | None, problems: list[Problem]) -> Pairs:
    """`suffix` ends the stem of each mask, if the user has named one."""
    lists = tree.with_suffix(*_LIST_SUFFIXES)
    if not suffix and (listed := _read_pair_lists(tree, lists, problems)):
        return listed
    photos, masks = _tell_apart(tree, suffix)
    if not (photos and masks):
        raise DataError(
            f"{tree.root}: found {len(photos):,} images and {len(masks):,} masks. Name their "
            "folders with data.images and data.annotations, or the masks with data.mask_suffix."
        )
    pairs = _match(tree, photos, masks, problems)
    return _assign_splits(tree, pairs, lists, problems)


def _tell_apart(tree: FileIndex, suffix: str | None) -> tuple[list[Path], list[Path]]:
    files = tree.with_suffix(*images.SUFFIXES)
    kinds = {file: _name_kind(tree.relpath(file)) for file in files}
    files = [file for file in files if kinds[file] != "other"]
    if tree.media is not tree.files:
        masks = {file for file in files if file.stem.endswith(suffix or "")}
        return [file for file in tree.images if file not in kinds], sorted(masks)
    masks = {file for file in files if kinds[file] == "mask"}
    not_photos = set(masks)
    if suffix:
        masks = {file for file in files if file.stem.endswith(suffix)}
    masks = masks or {x for x in files if not suffix and _MASK_STEM.search(x.stem.lower())}
    if not (masks or suffix):  # Then only the type differs, as in a.jpg and a.png.
        masks = {file for file in files if file.suffix.lower() == ".png"}
    return [file for file in files if file not in masks and file not in not_photos], sorted(masks)


def _name_kind(path: str) -> str | None:
    """The nearest folder that says what it holds decides."""
    for folder in path.lower().split("/")[-2::-1]:
        for kind, words in (
            ("other", _OTHER_FOLDER),
            ("mask", _MASK_FOLDER),
            ("image", _IMAGE_FOLDER),
        ):
            if words.search(folder):
                return kind
    return None


def _match(
    tree: FileIndex, photos: Sequence[Path], masks: Sequence[Path], problems: list[Problem]
) -> dict[Path, Path]:
    photo_words, mask_words = (list(map(_split_stem, files)) for files in (photos, masks))
    by_key = defaultdict(list)
    for photo, key in zip(photos, _drop_affixes(photo_words, mask_words), strict=True):
        by_key[key].append(photo)
    pairs: dict[Path, Path] = {}
    for mask, key in zip(masks, _drop_affixes(mask_words, photo_words), strict=True):
        split = _find_split(tree, mask)
        found = [x for x in by_key[key] if not split or _find_split(tree, x) in (split, None)]
        if not found:
            problems.append(
                Problem("mask without an image, left out", tree.relpath(mask), "no such name")
            )
            continue
        folders = set(split_path(tree.relpath(mask))[:-1])
        shared = {x: len(folders.intersection(split_path(tree.relpath(x))[:-1])) for x in found}
        photo, *ties = (x for x in found if shared[x] == max(shared.values()))
        if ties or photo in pairs:
            one, others = (mask, [photo, ties[0]]) if ties else (photo, [pairs[photo], mask])
            raise DataError(
                f"{tree.relpath(one)} could go with {' or '.join(map(tree.relpath, others))}. "
                "Choose with data.images, data.annotations or data.mask_suffix."
            )
        pairs[photo] = mask
    if not pairs:
        raise DataError(
            f"{tree.root}: no image and mask have the same name. The first are "
            f"{tree.relpath(photos[0])} and {tree.relpath(masks[0])}. List the pairs in a CSV file."
        )
    labelled = {photo.parent for photo in pairs}
    for photo in (photo for photo in photos if photo not in pairs and photo.parent in labelled):
        problems.append(
            Problem("image without a mask, left out", tree.relpath(photo), "no such name")
        )
    for folder, count in Counter(x.parent for x in photos if x.parent not in labelled).items():
        kind = "folder without masks, left out"
        problems.append(Problem(kind, tree.relpath(folder), f"{count:,} file(s)", bad=False))
    return pairs


def _split_stem(file: Path) -> list[str]:
    stem = re.sub(
        rf"(?<=\d)({_MASK_WORD})$|^({_MASK_WORD}|im(g|age))(?=\d)",
        r"_\g<0>_",
        normalize_name(file.stem),
    )
    return [word for word in re.split(r"[-_. ]+", stem) if word]


def _drop_affixes(own: Sequence[list[str]], others: Sequence[list[str]]) -> list[tuple[str, ...]]:
    """Drops the words, such as `mask` or `L`, that many of one side's stems have and no other."""
    counts = Counter(word for words in own for word in set(words))
    common = {
        word for word, count in counts.items() if 5 * count >= len(own) and not word.isdigit()
    }
    affixes = common - {word for words in others for word in words}
    return [tuple(word for word in words if word not in affixes) or tuple(words) for words in own]


def _find_split(tree: FileIndex, file: Path) -> str | None:
    """As `FileIndex.split_of`, but `trainannot` counts too."""
    folders = tree.relpath(file).lower().split("/")[-2::-1]
    return next(filter(None, (infer_split(re.sub(_MASK_WORD, " ", x)) for x in folders)), None)


def _assign_splits(
    tree: FileIndex, pairs: dict[Path, Path], lists: Sequence[Path], problems: list[Problem]
) -> Pairs:
    """Lists of stems, as in Pascal VOC's ImageSets, win over the folders' names."""
    lists = [x for x in lists if x.stem.lower() in ("train", "val", "valid", "validation", "test")]
    lists = [x for x in lists if x.parent.name == "Segmentation"] or lists
    stems, by_stem = {normalize_name(photo.stem) for photo in pairs}, {}
    for file in sorted(lists, key=lambda x: infer_split(x.stem) != "train"):
        for _, line in text.read_lines(file):
            name = (split_path(line) or [""])[-1]
            if (stem := name if name in stems else os.path.splitext(name)[0]) in stems:
                by_stem[stem] = infer_split(file.stem)
    splits: Pairs = defaultdict(list)
    for photo, mask in sorted(pairs.items()):
        split = _find_split(tree, photo) or _find_split(tree, mask)
        split = (
            by_stem.get(normalize_name(photo.stem), split) if len(stems) == len(pairs) else split
        )
        if split is None and "train" in by_stem.values():
            problems.append(
                Problem(
                    "image in no split's list, left out", tree.relpath(photo), "unlisted", bad=False
                )
            )
        else:
            splits[split_or_train(split or tree.split)].append((photo, mask))
    return dict(splits)


def _read_pair_lists(tree: FileIndex, lists: Sequence[Path], problems: list[Problem]) -> Pairs:
    """Reads the files whose lines have an image and then its mask, by paths from any machine."""
    by_ending = defaultdict(list)
    for file in dict.fromkeys([*tree.with_suffix(*images.SUFFIXES), *tree.images]):
        for ending in _list_endings(str(file)):
            by_ending[ending].append(file)

    def find(reference: str) -> Path | None:
        matches = next((by_ending[x] for x in _list_endings(reference) if x in by_ending), [])
        if matches[1:]:
            matches = [x for x in matches if reference.lower().endswith(x.suffix.lower())]
        return matches[0] if len(matches) == 1 else None

    splits: Pairs = defaultdict(list)
    tables = {file: rows for file in lists if (rows := _read_pair_rows(file))}
    for file, rows in tables.items():
        if infer_split(file.stem) == "trainval" and "train" in map(
            infer_split, (x.stem for x in tables)
        ):
            continue
        for line, (photo, mask), others in rows:
            split = next(filter(None, map(infer_split, [*others, file.stem])), None)
            if (first := find(photo)) and (second := find(mask)) and first != second:
                splits[split_or_train(split or _find_split(tree, first))].append((first, second))
            else:
                where = f"{tree.relpath(file)}, line {line}"
                problems.append(Problem("missing file, left out", where, mask if first else photo))
    if tables and not splits:
        raise DataError(
            f"{truncate_list(tables)}: none of its files is there, such as {problems[-1].detail}."
        )
    return {split: sorted(dict(pairs).items()) for split, pairs in splits.items()}


def _read_pair_rows(file: Path) -> list[tuple[int, list[str], list[str]]]:
    """Returns each line's number, its image and mask, and its other cells that may name a split."""
    if not re.search(r"(?i)\.(png|gif|tiff?|bmp|jpe?g)\b", text.peek(file)):
        return []
    is_table = file.suffix.lower() in (".csv", ".tsv")
    rows = (
        csv_table.read_rows(file)
        if is_table
        else [(n, re.split(r"[\s,;]+", x)) for n, x in text.read_lines(file)]
    )
    found, is_reversed = [], False
    for line, cells in rows:
        paths = [x for x in cells if x.lower().endswith(images.SUFFIXES)]
        if len(paths) == 2:
            others = [x for x in cells if x.isalpha()]
            found.append((line, paths[::-1] if is_reversed else paths, others))
        elif not found:  # A header may put the masks first.
            kinds = [kind for x in cells if (kind := _name_kind(f"{x}/"))]
            is_reversed = kinds[:1] == ["mask"] and "image" in kinds
    return found


def _list_endings(path: str) -> list[str]:
    """Returns a path's endings, longest first, without the extension."""
    parts = split_path(os.path.splitext(path)[0])
    return ["/".join(parts[start:]) for start in range(len(parts))]
