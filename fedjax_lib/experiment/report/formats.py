"""A table for the terminal, a spreadsheet, Markdown and LaTeX. In each, a user's text stays text."""

import csv
import re
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedjax_lib.experiment.report.labels import MISSING, plain
from fedjax_lib.experiment.report.tables import cells

if TYPE_CHECKING:
    import pandas

_FORMULA = re.compile(r"\s*[-=+@\uff0b\uff0d\uff1d\uff20]")  # Spreadsheets also take the full-width signs.
# An underscore within a word is no emphasis. Not every dialect takes a backslash before the second kind.
_MARKDOWN_ESCAPED = re.compile(r"[\\`*\[\]{}|]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_ENTITY = re.compile(r"[&<>$~^@]|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        MISSING: r"\textendash{}",
        "\N{INFINITY}": r"$\infty$",
        "\N{REPLACEMENT CHARACTER}": "?",
    }
)
_LATEX_HEADER_WIDTH = 12


def print_table(frame: "pandas.DataFrame", console: Console) -> None:
    """Print what `table` returned, or some of its rows."""
    header, rows, caption, leader = cells(frame)
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, [*name.split(), *texts]), default=0) for name, *texts in columns]
    # Where the labels would be squeezed, the last columns continue in a table below.
    room = console.width - min(widths[0], 2 * console.width // 5)
    blocks = [[1]]
    for index in range(2, len(header)):
        if sum(widths[each] + 2 for each in [*blocks[-1], index]) > room:
            blocks.append([])
        blocks[-1].append(index)
    for block in blocks:
        printed = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        printed.add_column(overflow="fold")
        for index in block:
            printed.add_column(Text(header[index]), justify="right", overflow="fold", width=widths[index])
        for place, row in enumerate(rows):
            printed.add_row(*(Text(row[index]) for index in [0, *block]), style="bold" if place == leader else None)
        console.print(printed)
        console.print()
    console.print(Text(caption), soft_wrap=False)


def to_csv(frame: "pandas.DataFrame") -> str:
    """Every number in full, with what it was measured on."""

    def inert(text: str) -> str:
        return ("'" if _FORMULA.match(plain(text)) else "") + plain(text)

    stated = frame.assign(score=inert(frame.attrs["score"]), split=frame.attrs["split"])
    return stated.rename(index=inert, columns=inert).to_csv(quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def to_markdown(frame: "pandas.DataFrame") -> str:
    def escape(text: str) -> str:
        return _MARKDOWN_ENTITY.sub(lambda found: f"&#{ord(found[0])};", _MARKDOWN_ESCAPED.sub(r"\\\g<0>", text))

    def line(row: Iterable[str]) -> str:
        return f"| {' | '.join(row)} |\n"

    header, rows, caption, _ = cells(frame)
    rule = [":--", *["--:"] * (len(header) - 1)]
    return (
        "".join(map(line, [map(escape, header), rule, *(map(escape, row) for row in rows)])) + f"\n{escape(caption)}\n"
    )


def to_latex(frame: "pandas.DataFrame") -> str:
    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(_LATEX))

    def stacked(name: str) -> str:
        return r"\shortstack[r]{" + r"\\{}".join(map(escape, textwrap.wrap(name, _LATEX_HEADER_WIDTH))) + "}"

    header, rows, caption, _ = cells(frame)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(["", *map(stacked, header[1:])]) + r" \\",
        r"\midrule",
        # Without the braces, a label that begins with [ or * is an option of the line before.
        *("{}" + " & ".join(map(escape, row)) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
