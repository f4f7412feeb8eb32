"""Reads Pascal VOC: one XML file for each image."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from muster.contracts import DataError, Problem
from muster.data import images
from muster.data.boxes import Annotated, Box, Reading
from muster.data.splits import or_train, split_named
from muster.data.tree import Tree, class_name, flag, number, read_text


def find(tree: Tree) -> list[Path]:
    """The annotation files, if the folder is in this format."""
    files = tree.with_suffix(".xml")
    return files if any(re.search(r"<(\w+:)?annotation[\s>]", read_text(f)) for f in files) else []


def read(tree: Tree, files: list[Path]) -> Reading:
    """Splits come from the lists in `ImageSets`, or else from the names of folders."""
    reading = Reading()
    listed = _listed(tree, files, reading.problems)
    if listed is None:
        listed = defaultdict(list)
        for path in files:
            listed[or_train(tree.split_of(path))].append(path)
    for split, paths in listed.items():
        found = (_annotated(tree, path, split, reading.problems) for path in paths)
        reading.splits[split] = [item for item in found if item]
    used = {item.image for items in reading.splits.values() for item in items}
    folders, stems = {path.parent for path in used}, {path.stem for path in files}
    for path in tree.with_suffix(*images.SUFFIXES):
        if path.parent in folders and path not in used and path.stem not in stems:
            kind = "image without annotations, left out"
            reading.problems.append(Problem(kind, tree.name(path), f"no {path.stem}.xml"))
    return reading


def _listed(tree: Tree, files: list[Path], problems: list[Problem]) -> dict[str, list[Path]] | None:
    """The annotation files that each split's list names. None if there are no lists."""
    lists = [
        path
        for path in tree.with_suffix(".txt")
        if re.fullmatch("[a-z]+", path.stem.lower()) and split_named(path.stem)
        if path.parent.name.lower() not in ("segmentation", "layout", "action")
    ]
    if not lists:
        return None
    by_stem = defaultdict(list)
    for path in files:
        by_stem[path.stem].append(path)
    splits: dict[str, dict[Path, None]] = defaultdict(dict)
    for path in lists:
        members = splits[split_named(path.stem) or ""]
        for line_number, line in enumerate(read_text(path).splitlines(), 1):
            if not line.strip():
                continue
            if found := _named(line.strip(), path, by_stem):
                members[found] = None
            else:
                source = f"{tree.name(path)}, line {line_number}"
                problems.append(Problem("listed image without annotations, left out", source, line))
    both = splits.pop("trainval", {})
    if "train" not in splits and both:
        splits["train"] = {path: None for path in both if path not in splits.get("validation", ())}
    for path in files:
        if not any(path in members for members in splits.values()):
            problems.append(
                Problem("annotations in no split, left out", tree.name(path), "unlisted")
            )
    return {name: list(members) for name, members in splits.items()}


def _named(line: str, listing: Path, by_stem: Mapping[str, list[Path]]) -> Path | None:
    """A line is a file's stem, or a path to its image or annotations."""
    for text in (line, line.split()[0]):
        name = re.split(r"[\\/]", text)[-1]
        if found := by_stem.get(name) or by_stem.get(Path(name).stem):
            # Several years of VOC can lie side by side, each with its own lists.
            return max(found, key=lambda path: len(set(path.parents) & set(listing.parents)))
    return None


def _annotated(tree: Tree, path: Path, split: str, problems: list[Problem]) -> Annotated | None:
    source = tree.name(path)
    try:
        root = ElementTree.fromstring(read_text(path).lstrip())
    except ParseError as error:
        raise DataError(f"{path}: this is not valid XML: {error}.") from None
    except DefusedXmlException:
        raise DataError(f"{path}: XML entity declarations are not read.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        problems.append(Problem("XML that is not Pascal VOC, left out", source, f"<{root.tag}>"))
        return None
    # Files get renamed, and <filename> then lies. The XML's own name is the better witness.
    written = (root.findtext("filename") or "").strip()
    suffix = Path(written).suffix if Path(written).suffix.lower() in images.SUFFIXES else ".jpg"
    image = tree.image(path.stem + suffix, path, split) or tree.image(written, path, split)
    if image is None:
        problems.append(Problem("missing image, left out", source, written or path.stem))
        return None
    boxes = []
    for count, element in enumerate(root.iter("object"), 1):
        try:
            boxes.append(_box(element))
        except ValueError as error:
            raise DataError(f"{path}, object {count}: {error}.") from None
    return Annotated(source, image, boxes, _size(root))


def _box(element: Element) -> Box:
    def edge(name: str) -> float:
        text = element.findtext(f"bndbox/{name}")
        if text is None:
            raise ValueError(f"it has no <bndbox> with <{name}>")
        return number(text)

    return Box(
        class_name(element.findtext("name")),
        (edge("ymin"), edge("xmin"), edge("ymax"), edge("xmax")),
        difficult=flag(element.findtext("difficult")),
    )


def _size(root: Element) -> tuple[float, float] | None:
    try:
        size = number(root.findtext("size/height")), number(root.findtext("size/width"))
    except ValueError:
        return None  # The image itself says.
    return size if all(size) else None
