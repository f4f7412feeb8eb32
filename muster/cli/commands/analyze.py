"""`muster analyze RUN`."""

from __future__ import annotations

import argparse
import csv
import io
import os
from functools import cache, partial
from pathlib import Path

from muster.analysis import examples, sentences, thresholds
from muster.analysis.findings import Analysis
from muster.analysis.sources import Pool, Request, find_predictions
from muster.cli import console
from muster.cli.commands import resume
from muster.cli.inference_arguments import add_threshold
from muster.cli.progress import ProgressDisplay
from muster.cli.run_table import escape_formula
from muster.contracts import ConfigError
from muster.contracts.predictions import ClassScores, DetectedObjects
from muster.data.splits import infer_split
from muster.inference.loading import check_task
from muster.report import analysis as page
from muster.runs import storage
from muster.runs.folder import ANALYSIS_FOLDER, ANALYSIS_PAGE, SWEEP_FILE, RunFolder
from muster.runs.query import groups, index, references
from muster.runs.safety.outputs import check_output

MISTAKES_FILE = "label_mistakes.csv"

_MAX_PRINTED_CLASSES = 15


def command(argv: list[str]) -> int:
    parser = resume.make_parser(
        "analyze", "Explains a model's errors. A cross-validation's sweep pools its folds."
    )
    parser.add_checkpoint()
    parser.add_argument("--split", help="train, validation (the default) or test")
    parser.add_argument("--task", metavar="NAME", help="which task of a multitask run")
    add_threshold(parser, "count the errors at this threshold")
    parser.add_argument("--output", metavar="DIR", help="by default, RUN/analysis/SPLIT")
    parser.add_argument("--json", action="store_true", help="print only the findings, as JSON")
    parser.add_force()
    args = parser.read(argv)
    if args.threshold is not None:
        thresholds.parse(args.threshold)
    split = args.split and (infer_split(args.split) or args.split)
    root, folders = _find_runs(references.resolve(args.run), split)
    check_task(folders[0].config().get("tasks", {}), args.task)
    if "://" in (args.output or root):
        raise ConfigError(f"{args.output or root} is not a local folder. Name one with --output.")
    if args.output:
        _check_folder(Path(args.output).expanduser(), args.force)

    pool = validation = _pool_predictions(folders, args, split)
    has_scores = isinstance(pool.kinds[0], ClassScores | DetectedObjects)
    if args.threshold is not None and not has_scores:
        raise thresholds.refuse(args.threshold)
    others = [line for line in args.overrides if not _is_data_key(line)]
    if has_scores and (pool.split != "validation" or others != args.overrides):
        own_data = argparse.Namespace(**{**vars(args), "overrides": others})
        validation = _pool_predictions(folders, own_data, "validation")
    analysis = Analysis(pool, validation if has_scores else None, args.threshold)
    found = analysis.to_dict()

    name = "-".join(filter(None, [args.task, pool.split]))
    if args.overrides or args.checkpoint != "best":
        name += f"-{storage.hash_json([args.overrides, args.checkpoint])[:8]}"
    target = Path(args.output or Path(root, ANALYSIS_FOLDER, name)).expanduser().absolute()
    _check_folder(target, args.force)
    is_learnt = pool.split == "train" and others == args.overrides
    found = {"findings": sentences.write_sentences(found, is_learnt=is_learnt), **found}
    found |= {
        "page": str(target / ANALYSIS_PAGE),
        "label_mistakes_csv": str(target / MISTAKES_FILE),
    }
    html = page.render(analysis, found, " ".join([Path(root).absolute().name, *args.overrides]))
    try:
        storage.write_atomic(target / ANALYSIS_PAGE, html.encode(errors="backslashreplace"))
        storage.write_atomic(target / MISTAKES_FILE, _format_mistakes(analysis))
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}. Use --output.") from None
    if args.json:
        print(storage.to_json(found, indent=1).decode(), end="")
    else:
        _show(found)
    return 0


def _find_runs(path: str, split: str | None) -> tuple[str, list[RunFolder]]:
    """Returns the folder for the analysis, and the run or the folds of a sweep's best config."""
    if not os.path.isfile(os.path.join(path, SWEEP_FILE)):
        return str((folder := RunFolder.open(path)).path), [folder]
    trials = index.find_runs(references.find_best_trials(references.BEST + path))
    scored = groups.group_runs(trials)[0].scored
    seeds = [(run.settings.get("seed"), run.settings.get("data.holdout_seed")) for run in scored]
    folds = [run for run, seed in zip(scored, seeds, strict=True) if seed == seeds[0]]
    if len(folds) < 2 or split not in (None, "validation"):
        reason = "has no folds to pool" if len(folds) < 2 else "pools only its validation folds"
        raise ConfigError(f"{path} is a sweep, which {reason}. Name a trial, or best:{path}.")
    return path, [run.folder for run in folds]


def _pool_predictions(
    folders: list[RunFolder], args: argparse.Namespace, split: str | None
) -> Pool:
    parts = []
    for folder in folders:
        compose = cache(partial(resume.compose_recorded, folder, args, ["strategy=auto"]))
        request = Request(folder, args.task, args.checkpoint, compose, bool(args.overrides))
        with ProgressDisplay(quiet=True) as display:
            parts.append(find_predictions(request, split, display))
    return Pool(parts)


def _is_data_key(line: str) -> bool:
    return "data" in line.lstrip("+").partition("=")[0].split(".")[:3:2]


def _check_folder(folder: Path, force: bool) -> None:
    def is_own(path: Path) -> bool:
        return " · Muster analysis</title>".encode() in (path / ANALYSIS_PAGE).read_bytes()

    if folder.is_file():
        raise ConfigError(f"--output {folder}: this is a file. Name a folder.")
    check_output(folder, f"--output {folder}", is_own, force=force)


def _format_mistakes(analysis: Analysis) -> bytes:
    """A text or a table's row is quoted."""
    pool, rows = analysis.pool, []
    is_quoted = isinstance(examples.read_input(pool, 0), str)
    for rank, suspect in enumerate(analysis.suspects, 1):
        text = {"input": examples.read_input(pool, suspect.row)} if is_quoted else {}
        row = {"rank": rank, "likely": int(suspect.is_likely)} | analysis.describe_suspect(suspect)
        rows.append({name: escape_formula(cell) for name, cell in (row | text).items()})
    columns = list(rows[0]) if rows else ["rank", "likely", *pool.identify(0), "label", "suggested"]
    writer = csv.DictWriter(content := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows(rows)
    return content.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the mark.


def _show(found: sentences.Findings) -> None:
    for line in found["findings"]:
        console.say(line)
    if classes := sorted(found.get("classes", ()), key=lambda x: (not x["support"], x["f1"])):
        keys = [key for key in ("precision", "recall", "f1", "iou", "ap") if key in classes[0]]
        rows = [
            [
                x["class"],
                f"{x['support']:,}",
                *("-" if x[k] is None else f"{x[k]:.3f}" for k in keys),
            ]
            for x in classes[:_MAX_PRINTED_CLASSES]
        ]
        console.say("")
        ap = "ap50" if "lost_ap50" in found else "ap"
        console.table(rows, ["class", "support", *(ap if key == "ap" else key for key in keys)])
        if more := len(classes[_MAX_PRINTED_CLASSES:]):
            console.say(f"and {more:,} better classes")
    console.say(f"\npage: {found['page']}\nlabels to review: {found['label_mistakes_csv']}")
