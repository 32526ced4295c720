"""A figure part by part, each against itself: over depths, exchanges or prompts."""

from typing import NamedTuple

from pytest_llmperf.records import parts
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import CurveShape, Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.page.plot import Plot

_MOST_DOTS_ON_A_LINE = 24


class _Part(NamedTuple):
    member: int
    x: int
    name: str
    before: float | None
    after: float | None


def of(outcome: Outcome) -> Plot | None:
    """A plot of the metric in question, or else of the first metric in the table."""
    measurement = outcome.measurement
    names = (name for name in (*changes.in_question(outcome), *wording.columns([outcome])) if METRICS[name].of_trial)
    name = next(names, None)
    found = _parts(outcome, name) if name else []
    if not (name and any(each.after for each in found)):
        return None
    (unit, factor), limits = wording.axis(outcome, name), _limits(outcome.curve)
    sides = {side: [(each, value) for each in found if (value := getattr(each, side))] for side in ("before", "after")}
    points = {side: [(each.x, value * factor) for each, value in its] for side, its in sides.items()}
    title = f"{wording.title(name, [outcome])} in {unit}, by {parts.noun(measurement)}"
    plot = Plot.around(title, [*points["before"], *points["after"], *((depth, 0) for depth in limits)])
    part = changes.slower_part(outcome, name)
    worse, is_line = set(part.places if part else ()), outcome.curve or len(measurement.conversations) == 1
    for side, its in sides.items():
        if is_line:
            plot.line(side, points[side])
        for each, value in () if is_line and len(its) > _MOST_DOTS_ON_A_LINE else its:
            kind = "worse" if side == "after" and each.member in worse and not outcome.curve else side
            text = f"{each.name}: {wording.amount(outcome, name, value)}"
            plot.dots.append(plot.mark(kind, (each.x, value * factor), text))
    if outcome.curve and worse:
        plot.spans.append((plot.x(min(worse)) - 1, plot.x(max(worse)) + 1))
    for row, (depth, text) in enumerate(limits.items(), 1):
        plot.rules.append(plot.mark("limit", (depth, 0), ""))
        plot.labels.append(plot.mark("limit", (depth, plot.top * (1.03 - 0.08 * row)), f"{text}, at {depth:,}"))
    return plot


def _parts(outcome: Outcome, name: str) -> list[_Part]:
    if outcome.curve:
        return [_Part(depth, depth, f"depth {depth:,}", old, new) for depth, new, old in outcome.curve.points]
    measurement = outcome.measurement
    before = dict(enumerate(outcome.reference.prompts.get(name, ()) if outcome.reference else ()))
    listed = zip(parts.numbers(measurement), measurement.prompts, parts.figure_of_each(name, measurement), strict=False)
    found = [
        _Part(
            place,
            place + 1 if measurement.conversations else x,
            f"#{text}, {size:,} characters",
            before.get(place),
            now,
        )
        for place, (text, (x, size), now) in enumerate(listed)
    ]
    return found if found[1:] else []


def _limits(curve: CurveShape | None) -> dict[int, str]:
    limits = {}
    if curve and curve.cliff:
        limits[curve.cliff.depth] = f"cliff: {curve.cliff.factor:.1f} times the time"
    if curve and curve.out_of_memory_at is not None:
        limits[curve.out_of_memory_at] = "out of memory"
    return limits
