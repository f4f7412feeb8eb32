"""Reads and writes a run folder's files."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from muster.contracts import ConfigError, Data, DataError, DataSpec
from muster.runs import settings, storage
from muster.runs.log_file import iter_lines
from muster.runs.storage import AnyPath, to_path

FORMAT = 1
SWEEP_FILE = "sweep.json"
PREDICTIONS_FILE = "predictions.jsonl"
ANALYSIS_FOLDER, ANALYSIS_PAGE = "analysis", "index.html"
CAPTIONS_FILE = "captions.json"
TAGS_FILE = "tags.json"  # A separate file, so that a run can be tagged while it trains.

T = TypeVar("T")


def check_format(content: Mapping[str, Any], path: AnyPath) -> None:
    """Raises DataError if the file is in a format that this version cannot read."""
    if content.get("format") != FORMAT:
        raise DataError(
            f"{path} has format {content.get('format')}, and this Muster reads format {FORMAT}. "
            "If a later version wrote it, upgrade."
        )


def read_versioned_json(path: AnyPath) -> dict[str, Any]:
    content = storage.read_json(path)
    check_format(content, path)
    return content


def write_versioned_json(path: AnyPath, content: Mapping[str, Any]) -> None:
    storage.write_json(path, {"format": FORMAT, **content})


def new_run_path(parent: str, label: str) -> Path:
    """Returns a unique folder path whose name sorts by time."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{secrets.token_hex(3)}"
    return Path(os.path.abspath(parent)) / name


class RecordedData(NamedTuple):
    """What data.json says of one task's data."""

    spec: DataSpec
    fingerprint: str


class SplitRecord(msgspec.Struct):
    """The examples of a split: their relative paths and their hashes, as far as those are known."""

    files: list[str] = []
    hashes: list[str] = []


class _Launch(msgspec.Struct):
    plugins: list[str]
    code: dict[str, dict[str, str]] = {}


class _Environment(_Launch, kw_only=True):
    data: dict[str, Any]
    resumes: list[_Launch]


class _DataSection(msgspec.Struct):
    spec: DataSpec
    fingerprint: str
    checksum: str | None = None  # The first release wrote none.


def convert(content: Any, schema: type[T], path: AnyPath) -> T:
    """Returns a record as its schema. Raises DataError if a field is missing or wrong."""
    try:
        return msgspec.convert(content, schema)
    except msgspec.ValidationError as error:
        raise DataError(f"Cannot read {path}: {error}.") from None


class RunFolder:
    """Reads and writes one run's files."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"

    @classmethod
    def open(cls, path: str) -> RunFolder:
        """Returns the run at `path`. Raises ConfigError if there is none."""
        folder = cls(to_path(storage.absolute(os.path.expanduser(path))))
        if not folder.started:
            raise ConfigError(f"{path} is not a run folder: it has no config.yaml.")
        return folder

    @property
    def metrics(self) -> AnyPath:
        return self.path / "metrics.jsonl"

    @property
    def started(self) -> bool:
        return storage.exists(self.path / "config.yaml")

    @property
    def has_history(self) -> bool:
        """Whether a launch has written all its initial files, of which result.json is the last."""
        return storage.exists(self.path / "result.json") or self._has_checkpoints()

    def _has_checkpoints(self) -> bool:
        with storage.read_errors(self.checkpoints), suppress(NotADirectoryError):
            return bool(list_step_folders(self.checkpoints))
        return False

    def config(self) -> dict[str, Any]:
        groups = ("task", "model", "data", "optimizer", "schedule", "strategy", "trainer")
        return keep_first_holdout(settings.read_config(self.path, groups, cached=False))

    def write_config(self, config: Mapping[str, Any]) -> None:
        settings.write_config(self.path, config)

    def environment(self) -> dict[str, Any]:
        content = read_versioned_json(path := self.path / "environment.json")
        convert(content, _Environment, path)
        return content

    def launch_id(self) -> str:
        """Returns a hash of the first launch's record, which a move or a resume leaves the same."""
        return storage.hash_json(self.environment() | {"resumes": []})[:16]

    def write_environment(self, environment: Mapping[str, Any]) -> None:
        write_versioned_json(self.path / "environment.json", environment)

    def result(self) -> dict[str, Any]:
        return read_versioned_json(self.path / "result.json")

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_versioned_json(self.path / "result.json", result)

    def data(self, task: str | None = None) -> RecordedData:
        """Returns the data's spec and fingerprint. `task` is None in a single-task run."""
        content = read_versioned_json(path := self.path / "data.json")
        section = content.get("tasks", {}).get(task) if task else content
        stored = convert(section, _DataSection, path)
        if stored.checksum not in (None, storage.hash_json([section["spec"], stored.fingerprint])):
            raise DataError(
                f"{path} is damaged, or has been edited. A resume writes it anew. To keep an edit, "
                "delete its `checksum`."
            )
        return RecordedData(stored.spec, stored.fingerprint)

    def splits(self) -> dict[str, SplitRecord]:
        content = read_versioned_json(path := self.path / "splits.json")
        return convert(content.get("splits"), dict[str, SplitRecord], path)

    def write_splits(self, splits: Mapping[str, SplitRecord]) -> None:
        lists = {name: msgspec.structs.asdict(record) for name, record in splits.items()}
        content = json.dumps({"format": FORMAT, "splits": lists})  # An indent would slow it.
        storage.write_atomic(self.path / "splits.json", content.encode())

    def write_data(self, by_task: Mapping[str | None, Data]) -> None:
        """Writes data.json. In a single-task run, the only key of `by_task` is None."""
        sections: dict[str | None, Any] = {
            task: {
                "spec": dataclasses.asdict(data.spec),
                "fingerprint": data.fingerprint,
                "checksum": storage.hash_json([dataclasses.asdict(data.spec), data.fingerprint]),
                "problems": [dataclasses.asdict(problem) for problem in data.problems],
            }
            for task, data in by_task.items()
        }
        write_versioned_json(self.path / "data.json", sections.get(None) or {"tasks": sections})

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the intact rows of metrics.jsonl."""
        return list(filter(None, self.iter_metrics()))

    def iter_metrics(self) -> Iterator[dict[str, Any] | None]:
        """Yields the row of each line of metrics.jsonl, or None for a line that is damaged."""
        for line in iter_lines(self.metrics):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            is_row = isinstance(row, dict) and type(row.get("step")) is int and "split" in row
            yield row if is_row else None

    def find_evaluation(self, step: int) -> dict[str, Any]:
        """Returns the metrics that were logged for the evaluation at a step, if any."""
        rows = (
            x for x in self.iter_metrics() if x and (x["split"], x["step"]) == ("validation", step)
        )
        return {
            name: value for name, value in next(rows, {}).items() if name not in ("step", "split")
        }

    def image_folders(self) -> dict[int, AnyPath]:
        return list_step_folders(self.path / "images")

    def write_image(self, step: int, name: str, png: bytes) -> None:
        storage.write_atomic(self.path / "images" / f"step-{step:07d}" / f"{name}.png", png)

    def write_captions(self, step: int, captions: Mapping[str, str]) -> None:
        storage.write_json(self.path / "images" / f"step-{step:07d}" / CAPTIONS_FILE, captions)

    def tags(self) -> list[str]:
        path = self.path / TAGS_FILE
        tags = read_versioned_json(path).get("tags") if storage.exists(path) else []
        if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
            raise DataError(f"Cannot read {path}: it holds no list of tags.")
        return tags

    def update_tags(self, add: Collection[str], remove: Collection[str]) -> list[str]:
        """Adds and removes tags, and returns the run's new tags."""
        before = self.tags()
        after = sorted({*before, *add} - {*remove})
        if after != before:
            try:
                write_versioned_json(self.path / TAGS_FILE, {"tags": after})
            except OSError as error:
                raise DataError(f"Cannot write {error.filename}: {error.strerror}.") from None
        return after


def keep_first_holdout(config: dict[str, Any]) -> dict[str, Any]:
    """Names the holdout method in a config of the first release, which had only `shuffle`."""
    members = config.get("tasks")
    for section in members.values() if isinstance(members, dict) else [config]:
        if not isinstance(section, dict) or not isinstance(section.get("data"), dict):
            raise DataError("The run's config is damaged: one of its tasks has no data.")
        section["data"].setdefault("holdout_method", "shuffle")
    return config


def list_step_folders(root: AnyPath) -> dict[int, AnyPath]:
    """Returns the `step-NNNNNNN` folders in `root`, by step."""
    matches = (re.fullmatch(r"step-(\d+)", name) for name in storage.list_names(root))
    return {int(match[1]): root / match[0] for match in matches if match}
