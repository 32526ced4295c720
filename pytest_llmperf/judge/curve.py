"""The shape of a sweep: its points, the line through them, and a cliff."""

import heapq
from collections.abc import Sequence

import numpy as np

from pytest_llmperf.judge.readings import Floats
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Cliff, CurveFit, CurveShape

DepthRange = tuple[int, int]
"""The first and the last depth."""

# A cliff raises the time per token by at least this factor. A smaller step may be a bend, or the machine.
_CLIFF = 1.3
# Even on a calm host, a window's time varies by this share.
_LEAST_SCATTER = 0.02
# Where points are many, one or two slow ones at the end are a hiccup.
_POINTS_AFTER_A_CLIFF = 3
_MANY_POINTS = 12
_OUTLIER = 0.1
# Each jump that is tried costs a fit, and a ragged curve has thousands.
_MOST_JUMPS = 100
_POINTS_AROUND_A_JUMP = 30


def describe(run: Sequence[Process], baseline: Sequence[Process] = (), worse: DepthRange | None = None) -> CurveShape:
    new, old = speeds_by_depth(run), speeds_by_depth(baseline)
    fit, cliff = _shape(new)
    return CurveShape(
        points=tuple((depth, new.get(depth), old.get(depth)) for depth in sorted(new.keys() | old.keys())),
        fit=fit,
        baseline_fit=_shape(old)[0],
        cliff=cliff,
        worse=worse,
        out_of_memory_at=out_of_memory_at(run),
    )


def out_of_memory_at(processes: Sequence[Process]) -> int | None:
    """The first depth that no process reached."""
    stops = [process.out_of_memory_at for process in processes]
    return None if None in stops else max((stop or 0 for stop in stops), default=None)


def _shape(speed_by_depth: dict[int, float]) -> tuple[CurveFit | None, Cliff | None]:
    """The fitted line and the cliff, if any. Only points before the cliff are fitted."""
    if len(speed_by_depth) < 2:
        return None, None
    depths, costs = np.array(list(speed_by_depth), dtype=np.float64), 1 / np.array(list(speed_by_depth.values()))
    least_after = _POINTS_AFTER_A_CLIFF if len(costs) >= _MANY_POINTS else 1
    for index in _jumps(costs, least_after):
        fit = _fit(depths[:index], costs[:index])
        factors = costs[index:] / _most_expected(fit, depths[:index], costs[:index], depths[index:])
        if min(factors[:least_after].min(), np.median(factors)) > _CLIFF:
            seen = np.median(costs[index:][:least_after] / _line(fit, depths[index:][:least_after]))
            return fit, Cliff(int(depths[index]), float(seen))
    return _fit(depths, costs), None


def _jumps(costs: Floats, least_after: int) -> list[int]:
    """The indexes at which a cliff may start, in order. If there are too many, those with the largest rise are kept."""

    def rise(index: int) -> float:
        before, after = costs[:index][-_POINTS_AROUND_A_JUMP:], costs[index:][:_POINTS_AROUND_A_JUMP]
        return float(after.mean() / before.mean())

    jumps = [index for index in range(2, len(costs) - least_after + 1) if costs[index] > _CLIFF * costs[index - 1]]
    return sorted(heapq.nlargest(_MOST_JUMPS, jumps, key=rise))


def _fit(depths: Floats, costs: Floats) -> CurveFit:
    """Least squares, without the points of a slow period. Those lie far from a line drawn through medians."""
    # Of only two slopes, a wild one between close depths would tilt the median.
    apart = 2 if len(depths) == 3 else len(depths) // 2
    slope = np.median((costs[apart:] - costs[:-apart]) / (depths[apart:] - depths[:-apart]))
    misses = np.abs(costs - slope * depths - np.median(costs - slope * depths)) / costs
    kept = misses <= max(_OUTLIER, 3 * np.median(misses))
    slope, base = np.polyfit(depths[kept], costs[kept], 1)
    return CurveFit(float(base), float(1000 * slope))


def _line(fit: CurveFit, depths: Floats) -> Floats:
    """Noise can tilt a flat line downwards, but depth never makes a token cheaper."""
    return fit.base_s + max(fit.per_1000_s, 0) / 1000 * depths


def _most_expected(fit: CurveFit, depths: Floats, costs: Floats, beyond: Floats) -> Floats:
    """An upper bound for the costs at the depths `beyond`. It widens with the distance from the fitted points."""
    scatter = max(_LEAST_SCATTER * float(np.median(costs)), float(np.median(np.abs(costs - _line(fit, depths)))))
    leverage = (beyond - depths.mean()) / np.sqrt(((depths - depths.mean()) ** 2).sum())
    most: Floats = np.maximum(_line(fit, beyond), costs.min()) + 2 * scatter * leverage
    return most
