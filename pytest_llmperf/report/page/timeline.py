"""When the tokens of a typical generation arrive, and where it stalls."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median

import numpy as np

from pytest_llmperf.records.formulas import waits_by_position
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import duration
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report.page.plot import Plot, Point

# A stall is a wait of so many times the usual one.
_STALL = 3
_MOST_STALLS = 12
_MOST_TICKS = 64
_MOST_POINTS = 200


@dataclass(frozen=True)
class Lane:
    """Places are percentages of the longer side's latency."""

    kind: str
    first_at: float
    last_at: float
    ticks: str
    """An SVG path with a stroke for each token."""
    stalls: Sequence[tuple[float, float, str]]
    text: str


@dataclass(frozen=True)
class Timeline:
    lanes: Sequence[Lane]
    waits: Plot | None


def of(outcome: Outcome) -> Timeline | None:
    trials = outcome.measurement.trials
    if not trials or outcome.verdict == "invalid" or outcome.measurement.kind != "stream":
        return None
    sides: dict[str, Sequence[float]] = {"after": np.median(waits_by_position(trials), axis=0).tolist()}
    if outcome.reference and outcome.reference.waits_us:
        sides = {"before": outcome.reference.waits_us, **sides}
    stalls = {kind: _stalls(waits) for kind, waits in sides.items()}
    gap = outcome.metrics.get("token_gap_s")
    # A gap can be beyond its tolerance and yet be short of a stall. One that only follows the decode speed is none.
    if gap and gap.verdict == "regressed" and not stalls["after"]:
        stalls["after"] = _stalls(sides["after"], 1 + (gap.tolerance or 0))[:1]
    longest_us = max(map(sum, sides.values())) or 1
    lanes = [_lane(kind, waits, stalls[kind], longest_us) for kind, waits in sides.items()]
    return Timeline(lanes, _waits(sides, stalls["after"], outcome.measurement.unit.removesuffix("s")))


def _stalls(waits_us: Sequence[float], times: float = _STALL) -> list[int]:
    """The indices of the stalls, the longest first."""
    if len(waits_us) < 2:
        return []
    # Where tokens come in bursts, the median wait is nothing.
    usual = max(median(waits_us[1:]), fmean(waits_us[1:]))
    least = max(times * usual, usual + METRICS["token_gap_s"].floor * 1e6)
    found = [index for index in range(1, len(waits_us)) if waits_us[index] > least]
    return sorted(found, key=lambda index: -waits_us[index])[:_MOST_STALLS]


def _lane(kind: str, waits_us: Sequence[float], stalls: Sequence[int], longest_us: float) -> Lane:
    at = [100 * time_us / longest_us for time_us in accumulate(waits_us)]
    return Lane(
        kind=kind,
        first_at=at[0],
        last_at=at[-1],
        ticks="".join(f"M{each:.2f} 0v1" for each in at[: -1 : 1 + (len(at) - 1) // _MOST_TICKS]),
        stalls=[(at[index - 1], at[index], f"stall: {duration(waits_us[index])}") for index in stalls],
        text=f"first at {duration(waits_us[0])}, last of {len(at):,} at {duration(sum(waits_us))}",
    )


def _waits(sides: dict[str, Sequence[float]], stalls: Sequence[int], unit: str) -> Plot | None:
    if len(sides["after"]) < 3:
        return None
    lines = {kind: _thinned(waits) for kind, waits in sides.items()}
    plot = Plot.around(f"Wait for each later {unit}, in ms", [point for line in lines.values() for point in line])
    for kind, points in lines.items():
        plot.line(kind, points)
    for index in stalls:
        wait_us = sides["after"][index]
        text = f"stall: {duration(wait_us)} before {unit} {index + 1:,}"
        plot.dots.append(plot.mark("stall", (index + 1, wait_us / 1e3), text))
    plot.labels = plot.dots[:1]
    return plot


def _thinned(waits_us: Sequence[float]) -> list[Point]:
    """Of each stretch of a long output its longest wait, so that no stall is lost."""
    step = 1 + len(waits_us) // _MOST_POINTS
    stretches = (range(start, min(start + step, len(waits_us))) for start in range(1, len(waits_us), step))
    longest = (max(stretch, key=waits_us.__getitem__) for stretch in stretches)
    return [(index + 1, waits_us[index] / 1e3) for index in longest]
