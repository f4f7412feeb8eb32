"""`muster inspect`: dataset statistics, annotation problems and a preview of the model's inputs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muster.cli import arguments, console
from muster.compat.keras3 import as_keras2
from muster.config.run_config import TaskConfig, TaskName
from muster.contracts import ConfigError, DataError, FedTask, tf
from muster.contracts.errors import truncate_list
from muster.contracts.external import ExternalTask
from muster.data import indexing
from muster.data.discovery.walk import PREVIEW_PREFIX
from muster.data.io.images import is_own_png, to_png
from muster.data.structures import anchor_coverage
from muster.engine.datasets import data_checks, data_sources
from muster.engine.task_bundle import TaskBundle
from muster.inspection import preview, statistics
from muster.runs.safety.outputs import check_output
from muster.runs.storage import to_json, write_atomic

FORMAT = 1

_MAX_CLASSES, _MAX_LISTED = 100, 10
_MAX_SYNTHETIC = 2000  # A source that reads no files generates examples, and may offer very many.


def command(argv: list[str]) -> int:
    """Runs `muster inspect KEY=VALUE ...`."""
    parser = arguments.Parser(
        "inspect", "Reads the data as training with these settings would, and reports on it."
    )
    parser.add_overrides()
    parser.add_argument("--json", action="store_true", help="print the full report as JSON")
    sheet_help = f"where to save the contact sheet (default {PREVIEW_PREFIX}.png)"
    parser.add_argument("--sheet", metavar="FILE.png", help=sheet_help)
    parser.add_force()
    parser.add_config_sources()
    args = parser.read(argv)
    if args.sheet is not None and not args.sheet.lower().endswith(".png"):
        raise ConfigError(f"--sheet {args.sheet}: name a .png file.")
    if paths := [word for word in args.overrides if "=" not in word and os.path.exists(word)]:
        raise ConfigError(f"{paths[0]}: pass a path as `muster inspect task=TASK data.path=...`.")
    config = arguments.make_composer(args).compose(args.overrides).run
    if config.reuse:
        raise ConfigError("reuse: this is for training and for `muster export`.")
    summaries, refused = {}, 0
    for name in config.tasks:
        check_output(_sheet_path(args.sheet, name), "--sheet", is_own_png, force=args.force)
    for name, task_config in config.tasks.items():
        summaries[name] = _inspect(name, task_config, config.seed, args.sheet)
        if task_config.data_settings.bad_examples == "stop":
            refused += summaries[name]["bad_examples"]
    if args.json:
        content = {"format": FORMAT, **(summaries.get(None) or {"tasks": summaries})}
        print(to_json(content, indent=1).decode(), end="")
    else:
        for name, summary in summaries.items():
            _print_summary(name, summary)
    if refused:
        raise DataError(f"data.bad_examples=stop: training would refuse {refused:,} bad examples.")
    return 0


def _inspect(name: TaskName, config: TaskConfig, seed: int, sheet: str | None) -> dict[str, Any]:
    """Loads one task's data as training does, but reports bad examples instead of stopping."""
    if isinstance(config.task.build(), FedTask):
        raise ConfigError(f"{config.task} has no data to inspect.")
    if isinstance(config.task.build(), ExternalTask):
        raise ConfigError(
            f"{config.task} prepares its data itself. Inspect the files under a task that reads "
            "them, such as task=classification, detection, instance or semantic."
        )
    with indexing.choose(lazy=False):
        data, splitter = data_sources.standardise(config, data_sources.read(config))
    splits = data_sources.hold_out(config, splitter)
    bundle = TaskBundle.create(name, config, data, splits, splitter)
    data_checks.check_labels(bundle)
    task, spec, train = bundle.task, bundle.spec, splits["train"]
    reads_files = any(map(config.data.settings.get, ("path", "annotations", "images", "videos")))
    summary: dict[str, Any] = {"task": config.task.name, "data": bundle.data_name}
    summary |= statistics.summarize(bundle.data, splits, None if reads_files else _MAX_SYNTHETIC)
    if "objects" in (counts := summary["splits"]["train"]):
        model, first = as_keras2(config.model.build(spec)), task.prepare(train[0], spec, None)
        sample = {key: tf.constant(np.asarray(value)[None]) for key, value in first.items()}
        task.for_model(model, spec, sample)  # This refuses a model of the wrong kind.
        summary["anchors"] = None
        if getattr(model, "anchors", None) is not None:
            examples = (train[index] for index in range(counts["counted"]))
            summary["anchors"] = anchor_coverage.measure(task, model, spec, examples)
    summary["contact_sheet"] = _save_sheet(preview.draw_sheet(task, spec, train, seed), sheet, name)
    return summary


def _sheet_path(requested: str | None, task: TaskName) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(requested or f"{PREVIEW_PREFIX}.png")))
    return path.with_stem(f"{path.stem}-{task}") if task else path


def _save_sheet(pixels: np.ndarray | None, requested: str | None, task: TaskName) -> str | None:
    if pixels is None:
        if requested:
            raise ConfigError(f"--sheet {requested}: only images, videos and poses can be drawn.")
        return None
    path = _sheet_path(requested, task)
    try:
        write_atomic(path, to_png(pixels))
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Choose another path with --sheet."
        if requested:
            raise ConfigError(message) from None
        arguments.log.warning("%s", message)  # The working directory may be a read-only dataset.
        return None
    return str(path)


def _print_summary(task_name: TaskName, summary: Mapping[str, Any]) -> None:
    shape = "x".join(map(str, summary["input_shape"]))
    title = f"{task_name or summary['task']}: {summary['data']}, {len(summary['classes'])} classes"
    console.say(f"{title}, input {shape}" if shape else title, "bold")
    _print_tables(summary["splits"], summary["classes"])
    if summary.get("anchors"):
        heading, causes = anchor_coverage.describe(summary["anchors"])
        console.say(f"\n{heading}", "bold")
        _print_list(causes)
        if names := summary["anchors"]["unmatched_classes"]:
            console.say(f"  No object is matched of: {truncate_list(names)}")
    problems, bad = summary["problems"], summary["bad_examples"]
    console.say(f"\nProblems: {len(problems):,}, of which {bad:,} are bad examples", "bold")
    for kind, count in Counter(problem["kind"] for problem in problems).items():
        console.say(f"  {count:,} x {kind}")
        _print_list([f"  {p['file']}: {p['detail']}" for p in problems if p["kind"] == kind])
    console.say(f"\nDuplicates between splits: {len(summary['duplicates']):,}", "bold")
    template = "{file} ({split}) is {other} ({other_split})"
    _print_list([template.format(**duplicate) for duplicate in summary["duplicates"]])
    if summary["contact_sheet"]:
        console.say(f"\nContact sheet: {summary['contact_sheet']}")


def _print_tables(splits: Mapping[str, Any], classes: list[str]) -> None:
    """Prints the example counts, the class counts and the sizes, with a column for each split."""
    columns = splits.values()

    def print_table(corner: str, rows: list[list[str]]) -> None:
        if rows:
            console.say("")
            console.table(rows, [corner, *splits])

    def format_size(split: Mapping[str, Any], key: str) -> str:
        return ", ".join(f"{value:g}" for value in split["sizes"].get(key, {}).values())

    counts = [
        [key.replace("_", " "), *(f"{split[key]:,}" for split in columns)]
        for key in ("examples", "counted", "objects", "without_objects")
        if all(key in split for split in columns)
        if key != "counted" or any(split[key] != split["examples"] for split in columns)
    ]
    print_table("", counts)
    listed = classes
    if len(classes) > _MAX_CLASSES:
        listed = [c for c in classes if any(x["classes"][c] for x in columns)][:_MAX_CLASSES]
    print_table("class", [[c, *(f"{x['classes'][c]:,}" for x in columns)] for c in listed])
    if len(listed) < len(classes):
        console.say(f"and {len(classes) - len(listed):,} more, which --json lists")
    if absent := [name for name, count in splits["train"]["classes"].items() if not count]:
        console.say(f"Not in train: {truncate_list(absent)}")
    keys = splits["train"]["sizes"]
    sizes = [[key.replace("_", " "), *(format_size(x, key) for x in columns)] for key in keys]
    print_table("min, median, max", sizes)


def _print_list(lines: list[str]) -> None:
    for line in lines[:_MAX_LISTED]:
        console.say(f"  {line}")
    if lines[_MAX_LISTED:]:
        console.say(f"    and {len(lines) - _MAX_LISTED:,} more, which --json lists")
