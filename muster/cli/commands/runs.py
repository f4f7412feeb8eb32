"""`muster runs`: lists, filters, sorts and tags runs."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence

from muster.cli import arguments, console, run_table
from muster.contracts import ConfigError, DataError
from muster.contracts.errors import truncate_list
from muster.report.text import describe_ancestor
from muster.runs.folder import RunFolder
from muster.runs.query import references
from muster.runs.query.lineage import Lineage
from muster.runs.query.selection import Selection, select
from muster.runs.query.summary import RunSummary, map_runs, read_run
from muster.runs.storage import to_json

log = logging.getLogger("muster")


def command(argv: list[str]) -> int:
    parser = arguments.Parser("runs", "Lists runs, the best first, with the settings that differ.")
    add_selection_flags(parser)
    group_help = "a row for each config, with the mean over its seeds and folds"
    parser.add_argument("--group", action="store_true", help=group_help)
    lineage_help = "show the runs and weights that RUN descends from; PATH is where to look"
    parser.add_argument("--lineage", metavar="RUN", help=lineage_help)
    parser.add_argument("--format", choices=list(run_table.PRINTERS), default="table")
    parser.add_repeatable("--tag", "TAG", "add a tag to the listed runs")
    parser.add_repeatable("--untag", "TAG", "remove a tag")
    args = parser.read(argv)
    if args.lineage is not None:
        _print_lineage(parser, args)
        return 0
    _check_tags(args)
    selection = select_runs(args, group=args.group)
    if args.tag or args.untag:
        if not selection.runs:
            raise ConfigError(f"{selection.empty_message} No tag has changed.")
        _update_tags(selection.runs, args.tag, args.untag)
    if not selection.runs:
        log.info("%s", selection.empty_message)
    if selection.runs or args.format != "table":
        run_table.PRINTERS[args.format](selection)
    return 0


def add_selection_flags(parser: arguments.Parser) -> None:
    """Adds the flags that `muster runs` and `muster report` share."""
    add = parser.add_argument
    paths = "a run, a sweep, or a folder or URL of them; by default runs/ and sweeps/"
    add("paths", nargs="*", metavar="PATH", help=paths)
    conditions = "such as optimizer=adam,sgd or 'score>0.5' or tags=baseline; may be repeated"
    parser.add_repeatable("--where", "CONDITION", conditions)
    add("--sort", default="score", metavar="COLUMN", help="ascending; by score, the best first")
    add("--reverse", action="store_true", help="reverse the order")
    add("--top", type=int, metavar="N", help="the first N; by score, N of each ranking")
    parser.add_repeatable("--show", "COLUMNS", "extra columns: AP50,started or 'trainer.*'")


def select_runs(args: argparse.Namespace, *, group: bool = False) -> Selection:
    paths = [path for word in args.paths for path in references.resolve_all(word)]
    return select(paths, args.where, args.show, args.sort, args.top, args.reverse, group=group)


def _print_lineage(parser: arguments.Parser, args: argparse.Namespace) -> None:
    for name, value in vars(args).items():
        is_used = name in ("lineage", "paths") or (name, value) == ("format", "json")
        if not is_used and value != parser.get_default(name):
            raise ConfigError(f"--{name}: --lineage takes only paths, and --format json.")
    path = references.resolve(args.lineage)
    RunFolder.open(path).environment()  # It names what is wrong with the folder.
    ancestors = list(Lineage(args.paths).trace(read_run(path, ["result.json"])))
    if args.format == "json":
        print(to_json(list(map(vars, ancestors)), indent=1).decode(), end="")
        return
    console.say(path if ancestors else f"{path} was trained from scratch.", "bold")
    for ancestor in ancestors:
        console.say("  " * ancestor.depth + describe_ancestor(ancestor))


def _check_tags(args: argparse.Namespace) -> None:
    for tag in args.tag:
        # `--where tags=...` must be able to match the tag exactly.
        if not tag or tag != tag.strip() or not tag.isprintable() or {",", "*"} & set(tag):
            raise ConfigError(
                f"--tag {tag!r}: a tag is printable text with no comma, no *, and no space at its "
                "ends. For several tags, repeat --tag."
            )
        if tag in args.untag:
            raise ConfigError(f"--tag and --untag both name {tag!r}. Keep one of them.")
        if not (args.paths or args.where or args.top):  # It is easily mistaken for a filter.
            raise ConfigError(
                f"--tag {tag} would tag every run. Select runs with a path, --where or --top.\n"
                f"  To list the runs that have this tag: --where {f'tags={tag}'!r}"
            )


def _update_tags(runs: Sequence[RunSummary], add: list[str], remove: list[str]) -> None:
    """Updates every run that it can, and then raises one error for those that it could not."""
    for tag in remove:
        if not any(tag in run.tags for run in runs):
            log.warning("--untag %s: none of these runs has that tag.", tag)
    if absent := [run.path for run in runs if not run.has_files]:
        log.warning("These trials have no run folder to hold tags: %s", truncate_list(absent))

    def update(run: RunSummary) -> bool | DataError:
        try:
            before, run.tags = run.tags, run.folder.update_tags(add, remove)
        except DataError as error:
            return error
        return before != run.tags

    outcomes = map_runs(update, [run for run in runs if run.has_files])
    log.info("Changed the tags of %d run(s).", outcomes.count(True))
    if problems := [str(outcome) for outcome in outcomes if isinstance(outcome, DataError)]:
        raise DataError("\n  ".join(problems))
