"""`muster reproduce RUN`: trains a run again, and says whether it came out the same."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from typing import Any

from muster.cli import arguments, console
from muster.cli.commands import train
from muster.cli.commands.compare import print_changes
from muster.comparison.changes import Change, list_changes
from muster.config.compose import Composer
from muster.config.overrides import quote_value
from muster.contracts import ConfigError
from muster.registry import plugins
from muster.report.text import format_metric
from muster.runs import checkpoints, plugin_code, settings, storage
from muster.runs.folder import RunFolder
from muster.runs.query import references
from muster.runs.query.groups import Group
from muster.runs.query.lineage import Lineage
from muster.runs.query.summary import RunSummary, read_run

_MAY_CHANGE = ("run_dir", "data.path", "threads", "strategy")


def command(argv: list[str]) -> int:
    """The status is 0 if the weights or the score came out the same, and otherwise 1."""
    args = _make_parser().read(argv)
    for line in args.overrides:
        key = line.partition("=")[0]
        if not (key in _MAY_CHANGE or key.startswith("strategy.") or key.endswith(".data.path")):
            raise ConfigError(
                f"{line}: only {', '.join(_MAY_CHANGE)} may change. For a variant of the run, use "
                "`muster --config-path RUN`."
            )
    folder = references.open_run(args.run)
    original, launch = read_run(str(folder.path), ["result.json"]), folder.environment()
    if original.status != "completed" or original.score is None:
        raise ConfigError(f"{args.run} is {original.status}, and has no final score to reproduce.")
    if edits := settings.list_edits(folder.path):
        raise ConfigError(
            f"{folder.path / 'config.yaml'} has been edited since: {', '.join(edits)}."
        )
    _load_plugins(folder, launch, args.named_plugins)
    lines = ["mlflow=false", *_locate_parents(original), *args.overrides]
    config = Composer(recorded=folder.config()).compose(lines).run
    if config.run_dir and RunFolder(storage.to_path(config.run_dir)).started:
        raise ConfigError(f"run_dir={config.run_dir}: this holds a run. Name a new folder.")
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        result = train.train(config, arguments.launch_record(["reproduce", *argv]))
    if result["status"] != "completed" or not result["run_dir"]:
        return train.exit_status(result)

    again = read_run(result["run_dir"], ["result.json"])
    changes = list_changes(Group([original]), Group([again]))
    changes += [
        Change("history", "resumed at step", x, None) for x in _list_changed_resumes(launch)
    ]
    outcome = {
        "run": original.path,
        "reproduction": again.path,
        "same_weights": result["weights_sha256"] == folder.result()["weights_sha256"],
        "same_score": again.score == original.score,
        "metric": original.metric,
        "scores": [original.score, again.score],
        "changes": [change._asdict() for change in changes],
    }
    if args.json:
        print(storage.to_json(outcome, indent=1).decode(), end="")
    else:
        _print_outcome(outcome, changes, launch)
    return 0 if outcome["same_weights"] or outcome["same_score"] else 1


def _make_parser() -> arguments.Parser:
    parser = arguments.Parser("reproduce", "Trains a run again, from its recorded config and code.")
    parser.add_argument("run", metavar="RUN", help=arguments.RUN_HELP)
    parser.add_overrides()
    # Under its usual name, the current project's plug-ins would replace the recorded ones.
    options: dict[str, Any] = {"dest": "named_plugins", "action": "append", "default": []}
    text = "use this in place of the recorded plug-in of the same name"
    parser.add_argument("--plugin", metavar="FILE_OR_MODULE", help=text, **options)
    parser.add_argument("--json", action="store_true", help="print only the outcome, as JSON")
    return parser


def _load_plugins(folder: RunFolder, launch: dict[str, Any], named: list[str]) -> None:
    taken = set(map(os.path.basename, named))
    restored = plugin_code.restore(folder.path, launch)
    requested = [*named, *(x for x in restored if os.path.basename(x) not in taken)]
    if restored:
        plugins.load(requested)
    else:
        arguments.load_recorded_plugins(folder.path, launch, requested)


def _locate_parents(run: RunSummary) -> list[str]:
    """Returns overrides for the parents that have moved, or whose best checkpoint has changed."""
    lines = []
    for parent in run.parents:
        value = str(run.settings.get(str(parent.key)))
        if not value.startswith(parent.run):  # The config holds a copy, as of a genotype.
            continue
        if not (path := Lineage([]).find(parent, run.path)):
            raise ConfigError(
                f"{parent.key}: the run {parent.run} is gone, and {run.path} needs it. If it has "
                "moved, put it or a link to it beside that run, or in runs/."
            )
        moved = storage.absolute(path) + value.removeprefix(parent.run)
        is_other = parent.launch_id and read_run(path, ["result.json"]).best_step != parent.step
        if is_other and parent.key == "trainer.warm_start" and parent.step is not None:
            kept = checkpoints.step_path(RunFolder.open(path).checkpoints, parent.step)
            moved = str(kept) if storage.exists(kept) else moved
        lines.append(f"{parent.key}={quote_value(moved)}")
    return lines


def _list_changed_resumes(launch: dict[str, Any]) -> list[int]:
    """Returns the steps at which the run was resumed in a way that may have changed its course."""
    keys = ("reuse_key", "threads", "devices", "versions", "cpu")
    changed = (x for x in launch["resumes"] if any(x.get(key) != launch.get(key) for key in keys))
    return [resume.get("from_step") for resume in changed]


def _print_outcome(outcome: dict[str, Any], changes: list[Change], launch: dict[str, Any]) -> None:
    console.say("")
    before, after = map(format_metric, outcome["scores"])
    if outcome["same_weights"]:
        console.say(
            f"Reproduced: the weights are the same, bit for bit ({outcome['metric']} {after}).",
            "bold",
        )
        return
    if changes:
        print_changes(changes, ["the run", "now"])
    else:
        console.say("Nothing that was recorded of the code, the data or the environment differs.")
    if not launch.get("deterministic"):
        console.say(
            "The run did not use deterministic ops. With deterministic=true, a run repeats exactly."
        )
    if outcome["same_score"]:
        console.say(
            f"\nThe weights differ, but the score is the same: {outcome['metric']} {after}.", "bold"
        )
    else:
        gap = f"{outcome['scores'][1] - outcome['scores'][0]:+.2g}"
        console.say(
            f"\nNot reproduced: {outcome['metric']} is {after}, and was {before} ({gap}).", "bold"
        )
