"""Reads datasets that are a few large arrays: `.npz` files, and IDX files such as MNIST's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from muster.contracts import DataError, DataSpec
from muster.contracts.errors import truncate_list
from muster.contracts.facts import LabelKind
from muster.data import read_options
from muster.data.discovery import paths
from muster.data.discovery.file_index import FileIndex
from muster.data.formats.label_maps import sort_classes
from muster.data.io.arrays import load_idx, load_npz
from muster.data.splits import SPLIT_WORDS, infer_split, split_or_train

_ROLE_WORDS = {
    "input": {"x", "images", "image", "inputs", "input", "features", "data"},
    "label": {"y", "labels", "label", "targets", "target"},
}
_IDX = re.compile(r"(.*)[-_](images|labels)[-.]idx\d-\w+(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class ArraySet:
    """Each split's `input` array and optional `label` array, and any class names."""

    splits: dict[str, dict[str, np.ndarray]]
    names: Sequence[str]
    description: str


def is_array_file(path: Path) -> bool:
    has_name = path.suffix.lower() == ".npz" or _IDX.fullmatch(path.name)
    return bool(has_name) and not path.is_dir()


def is_column(key: str, column: str | None) -> bool:
    """Returns whether an array, such as `patient_train`, has this name apart from its split."""
    words = [word for word in re.split(r"[\W_]+", key.lower()) if word not in SPLIT_WORDS]
    return column is not None and words == re.split(r"[\W_]+", column.lower())


def read(path: Path, files: Sequence[Path] | None = None) -> ArraySet | None:
    """Returns the arrays in a file or a folder, or None if there is no .npz or IDX file.

    `files` are those of the folder, if the caller has listed it.
    """
    if files is None:
        files = FileIndex(path).files if path.is_dir() else [path]
        if files == [path]:
            paths.check_exists(path, f"data.path={path}")
    npz = [file for file in files if file.name.lower().endswith(".npz")]
    idx = [file for file in files if "idx" in file.name.lower() and _IDX.fullmatch(file.name)]
    if npz and idx:
        raise DataError(f"{path} holds both {npz[0].name} and {idx[0].name}. Keep them apart.")
    splits: dict[str, dict[str, np.ndarray]] = {}
    names: Sequence[str] = ()

    def add(split: str | None, role: str, array: np.ndarray, where: str) -> None:
        arrays = splits.setdefault(split_or_train(split), {})
        if role in arrays and not np.array_equal(arrays[role], array):
            raise DataError(f"{where} is the second {role} of the {split or 'train'} split.")
        arrays[role] = array

    for file in idx:
        stem, kind = _IDX.sub(r"\1", file.name), _IDX.sub(r"\2", file.name).lower()
        split = "test" if "t10k" in stem else infer_split(stem)
        add(split, "input" if kind == "images" else "label", load_idx(file), str(file))
    for file in npz:
        for key, array in load_npz(file).items():
            words = set(re.findall("[a-z]+", key.lower()))
            role = next((role for role, known in _ROLE_WORDS.items() if words & known), None)
            if is_column(key, read_options.current().group):
                continue
            if words & {"classes", "names"}:
                names = _to_strings(array).tolist()
            elif role:
                add(infer_split(key) or infer_split(file.stem), role, array, f"{key} in {file}")
            else:
                raise DataError(
                    f"{file}: cannot tell what the array {key!r} is. Name arrays x_train, y_train, "
                    "x_val, y_val, x_test, y_test (or only x and y) and classes. "
                    f"If it says which examples belong together, set data.group={key}."
                )
    for split, arrays in splits.items():
        lengths = {role: len(array) if array.ndim else 0 for role, array in arrays.items()}
        if "input" not in arrays or len(set(lengths.values())) > 1:
            raise DataError(f"{path}: the {split} split needs as many inputs as labels: {lengths}.")
        for role, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                row = np.argwhere(~np.isfinite(array))[0][0]
                raise DataError(f"{path}: {role} {row} of the {split} split is not finite.")
    return ArraySet(splits, names, "npz" if npz else "IDX") if splits else None


def encode_labels(data: ArraySet, trained: DataSpec | None) -> tuple[ArraySet, LabelKind]:
    """Interprets the labels as classes: indices, ids, names, or one column for each class.

    Returns the arrays with their labels encoded for a classifier, and the kind of those labels.
    """
    if unlabelled := [split for split, arrays in data.splits.items() if "label" not in arrays]:
        raise DataError(f"The {unlabelled[0]} split has no labels.")
    raw = {split: arrays["label"] for split, arrays in data.splits.items()}
    raw = {s: y.reshape(-1) if y.shape[1:] == (1,) else y for s, y in raw.items()}
    if len({y.shape[1:] for y in raw.values()}) > 1 or next(iter(raw.values())).ndim > 2:
        raise DataError(f"The labels' shapes do not fit: {[y.shape for y in raw.values()]}.")
    all_labels = np.concatenate(list(raw.values()))
    kind: LabelKind = "single"
    if all_labels.ndim == 2:
        kind, columns = _dense_kind(all_labels), all_labels.shape[1]
        classes = tuple(data.names or map(str, range(columns)))
        if len(classes) != columns:
            raise DataError(f"There are {len(classes)} class names for {columns} columns.")
        if kind == "single":
            raw = {split: np.array(classes)[y.argmax(axis=1)] for split, y in raw.items()}
    else:
        raw = {split: _label_names(y, data.names) for split, y in raw.items()}
        used = {str(name) for y in raw.values() for name in np.unique(y)}
        classes = tuple(dict.fromkeys([*data.names, *sort_classes(used)]))
    if kind == "single":
        classes = trained.classes if trained else classes
        index = {name: i for i, name in enumerate(classes)}
        try:
            raw = {s: np.array([index[n] for n in y.tolist()]) for s, y in raw.items()}
        except KeyError as error:
            known = truncate_list(classes)
            raise DataError(f"The class {error} is not among the run's: {known}.") from None
    dtype = np.int32 if kind == "single" else np.float32
    splits = {s: {**arrays, "label": raw[s].astype(dtype)} for s, arrays in data.splits.items()}
    return ArraySet(splits, classes, data.description), kind


def _dense_kind(labels: np.ndarray) -> LabelKind:
    if labels.dtype.kind not in "biuf" or labels.min() < 0 or labels.max() > 1:
        raise DataError("Labels with one column for each class must lie between 0 and 1.")
    if not np.allclose(labels.sum(axis=1), 1, atol=0.02):
        return "multi"
    return "single" if (labels.max(axis=1) == 1).all() else "soft"


def _to_strings(array: np.ndarray) -> np.ndarray:
    is_bytes = array.dtype.kind == "S"
    return np.char.decode(array, "utf-8", "replace") if is_bytes else array.astype(str)


def _label_names(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    if labels.dtype.kind in "SU":
        return _to_strings(labels)
    if (labels != labels.astype(np.int64)).any():
        raise DataError("The labels are not whole numbers. For regression, use task=supervised.")
    numbers = labels.astype(np.int64)
    if names and not 0 <= numbers.min() <= numbers.max() < len(names):
        raise DataError(f"With {len(names)} class names, labels must be 0 to {len(names) - 1}.")
    return np.array(names)[numbers] if names else numbers.astype(str)
