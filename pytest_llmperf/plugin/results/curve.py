"""What `sweep()` returns."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.judge import curve
from pytest_llmperf.plugin.results.result import Result, parse_limit
from pytest_llmperf.records.errors import LimitError
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.units import figure
from pytest_llmperf.store import curve_file

__tracebackhide__ = True


class Curve(Mapping[int, Result]):
    """The result at each depth that was reached. Only its decoding figures are known.

    >>> curve = llmperf.sweep(model, depths=range(0, 32768, 4096))  # doctest: +SKIP
    >>> curve.assert_slowdown(max=2)  # doctest: +SKIP
    """

    base_s: float | None
    """The time of a token at depth 0, by a straight line through the points before any cliff."""
    per_1000_s: float | None
    """What each 1,000 tokens of depth add to it."""
    cliff: int | None
    """The depth from which tokens are suddenly much slower."""
    out_of_memory_at: int | None

    def __init__(
        self, measurement: Measurement, result_of: Callable[[Measurement], Result], *, check_limits: bool = True
    ) -> None:
        self._measurement = measurement
        self._result_of = result_of
        self._check_limits = check_limits
        self._speeds = speeds_by_depth(measurement.processes)
        self._depths = sorted({trial.depth or 0 for trial in measurement.trials})
        shape = curve.describe(measurement.processes)
        self.base_s, self.per_1000_s = (shape.fit.base_s, shape.fit.per_1000_s) if shape.fit else (None, None)
        self.cliff = shape.cliff.depth if shape.cliff else None
        self.out_of_memory_at = shape.out_of_memory_at

    def __repr__(self) -> str:
        return f"<Curve of {len(self)} depths to {self._depths[-1]}>"

    def __getitem__(self, depth: int) -> Result:
        parts = ((each, tuple(t for t in each.trials if t.depth == depth)) for each in self._measurement.processes)
        if not (processes := tuple(replace(process, trials=trials) for process, trials in parts if trials)):
            why = "" if self.out_of_memory_at is None else f": memory ran out at {self.out_of_memory_at}"
            raise KeyError(f"The sweep has no depth {depth!r}{why}")
        return self._result_of(replace(self._measurement, processes=processes))

    def __iter__(self) -> Iterator[int]:
        return iter(self._depths)

    def __len__(self) -> int:
        return len(self._depths)

    def assert_tokens_per_second(self, min: float) -> None:
        """Decode speed, at every depth."""
        least = parse_limit("min", min)
        if not self._check_limits:
            return
        if slow := [depth for depth, speed in self._all_speeds().items() if speed < least]:
            raise LimitError(
                f"tokens_per_second is {self._shown(slow[0])}, under the minimum of "
                f"{figure('tokens_per_second', least)}. {len(slow)} of {len(self)} depths are under it."
            )

    def assert_slowdown(self, max: float) -> None:
        """The speed at the shallowest depth, over that at the deepest: 2 allows half the speed."""
        most = parse_limit("max", max)
        if not self._check_limits:
            return
        speeds, first, last = self._all_speeds(), self._depths[0], self._depths[-1]
        if (slowdown := speeds[first] / speeds[last]) > most:
            raise LimitError(
                f"The slowdown is {slowdown:.2f}, over the limit of {most:g}: "
                f"{self._shown(first)} and {self._shown(last)}."
            )

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Columns `depth`, `new_tokens` and `tokens_per_second`. `llmperf compare` reads it."""
        curve_file.write(Path(path), self._measurement)

    def _all_speeds(self) -> dict[int, float]:
        if self.out_of_memory_at is not None:
            raise LimitError(f"Memory ran out at depth {self.out_of_memory_at:,}, so the speed from there is unknown.")
        for depth in sorted(set(self._depths) - self._speeds.keys()):
            raise LimitError(f"tokens_per_second is unknown at depth {depth:,}: the output came in one burst.")
        return self._speeds

    def _shown(self, depth: int) -> str:
        return f"{figure('tokens_per_second', self._speeds[depth])} at depth {depth:,}"
