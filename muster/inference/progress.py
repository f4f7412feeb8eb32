"""Shows the progress of a long prediction on stderr, since stdout may hold its results."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_NOTES = 15

log = logging.getLogger("muster")


@contextmanager
def show_progress(total: int, unit: str, *, prints: bool = False) -> Iterator[Callable[..., None]]:
    """Yields a function to call with how many more are done, and with any detail to show.

    A terminal gets a bar, unless the command `prints` there. A log gets a note now and then.
    """
    is_hidden = not sys.stderr.isatty() or (prints and sys.stdout.isatty())
    columns = MofNCompleteColumn(), *Progress.get_default_columns()
    done, noted = 0, time.monotonic()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(unit, total=total)

    def advance(count: int = 1, detail: str = "") -> None:
        nonlocal done, noted
        done += count
        bar.update(task, completed=done, description=unit + detail)
        if not sys.stderr.isatty() and time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
            log.info("Done: %s of %s %s%s.", f"{done:,}", f"{total:,}", unit, detail)
            noted = time.monotonic()

    with nullcontext() if is_hidden else bar:
        yield advance
