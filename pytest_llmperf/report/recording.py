"""What was written to a baseline, in words."""

from collections.abc import Iterator
from pathlib import Path

from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import figure, percent
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report.diagnosis import diagnosis
from pytest_llmperf.report.explanation import block
from pytest_llmperf.verdict.drift import can_drift
from pytest_llmperf.verdict.renewal import smallest_shown

# Up to this many times the tolerance is what a calm machine gives, and is not worth a warning.
_NOISY = 2.5


def describe(outcome: Outcome, path: Path) -> str:
    """Old and new figures, what wastes time, and on a noisy machine the size of slowdown that can be shown."""
    notes = [*_coarseness(outcome), *outcome.notes]
    rows = [*_replaced(outcome), *diagnosis(outcome), *(("note", note) for note in notes)]
    return block(f"recorded {shown(path)}", rows)


def _replaced(outcome: Outcome) -> Iterator[tuple[str, str]]:
    if outcome.verdict == "stale":
        yield "replaced", outcome.message
    unit = outcome.measurement.unit
    for name in outcome.tolerances:
        metric = outcome.metrics.get(name)
        if metric and metric.baseline is not None and metric.value is not None:
            yield "old, new", f"{name} {figure(name, metric.baseline, unit)} -> {figure(name, metric.value, unit)}"


def _coarseness(outcome: Outcome) -> Iterator[str]:
    reach = smallest_shown(outcome.measurement, outcome.tolerances, drifts=can_drift(outcome.measurement))
    coarse = [
        f"{percent(reach[name], signed=False)} in {name}"
        for name in outcome.metrics
        if METRICS[name].takes_bare_tolerance
        and name in reach
        and reach[name] > _NOISY * outcome.tolerances[name]
        and not any(reach[name] <= 2 * reach.get(each, 0) for each in METRICS[name].follows)
    ]
    if coarse:
        yield f"This baseline can show only slowdowns of at least {' and '.join(coarse)}."
