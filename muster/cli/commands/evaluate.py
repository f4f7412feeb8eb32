"""`muster evaluate RUN`."""

from __future__ import annotations

from muster.cli import console
from muster.cli.commands import resume
from muster.cli.progress import ProgressDisplay
from muster.engine.evaluate import evaluate
from muster.runs.query import references
from muster.runs.storage import to_json


def command(argv: list[str]) -> int:
    parser = resume.make_parser(
        "evaluate", "Evaluates a checkpoint. data.path=DIR evaluates it on other data."
    )
    parser.add_checkpoint()
    parser.add_argument("--split", help="train, validation (the default) or test")
    parser.add_argument("--json", action="store_true", help="print only the result, as JSON")
    args = parser.read(argv)
    folder = references.open_run(args.run)
    config = resume.compose_recorded(folder, args, ["strategy=auto"])
    with ProgressDisplay(quiet=args.json) as display:
        result = evaluate(folder, config, args.split, args.checkpoint, display)
    if args.json:
        print(to_json(result, indent=1).decode(), end="")
    else:
        console.show_metrics(result["metrics"])
        if "saved_in" in result:
            console.say(f"saved in {result['saved_in']}")
    return 0
