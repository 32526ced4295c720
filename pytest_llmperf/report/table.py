"""The summary table: a row for each measurement."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from pytest_llmperf.records.formulas import requests_and_failures
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.units import counted, figure, percent
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.explanation import printable


def lines(outcomes: Sequence[Outcome]) -> list[str]:
    """The heading, then one line for each outcome. In brackets stands each figure's change against its baseline.

    The id comes last and is never cut or folded, so that it can be searched for and copied.
    """
    columns = wording.columns(outcomes)
    heading = "verdict", *(wording.heading(name, outcomes) for name in columns), "trials", "measurement"
    return aligned([heading, *(_row(outcome, columns) for outcome in outcomes)])


def aligned(rows: Sequence[Sequence[str]], *, words: int = 1) -> list[str]:
    """So many columns of words, then figures, then a user's text, which rich never sees."""
    columns = (Column(justify="left" if index < words else "right") for index in range(len(rows[0]) - 1))
    table = Table.grid(*columns, padding=(0, 2, 0, 0))
    for row in rows:
        table.add_row(*row[:-1])
    drawn = Console(width=10_000, height=1, markup=False).render_lines(table, pad=False)
    return [f"{''.join(part.text for part in line)}  {row[-1]}" for line, row in zip(drawn, rows, strict=True)]


def _row(outcome: Outcome, columns: Sequence[str]) -> tuple[str, ...]:
    figures = (_cell(outcome, metric) for metric in columns)
    return outcome.verdict, *figures, _trials(outcome), printable(label(outcome.key))


def _cell(outcome: Outcome, name: str) -> str:
    metric = changes.on_show(outcome, name)
    if metric is None or metric.value is None:
        return "-"
    text = figure(name, metric.value, outcome.measurement.unit)
    return f"{text} ({percent(metric.value / metric.baseline - 1)})" if metric.baseline else text


def _trials(outcome: Outcome) -> str:
    processes = outcome.measurement.processes
    if not processes:
        return "-"
    kept, dropped = sum(len(each.trials) for each in processes), sum(each.dropped for each in processes)
    requests = requests_and_failures(processes)[0]
    spread = f" in {len(processes)} {'pairs' if outcome.paired else 'processes'}" if len(processes) > 1 else ""
    return f"{counted(requests, 'request') if requests else kept}{spread}" + (f", {dropped} dropped" if dropped else "")
