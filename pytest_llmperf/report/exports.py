"""Figures for other programs: spreadsheets, JUnit and github-action-benchmark."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence

from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.metrics import metrics_in
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import wording
from pytest_llmperf.report.lines import printable
from pytest_llmperf.store.run_file import Run

_COLUMNS = "id name machine finished verdict reason metric depth value baseline change tolerance commit"
_UNITS = {"bytes": ("MiB", 2**-20), "share": ("%", 100.0), "ratio": ("ms a second", 1e3)}


def as_csv(runs: Iterable[Run]) -> str:
    """A row for each figure of each run."""
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons finds no formula after one.
    writer = csv.DictWriter(text, _COLUMNS.split(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for run in runs:
        for outcome in run.tests:
            machine = wording.machine_name(outcome.measurement.machine)
            about = {"id": outcome.id, "name": outcome.name, "machine": machine, "finished": run.finished}
            about |= {"verdict": outcome.verdict, "reason": outcome.reason, "commit": outcome.measurement.commit}
            for figures in list(_figures(outcome)) or [{}]:
                writer.writerow({column: _no_formula(cell) for column, cell in (about | figures).items()})
    return text.getvalue()


def junit_properties(outcome: Outcome) -> Iterator[tuple[str, object]]:
    prefix = "llmperf" if outcome.name is None else f"llmperf.{outcome.name}"
    yield f"{prefix}.verdict", outcome.verdict
    yield f"{prefix}.reason", outcome.reason
    for metric in metrics_in("junit"):
        if figures := outcome.metrics.get(metric):
            named = {f"{prefix}.{metric}": figures.value, f"{prefix}.{metric}.baseline": figures.baseline}
            yield from ((name, value) for name, value in named.items() if value is not None)


def for_benchmark_action(outcomes: Sequence[Outcome]) -> str:
    """Its tool `customSmallerIsBetter`. One direction holds for the whole file, so a speed becomes a time."""
    several_machines, entries = len(wording.machines(outcomes)) > 1, []
    for outcome in outcomes:
        where = f" on {wording.machine_name(outcome.measurement.machine)}" if several_machines else ""
        for name, metric in metrics_in("summary").items():
            if (figures := outcome.metrics.get(name)) and (cost := figures.value) is not None:
                cost = 1 / cost if cost and metric.unit == "rate" else cost
                unit, factor = _UNITS.get(metric.unit, ("ms", 1e3))
                title = f"{printable(label(outcome.key) + where)}: {metric.series or metric.title}"
                entries.append(
                    {"name": title, "unit": unit, "value": round(cost * factor, 4), "extra": outcome.verdict}
                )
    return json.dumps(entries, indent=2) + "\n"


def _figures(outcome: Outcome) -> Iterator[dict[str, object]]:
    for metric, each in outcome.metrics.items():
        if each.value is not None:
            judged = {"change": each.change, "tolerance": each.tolerance}
            yield {"metric": metric, "value": each.value, "baseline": each.baseline, **judged}
    for stage, figure in outcome.stages.items():
        yield {"metric": f"stages.{stage}", "value": figure.value, "baseline": figure.baseline}
    for depth, value, baseline in outcome.curve.points if outcome.curve else ():
        yield {"metric": "tokens_per_second", "depth": depth, "value": value, "baseline": baseline}


def _no_formula(cell: object) -> object:
    """A spreadsheet reads what follows an apostrophe as text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
