"""A line plot. Places are percentages of its box, so that it fits any width while its text keeps its size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

Point = tuple[float, float]


@dataclass(frozen=True)
class Mark:
    """`kind` is a class in the style sheet."""

    kind: str
    x: float
    y: float
    text: str


@dataclass
class Plot:
    """The vertical axis includes zero, so that a change looks as large as it is."""

    title: str
    left: float
    right: float
    top: float
    bottom: float = 0.0
    x_ticks: Sequence[tuple[float, str]] = ()
    y_ticks: Sequence[tuple[float, str]] = ()
    lines: list[tuple[str, str]] = field(default_factory=list)
    """A kind and the points of an SVG polyline."""
    spans: list[tuple[float, float]] = field(default_factory=list)
    rules: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    labels: list[Mark] = field(default_factory=list)

    @classmethod
    def around(cls, title: str, points: Sequence[Point]) -> "Plot":
        xs, ys = [x for x, _ in points], [0, *(1.15 * y for _, y in points)]
        plot = cls(title, min(xs), max(xs), max(ys) or 1, min(ys))
        plot.x_ticks = [(plot.x(x), f"{x:,.0f}") for x in ticks(plot.left, plot.right) if x.is_integer()]
        plot.y_ticks = [(plot.y(y), f"{y:,g}") for y in ticks(plot.bottom, plot.top)]
        return plot

    def x(self, value: float) -> float:
        return 2 + 96 * (value - self.left) / (self.right - self.left) if self.right > self.left else 50

    def y(self, value: float) -> float:
        return 100 * (self.top - value) / (self.top - self.bottom)

    def line(self, kind: str, points: Iterable[Point]) -> None:
        self.lines.append((kind, " ".join(f"{self.x(x):.2f},{self.y(y):.1f}" for x, y in points)))

    def mark(self, kind: str, point: Point, text: str) -> Mark:
        return Mark(kind, self.x(point[0]), self.y(point[1]), text)


def ticks(low: float, high: float) -> Iterator[float]:
    """Two to six round numbers."""
    least_step = (high - low) / 5 or 1
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(each * power for each in (1, 2, 5, 10) if each * power >= least_step)
    return takewhile(lambda tick: tick <= high, (index * step for index in count(math.ceil(low / step))))
