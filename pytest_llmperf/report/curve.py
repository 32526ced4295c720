"""A sweep in the terminal: its shape in words, and a plot."""

from collections.abc import Iterator

from pytest_llmperf.records.units import duration, figure
from pytest_llmperf.records.verdicts import CurveFit, CurveShape

_WIDTH, _HEIGHT = 58, 10


def shape(curve: CurveShape) -> Iterator[tuple[str, str]]:
    """Rows of title and text."""
    if curve.fit:
        yield "fit", _fit(curve.fit)
    if curve.baseline_fit:
        yield "baseline", _fit(curve.baseline_fit)
    if curve.cliff:
        yield "cliff", f"from depth {curve.cliff.depth:,}, a token takes {curve.cliff.factor:.1f} times as long"
    if curve.out_of_memory_at is not None:
        yield "stopped", f"memory ran out at depth {curve.out_of_memory_at:,}"


def plot(curve: CurveShape, unit: str) -> list[str]:
    """Speed over depth, from zero. ASCII, since it must survive any log."""
    speeds = [speed for _, *pair in curve.points for speed in pair if speed]
    if len(curve.points) < 2 or not speeds:
        return []
    top, first, last = max(speeds), curve.points[0][0], curve.points[-1][0]
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for mark, index in ((".", 2), ("*", 1)):
        for point in curve.points:
            if speed := point[index]:
                column = round((point[0] - first) / (last - first) * (_WIDTH - 1))
                grid[min(round((1 - speed / top) * _HEIGHT), _HEIGHT - 1)][column] = mark
    labels = {row: figure("tokens_per_second", top * (1 - row / _HEIGHT), unit) for row in (0, _HEIGHT // 2)}
    margin = max(map(len, labels.values()))
    legend = "* this run, . baseline" if any(old for _, _, old in curve.points) else ""
    left, right = f"{first:,}", f"depth {last:,}"
    return [
        *(f"  {labels.get(row, ''):>{margin}} |{''.join(cells)}".rstrip() for row, cells in enumerate(grid)),
        f"  {0:>{margin}} +{'-' * _WIDTH}",
        f"  {'':>{margin}}  {left}{legend:^{_WIDTH - len(left) - len(right)}}{right}",
    ]


def _fit(fit: CurveFit) -> str:
    slope = f"{'less' if fit.per_1000_s < 0 else 'plus'} {abs(fit.per_1000_s) * 1e3:.3g} ms"
    return f"{duration(fit.base_s * 1e6)} a token, {slope} for each 1,000 tokens of depth"
