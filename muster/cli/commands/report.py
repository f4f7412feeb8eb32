"""`muster report`: writes one self-contained HTML page about runs."""

import os
from pathlib import Path

from muster.cli import arguments, console
from muster.cli.commands.runs import add_selection_flags, select_runs
from muster.contracts import ConfigError
from muster.report import build, text
from muster.runs import storage
from muster.runs.safety.outputs import check_output


def command(argv: list[str]) -> int:
    parser = arguments.Parser("report", "Writes one self-contained HTML page about runs.")
    add_selection_flags(parser)
    parser.add_argument(
        "--output", "-o", default="report.html", metavar="FILE", help="by default report.html"
    )
    parser.add_force()
    args = parser.read(argv)
    if "://" in args.output or not args.output.lower().endswith((".html", ".htm")):
        raise ConfigError(f"--output {args.output}: name a local file that ends in .html.")
    path = Path(os.path.abspath(os.path.expanduser(args.output)))
    check_output(path, "--output", build.is_report, force=args.force)
    selection = select_runs(args)
    if not selection.runs:
        raise ConfigError(selection.empty_message)
    page = build.render(selection, args.paths, path.parent)
    try:
        storage.write_atomic(path, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"--output {args.output}: cannot write it: {error.strerror}.") from None
    console.say(f"{text.count_statuses(selection.runs)}\nsaved in {path}")
    return 0
