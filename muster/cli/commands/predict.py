"""`muster predict RUN FILES`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from muster.cli import inference_arguments
from muster.compat.remote import is_url
from muster.contracts import ConfigError, DataError
from muster.contracts.errors import truncate_list
from muster.contracts.serving import Serving
from muster.inference import loading
from muster.inference.coco_results import CocoResults, is_own_results
from muster.inference.image_writers import MaskWriter, PictureWriter, explain_write_errors
from muster.inference.label_writers import WRITERS, LabelWriter
from muster.inference.predictor import Predictor
from muster.inference.progress import show_progress
from muster.runs import storage
from muster.runs.safety.outputs import check_output
from muster.runs.storage import to_json


def command(argv: list[str]) -> int:
    """Prints a line for each input. If any cannot be read, the status is 2 once all are done."""
    parser = inference_arguments.make_parser(
        "predict", "Applies a run's model, and prints a line of JSON per input."
    )
    parser.add_argument("words", nargs="*", metavar="FILE", help="files, folders and KEY=VALUE")
    parser.add_argument(
        "--pictures", metavar="DIR", help="draw each prediction there, or each video"
    )
    parser.add_argument("--masks", metavar="DIR", help="write semantic masks there")
    parser.add_argument("--coco", metavar="FILE", help="also write COCO results there")
    parser.add_argument("--coco-ids", metavar="FILE", help="COCO annotations to take the ids from")
    parser.add_argument("--labels", metavar="DIR", help="write the detections there as a data set")
    parser.add_argument("--label-format", choices=list(WRITERS), help="by default, coco")
    parser.add_force()
    args = parser.read(argv)
    overrides = [word for word in args.words if _is_override(word)]
    files = [word for word in args.words if word not in overrides]
    folder = inference_arguments.open_run(args.run, args.plugin)
    configure = partial(loading.configure, folder, overrides, args.checkpoint, args.task)
    inference = configure()
    if urls := list(filter(is_url, files)):
        raise ConfigError(f"{urls[0]}: predict reads only local files. Download it first.")
    if not any(os.path.exists(os.path.expanduser(file)) for file in files):
        raise DataError(
            f"There is no {truncate_list(files)}." if files else "Name the files to predict on."
        )
    coco = _open_coco_writer(args, inference)
    if args.masks and inference.serving_class.encode_mask is Serving.encode_mask:
        raise ConfigError("--masks: this is for task=semantic.")
    labels = _open_label_writer(args, inference)
    if (threshold := "f1" if labels and args.threshold is None else args.threshold) is not None:
        inference = configure(threshold=threshold)
    predictor = Predictor(inference)
    if args.pictures and not predictor.serving.draws():
        raise ConfigError("--pictures: there is nothing to draw for this run's inputs.")
    folders = {PictureWriter: args.pictures, MaskWriter: args.masks}
    writers = [kind(x, predictor.serving, args.force) for kind, x in folders.items() if x]

    count, failed, listed, file = 0, [], predictor.list_files(files), None
    with ExitStack() as stack:
        for each in filter(None, [*writers, labels]):
            stack.callback(each.close)
        advance = stack.enter_context(show_progress(len(listed), "files", prints=True))
        for item in predictor.run(predictor.read_listed(listed)):
            count, line = count + 1, predictor.describe(item)
            if item.error is not None:
                failed.append(f"{_locate(item.source)} ({item.error})")
            else:
                for writer in writers:
                    line |= writer.write(item)
                if labels:
                    labels.write(item, line)
                if coco and (problem := coco.add(line)):
                    failed.append(problem)
            sys.stdout.flush()
            sys.stdout.buffer.write(to_json(line))  # UTF-8, whatever the terminal's encoding
            advance(line["file"] != file, f", frame {line['frame']:,}" if "frame" in line else "")
            file = line["file"]
    sys.stdout.buffer.flush()
    if coco:
        with explain_write_errors("--coco", args.coco):
            storage.write_atomic(Path(os.path.abspath(args.coco)), to_json(coco.results))
    if failed:
        raise DataError(f"{len(failed)} of {count} inputs failed: {truncate_list(failed)}.")
    return 0


def _locate(source: Mapping[str, Any]) -> str:
    return ", ".join(x if name == "file" else f"{name} {x}" for name, x in source.items())


def _is_override(word: str) -> bool:
    """Tells settings from files, whose names may contain `=` too."""
    return bool(re.match(r"\+*[a-z_][\w.-]*=", word, re.ASCII)) and not os.path.exists(word)


def _open_label_writer(
    args: argparse.Namespace, inference: loading.InferenceConfig
) -> LabelWriter | None:
    if not args.labels:
        if args.label_format:
            raise ConfigError("--label-format goes with --labels DIR.")
        return None
    if not inference.serving_class.finds_objects:
        raise ConfigError("--labels: this run's task finds no objects. For masks, use --masks.")
    spec, _ = inference.folder.data(inference.task)
    return WRITERS[args.label_format or "coco"](args.labels, spec, args.force)


def _open_coco_writer(
    args: argparse.Namespace, inference: loading.InferenceConfig
) -> CocoResults | None:
    if not args.coco:
        if args.coco_ids:
            raise ConfigError("--coco-ids goes with --coco FILE.")
        return None
    if not inference.serving_class.finds_objects:
        raise ConfigError("--coco: this run's task finds no objects.")
    target = Path(args.coco)
    if target.is_dir() or not os.access(target.parent, os.W_OK):
        raise ConfigError(f"--coco {target}: cannot write this file.")
    if args.coco_ids and os.path.realpath(args.coco_ids) == os.path.realpath(target):
        raise ConfigError(f"--coco {target}: the results would replace the annotations.")
    check_output(target, "--coco", is_own_results, force=args.force)
    spec, _ = inference.folder.data(inference.task)
    annotations = Path(args.coco_ids) if args.coco_ids else None
    return CocoResults(spec, annotations)
