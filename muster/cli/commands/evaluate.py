"""`muster evaluate RUN`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from muster.cli import arguments, console
from muster.cli.commands import resume
from muster.cli.progress import ProgressDisplay
from muster.contracts import ConfigError
from muster.engine.evaluate import evaluate
from muster.runs.folder import RunFolder
from muster.runs.query import references
from muster.runs.storage import to_json


def command(argv: list[str]) -> int:
    parser = resume.make_parser(
        "evaluate", "Evaluates a checkpoint. data.path=DIR evaluates it on other data."
    )
    parser.add_checkpoint()
    parser.add_argument("--split", help="train, validation (the default) or test")
    parser.add_argument("--json", action="store_true", help="print only the result, as JSON")
    parser.add_argument("--export", metavar="DIR", help="score this export, in its own runtime")
    args = parser.read(argv)
    folder = references.open_run(args.run)
    if args.export is not None:
        result = _evaluate_export(folder, args)
    else:
        config = resume.compose_recorded(folder, args, ["strategy=auto"])
        with ProgressDisplay(quiet=args.json) as display:
            result, _ = evaluate(folder, config, args.split, args.checkpoint, display)
    if args.json:
        print(to_json(result, indent=1).decode(), end="")
    else:
        console.show_metrics(result["metrics"])
        if "saved_in" in result:
            console.say(f"saved in {result['saved_in']}")
    return 0


def _evaluate_export(folder: RunFolder, args: argparse.Namespace) -> dict[str, Any]:
    from muster.inference.export_evaluation import evaluate_export

    if args.checkpoint != "best" or args.config_dir:
        flag = "--config-dir" if args.config_dir else "--checkpoint"
        raise ConfigError(f"{flag}: an export has its own weights and settings.")
    arguments.load_run_plugins(folder, args.plugin)
    result = evaluate_export(folder, Path(args.export).expanduser(), args.split, args.overrides)
    if not args.json:
        console.say(
            f"{result['kind']} of step {result['step']}, {result['bytes'] / 1e6:.1f} MB, on "
            f"{result['examples']:,} {result['split']} examples: {result['latency_ms']:.1f} ms each"
        )
    return result
