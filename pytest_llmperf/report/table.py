"""Tables for a terminal, and the summary: a row for each measurement."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.lines import printable

# Where figures stand below their name, each starts at a multiple of this. Two fit in 80 columns.
_TAB = 39
_TITLE = len("first token")


@dataclass(frozen=True)
class Row:
    """The name is a user's text. It is never cut or folded, so that it can be searched for and copied."""

    name: str
    cells: Sequence[str]
    verdict: str = ""
    titles: Sequence[str] = ()
    """Where it has other words for its figures than the columns have."""


def summary(outcomes: Sequence[Outcome], width: int) -> list[tuple[str, str]]:
    """Each line, with the verdict that it belongs to."""
    columns = wording.columns(outcomes)
    titles = Row("measurement", [wording.heading(name, outcomes) for name in columns], "verdict")

    def row(outcome: Outcome) -> Row:
        cells = [changes.cell(outcome, name) for name in columns]
        return Row(label(outcome.key), cells, outcome.verdict, [wording.heading(name, [outcome]) for name in columns])

    return fitted(titles, list(map(row, outcomes)), width)


def fitted(titles: Row, rows: Sequence[Row], width: int) -> list[tuple[str, str]]:
    """In columns if they fit. Else each name has a line of its own, and its figures follow."""
    cells = [(each.verdict, *(cell or "-" for cell in each.cells), printable(each.name)) for each in (titles, *rows)]
    lines = aligned(cells)
    if max(map(cell_len, lines)) <= width:
        return list(zip(lines, ["", *(row.verdict for row in rows)], strict=True))
    margin = max((len(row.verdict) for row in rows), default=0)
    indent = "  " if margin else "    "
    return [
        (line, row.verdict)
        for row in rows
        for line in (
            f"{row.verdict:<{margin}}  {printable(row.name)}",
            *(indent + each for each in _flowing(titles, row, max(width - len(indent), _TAB))),
        )
    ]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A column of words, then figures, then a user's text, which rich never sees."""
    columns = (Column(justify="right" if index else "left") for index in range(len(rows[0]) - 1))
    table = Table.grid(*columns, padding=(0, 2, 0, 0))
    for row in rows:
        table.add_row(*row[:-1])
    drawn = Console(width=10_000, height=1, markup=False).render_lines(table, pad=False)
    return [f"{''.join(part.text for part in line)}  {row[-1]}" for line, row in zip(drawn, rows, strict=True)]


def _flowing(titles: Row, row: Row, width: int) -> list[str]:
    lines: list[str] = []
    figures = zip(row.titles or titles.cells, row.cells, strict=True)
    for text in (f"{title:<{_TITLE}} {cell}" for title, cell in figures if cell):
        if lines and (start := _TAB * math.ceil((len(lines[-1]) + 2) / _TAB)) + len(text) <= width:
            lines[-1] = lines[-1].ljust(start) + text
        else:
            lines += textwrap.wrap(text, width, subsequent_indent=" " * (_TITLE + 1))
    return lines
