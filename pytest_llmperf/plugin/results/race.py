"""What `compare()` returns."""

from collections.abc import Iterator, Mapping

from pytest_llmperf.judge import variants
from pytest_llmperf.plugin.results.result import Result
from pytest_llmperf.records.errors import LimitError, unknown_name
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import parse_share
from pytest_llmperf.records.units import figure

__tracebackhide__ = True


class Race(Mapping[str, Result]):
    """Each side's result, by its name.

    >>> race = llmperf.compare({"q8": q8, "f16": f16}, prompt_tokens=512)  # doctest: +SKIP
    >>> race.assert_faster("q8", than="f16", by="10%")  # doctest: +SKIP
    """

    def __init__(
        self, sides: Mapping[str, tuple[Measurement, Result]], *, check_limits: bool = True, may_repeat: bool = False
    ) -> None:
        self._sides = sides
        self._check_limits = check_limits
        self._may_repeat, self._undecided = may_repeat, False

    def __repr__(self) -> str:
        return f"<Race of {', '.join(self)}>"

    def __getitem__(self, side: str) -> Result:
        return self._sides[side][1]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sides)

    def __len__(self) -> int:
        return len(self._sides)

    def assert_faster(self, side: str, *, than: str, by: str = "0%", metric: str = "latency_s") -> None:
        """`than` takes at least `by` longer than `side`, and the whole interval says that it takes longer.

        While that is undecided, the test gets another process.
        """
        needed = 1 + parse_share(by, "by")
        for name in {side, than} - self._sides.keys():
            raise unknown_name("side", str(name), self._sides)
        if metric not in variants.ratio_metrics():
            raise unknown_name("metric", str(metric), variants.ratio_metrics())
        if not self._check_limits:
            return
        (ours, result), (theirs, other_result) = self._sides[side], self._sides[than]
        found = variants.ratio(metric, theirs, ours)
        if found is None:
            raise LimitError(f"{metric} is unknown for {side} or {than}, or the two do not count it in the same way.")
        low, high = found.interval
        is_faster = variants.is_faster(found, needed - 1)
        if is_faster or (is_faster is None and self._may_repeat):
            self._undecided |= not is_faster
            return
        unit = ours.unit
        figures = " and ".join(figure(metric, getattr(each, metric), unit) for each in (result, other_result))
        doubt = " Raise --llmperf-processes to narrow the interval." if found.value >= needed else ""
        raise LimitError(
            f"{side} could not be shown to be {by.strip()} faster than {than}. In paired trials, {than} costs "
            f"{found.value:.2f} times as much (95% confidence interval: {low:.2f} to {high:.2f}). "
            f"Before that pairing, their {metric} is {figures}.{doubt}"
        )


def is_undecided(finished: Race) -> bool:
    """For the rest of the package: whether an assertion has been put off."""
    return finished._undecided
