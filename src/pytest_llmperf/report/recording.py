"""What was written to a baseline, in words."""

from pathlib import Path

from pytest_llmperf.baseline.text_files import shown
from pytest_llmperf.records.units import figure, percent
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report.explanation import printable
from pytest_llmperf.verdict.rule import detectable_slowdown

_TIMINGS = ("ttft_s", "tokens_per_second")
# Up to this many times the tolerance is what a calm machine gives, and is not worth a warning.
_NOISY = 2


def describe(outcome: Outcome, path: Path) -> str:
    """Old and new figures, and on a noisy machine the size of slowdown that the baseline can show."""
    processes = outcome.measurement.processes
    lines = [f"recorded {shown(path)}"]
    if outcome.verdict == "stale":
        lines.append(f"  replaced  {outcome.message}")
    for name in outcome.tolerances:
        metric = outcome.metrics.get(name)
        if metric and metric.baseline is not None and metric.value is not None:
            old, new = (figure(name, value, processes[0].unit) for value in (metric.baseline, metric.value))
            lines.append(f"  {name} {old} -> {new}")
    reach = detectable_slowdown(processes, outcome.tolerances)
    coarse = [
        f"{percent(reach[name], signed=False)} in {name}"
        for name in _TIMINGS
        if reach.get(name, 0) > _NOISY * outcome.tolerances[name]
    ]
    if coarse:
        lines.append(f"  note      This baseline can show only slowdowns of at least {' and '.join(coarse)}.")
    lines += [f"  note      {note}" for note in outcome.notes]
    return "\n".join(map(printable, lines))
