"""Writes tables of text as Markdown and as LaTeX. Users' text stays text in both."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # After a row, [ and * are options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def escape_controls(text: str) -> str:
    """Escapes control characters, so that a name cannot control the terminal or break a row."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def to_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        marked = re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", escape_controls(text))
        # Not every dialect lets a backslash escape these, and a URL would become a link.
        return re.sub(r"[<>&~$]|(?<=www)\.|:(?=//)", lambda x: f"&#{ord(x[0])};", marked)

    rows = (
        map(escape, table.header),
        ["---"] * len(table.header),
        *(map(escape, x) for x in table.rows),
    )
    return f"**{escape(table.title)}**\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def to_latex(table: Table) -> str:
    """Returns a `table` environment, which needs the package booktabs."""

    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", escape_controls(text).translate(str.maketrans(_LATEX)))

    header, *rows = (
        rf"    {' & '.join(map(escape, row))} \\" for row in (table.header, *table.rows)
    )
    lines = [
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{escape(table.title)}}}",
        rf"  \begin{{tabular}}{{{'l' * len(table.header)}}}",
        *(r"    \toprule", header, r"    \midrule", *rows, r"    \bottomrule"),
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


WRITERS = {"markdown": to_markdown, "latex": to_latex}
