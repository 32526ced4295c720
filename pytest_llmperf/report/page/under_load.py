"""Under load: latency against throughput, and the spread of the latencies."""

from collections.abc import Sequence

from pytest_llmperf.records.formulas import spread_us
from pytest_llmperf.records.units import duration
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import wording
from pytest_llmperf.report.page.plot import Plot, Point, ticks

_THROUGHPUT = "requests_per_second"
_GATED = {50: "median", 95: "p95"}


def curve(levels: Sequence[Outcome], metric: str) -> Plot | None:
    sides: dict[str, list[tuple[Point, Outcome]]] = {"before": [], "after": []}
    for level in levels:
        x, y = level.metrics.get(_THROUGHPUT), level.metrics.get(metric)
        for kind, rate, seconds in (("before", x.baseline, y.baseline), ("after", x.value, y.value)) if x and y else ():
            sides[kind] += [((rate, 1e3 * seconds), level)] if rate and seconds else []
    if not sides["after"]:
        return None
    points = [point for side in sides.values() for point, _ in side]
    plot = Plot.around(f"{wording.title(metric)} in ms, by requests a second", [(0, 0), *points])
    plot.x_ticks = [(plot.x(x), f"{x:,g}") for x in ticks(0, plot.right)]
    for kind, side in sides.items():
        plot.line(kind, [point for point, _ in side])
        for point, level in side:
            figures = f"{duration(1e3 * point[1])} at {wording.amount(level, _THROUGHPUT, point[0])}"
            plot.dots.append(plot.mark(kind, point, f"{level.measurement.level}: {figures}"))
    named = [*(("before", each) for each in sides["before"][-1:]), *(("after", each) for each in sides["after"])]
    plot.labels = [plot.mark(f"above {kind}", point, str(level.measurement.level)) for kind, (point, level) in named]
    return plot


def spread(outcome: Outcome) -> Plot | None:
    sides = {
        "before": outcome.reference.spread_us if outcome.reference else (),
        "after": spread_us(outcome.measurement.processes),
    }
    lines = {
        kind: [(100 * place / (len(times) - 1), time / 1e3) for place, time in enumerate(times)]
        for kind, times in sides.items()
        if times[1:]
    }
    if "after" not in lines:
        return None
    plot = Plot.around("Latency in ms, by percentile", [point for line in lines.values() for point in line])
    for kind, points in lines.items():
        plot.line(kind, points)
    plot.rules = [plot.mark("event", (rank, 0), "") for rank in _GATED]
    plot.labels = [plot.mark("event", (rank, plot.top), text) for rank, text in _GATED.items()]
    return plot
