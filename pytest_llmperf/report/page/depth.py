"""A sweep: decode speed over the depth of the context."""

from pytest_llmperf.records.verdicts import CurveShape, Outcome
from pytest_llmperf.report import wording
from pytest_llmperf.report.page.plot import Plot

_MOST_DOTS = 24


def of(outcome: Outcome, curve: CurveShape) -> Plot | None:
    sides = {
        "before": [(depth, speed) for depth, _, speed in curve.points if speed],
        "after": [(depth, speed) for depth, speed, _ in curve.points if speed],
    }
    if not sides["after"]:
        return None
    limits = {}
    if curve.cliff:
        limits[curve.cliff.depth] = f"cliff: {curve.cliff.factor:.1f} times the time"
    if curve.out_of_memory_at is not None:
        limits[curve.out_of_memory_at] = "out of memory"
    everything = [*sides["before"], *sides["after"], *((depth, 0) for depth in limits)]
    plot = Plot.around("Tokens a second, by tokens of context", everything)
    for kind, points in sides.items():
        plot.line(kind, points)
        for depth, speed in points if len(points) <= _MOST_DOTS else ():
            text = f"{wording.amount(outcome, 'tokens_per_second', speed)} at {depth:,}"
            plot.dots.append(plot.mark(kind, (depth, speed), text))
    if curve.worse:
        first, last = map(plot.x, curve.worse)
        plot.spans.append((first - 1, last + 1))
    for row, (depth, text) in enumerate(limits.items(), 1):
        plot.rules.append(plot.mark("limit", (depth, 0), ""))
        plot.labels.append(plot.mark("limit", (depth, plot.top * (1.03 - 0.08 * row)), f"{text}, at {depth:,}"))
    return plot
