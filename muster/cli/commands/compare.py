"""`muster compare A B`: tests whether runs, or groups of runs, really differ."""

from __future__ import annotations

import re
from typing import Any

from muster.cli import arguments, console
from muster.comparison import effects, sides
from muster.comparison.changes import Change
from muster.comparison.effects import Comparison, Effect
from muster.report import verdict
from muster.report.text import format_metric, format_setting
from muster.runs.storage import to_json


def command(argv: list[str]) -> int:
    parser = arguments.Parser(
        "compare", "Compares each variant with a baseline, with 95% intervals and a verdict."
    )
    side_help = (
        "the baseline, then the variants. Each is a run, a sweep or a folder of runs, best:SWEEP, "
        "tag:NAME, or conditions such as 'optimizer=adam model=resnet18'"
    )
    parser.add_argument("sides", nargs="+", metavar="SIDE", help=side_help)
    parser.add_repeatable(
        "--in", "PATH", "where conditions and tags look; by default runs/ and sweeps/"
    )
    parser.add_argument(
        "--metric", metavar="NAME", help="for the verdict; by default the monitored"
    )
    parser.add_repeatable("--show", "METRICS", "extra metrics: AP/cat,AP/dog or 'AP/*'")
    split_help = "test uses the results of `muster evaluate --split test`"
    parser.add_argument("--split", choices=("validation", "test", "train"), help=split_help)
    data_help = "use the results of `muster evaluate RUN data.path=PATH`, or of data=NAME"
    parser.add_argument("--data", metavar="PATH", help=data_help)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.read(argv)
    patterns = [pattern for text in args.show for pattern in text.split(",")]
    found = sides.find_sides(args.sides, vars(args)["in"])
    comparisons = effects.compare(found, args.split, args.metric, patterns, args.data)
    if args.json:
        print(
            to_json({"comparisons": list(map(_to_record, comparisons))}, indent=1).decode(), end=""
        )
        return 0
    for comparison in comparisons:
        _print_details(comparison)
    if notes := list({note: None for x in comparisons for note in verdict.list_caveats(x)}):
        console.say("What the intervals leave out", "bold")
        console.say("".join(f"- {note}\n" for note in notes))
    if comparisons[1:]:
        console.say(f"The intervals are widened for {len(comparisons)} variants (Bonferroni).")
    for comparison in comparisons:
        console.say(verdict.describe_verdict(comparison), "bold")
    return 0


def print_changes(changes: list[Change], header: list[str]) -> None:
    def show(value: Any) -> str:
        return re.sub(r"^([0-9a-f]{12})[0-9a-f]{28,}$", r"\1", format_setting(value))

    rows = [[x.kind, x.name, show(x.before), show(x.after)] for x in changes]
    console.table(rows, ["differs in", "", *header])


def _print_details(comparison: Comparison) -> None:
    for letter, side in (("A", comparison.baseline), ("B", comparison.variant)):
        paths = [run.path for run in side.group.scored]
        runs = f" ({len(paths)} runs)" if paths[1:] else ""
        console.say(f"{letter}: {side.name}{runs}", "bold")
    console.say("")
    if comparison.changes:
        print_changes(comparison.changes, ["A", "B"])
    else:
        console.say("Their settings, code and data are the same.")
    console.say("")
    if not comparison.effects:
        return
    repeats, all_effects = verdict.name_repeats(comparison), comparison.effects.values()
    level = verdict.format_level(comparison)
    columns = {
        " of ".join(filter(None, (comparison.split, comparison.data))): list(comparison.effects),
        "A": [format_metric(x.baseline) for x in all_effects],
        "B": [format_metric(x.variant) for x in all_effects],
        "B - A": [verdict.format_signed(x.difference) for x in all_effects],
        f"{level} over examples": [
            verdict.format_interval(x.over_examples and x.over_examples.interval)
            for x in all_effects
        ],
        f"{level} over {repeats}": [verdict.format_interval(x.over_runs) for x in all_effects],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    console.table(list(zip(*columns.values(), strict=True)), list(columns))
    methods = []
    if test := next(filter(None, (x.over_examples for x in all_effects)), None):
        is_whole = any(task.count == test.units for task in comparison.scored[0][0].tasks)
        units = f"{test.units:,} {'examples' if is_whole else 'groups of related examples'}"
        methods.append(f"Over examples: a paired bootstrap of {units}.")
    if any(x.over_runs for x in all_effects):
        methods.append(f"Over {repeats}: the {verdict.METHODS[comparison.method]}.")
    console.say("".join(f"{line}\n" for line in methods))


def _to_record(comparison: Comparison) -> dict[str, Any]:
    def describe(effect: Effect) -> dict[str, Any]:
        test, runs = effect.over_examples, effect.over_runs
        return {
            "baseline": effect.baseline,
            "variant": effect.variant,
            "difference": effect.difference,
            "over_examples": test
            and {"low": test.interval.low, "high": test.interval.high, "count": test.units},
            "over_runs": runs and {**runs._asdict(), "method": comparison.method},
        }

    named = (("baseline", comparison.baseline), ("variant", comparison.variant))
    return {
        **{key: {"name": x.name, "runs": [run.path for run in x.group.scored]} for key, x in named},
        "split": comparison.split,
        "data": comparison.data,
        "evaluations": [str(scores.folder) for side in comparison.scored for scores in side],
        "changes": [change._asdict() for change in comparison.changes],
        "confidence": 1 - comparison.alpha,
        "metrics": {name: describe(effect) for name, effect in comparison.effects.items()},
        "metric": comparison.metric,
        "significant": comparison.is_significant,
        "verdict": verdict.describe_verdict(comparison),
        "caveats": verdict.list_caveats(comparison),
    }
