"""What was written to a baseline, in words."""

from collections.abc import Iterator
from pathlib import Path

from pytest_llmperf.judge.renewal import smallest_shown
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.records.answers import CHANGED
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import percent
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.diagnosis import findings, speed_limit
from pytest_llmperf.report.lines import block

# Up to this many times the tolerance is what a calm machine gives, and is not worth a warning.
_NOISY = 2.5


def describe(outcome: Outcome, path: Path, *, verbose: bool = False) -> str:
    """Old and new figures, what wastes time, and on a noisy machine the size of slowdown that can be shown."""
    rows = [
        *_replaced(outcome, verbose),
        *(speed_limit(outcome) if verbose else ()),
        *findings(outcome, faults_only=not verbose),
        *(("note", note) for note in outcome.notes),
        *_coarseness(outcome),
    ]
    return block(f"recorded {shown(path)}", rows)


def _replaced(outcome: Outcome, verbose: bool) -> Iterator[tuple[str, str]]:
    if outcome.verdict == "stale":
        yield "replaced", outcome.message
    if outcome.reason == CHANGED:
        yield "change", outcome.message
    main = {*changes.moved(outcome), *wording.columns([outcome])}
    for name in outcome.tolerances:
        if (verbose or name in main) and changes.size(outcome, name):
            yield "change", changes.sentence(outcome, name)


def _coarseness(outcome: Outcome) -> Iterator[tuple[str, str]]:
    reach = smallest_shown(outcome.measurement, outcome.tolerances)
    coarse = [
        f"{percent(reach[name])} in {wording.heading(name, [outcome])}"
        for name in outcome.metrics
        if METRICS[name].takes_bare_tolerance
        and name in reach
        and reach[name] > _NOISY * outcome.tolerances[name]
        and not any(reach[name] <= 2 * reach.get(each, 0) for each in METRICS[name].follows)
    ]
    if coarse:
        yield "warning", f"This baseline is noisy, and can show only slowdowns of at least {' and '.join(coarse)}."
        yield "", "Checks will often have to run the old code too. Record the baseline again once the machine is quiet."
