"""Each process of a run against those of the baseline and the tolerance, on a strip for each gated metric."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_llmperf.judge.gate import Gate
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording

# Percent of a strip's width. The baseline is at one place on every strip, and each has a scale of its own.
BASELINE_AT = 34
_MARGIN = 3


@dataclass(frozen=True)
class Strip:
    """Worse is to the right, for a rate too. A dot is a place and its figure."""

    metric: str
    allowed: float
    """The share by which the cost may grow: the tolerance, or the floor where that is more."""
    limit_at: float
    before: Sequence[tuple[float, str]]
    after: Sequence[tuple[float, str]]
    pairs: Sequence[tuple[float, float]]
    """The places of the processes that took turns."""


def strips(outcome: Outcome) -> Iterator[Strip]:
    for metric, figures in outcome.metrics.items():
        # A process's figure is that of its whole curve, and says nothing about a depth range.
        whole = changes.on_show(outcome, metric) == figures
        if (
            whole
            and METRICS[metric].unit != "share"
            and figures.tolerance is not None
            and figures.baseline
            and figures.value
        ):
            yield _strip(outcome, metric, figures.baseline, figures.value, figures.tolerance)


def _strip(outcome: Outcome, metric: str, baseline: float, median: float, tolerance: float) -> Strip:
    power = -1 if METRICS[metric].unit == "rate" else 1
    old = outcome.reference.processes.get(metric, ()) if outcome.reference else ()
    new = [METRICS[metric].value([process]) for process in outcome.measurement.processes]
    before = [each for each in old if each > 0] or [baseline]
    after = [each for each in new if each] or [median]
    limit = Gate.around(metric, baseline**power, tolerance).worse
    moves = {each: power * math.log(each / baseline) for each in (*before, *after)}
    room_right, room_left = 100 - BASELINE_AT - _MARGIN, BASELINE_AT - _MARGIN
    a_percent = max(max(2 * limit, *moves.values()) / room_right, -min(moves.values()) / room_left) or 1

    def dots(figures: Sequence[float]) -> list[tuple[float, str]]:
        return [(BASELINE_AT + moves[each] / a_percent, wording.amount(outcome, metric, each)) for each in figures]

    above, below = dots(before), dots(after)
    is_paired = outcome.paired and len(above) == len(below) == outcome.paired.pairs
    pairs = [(was[0], now[0]) for was, now in zip(above, below, strict=True)] if is_paired else []
    return Strip(metric, math.expm1(limit), BASELINE_AT + limit / a_percent, above, below, pairs)
