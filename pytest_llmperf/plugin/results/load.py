"""What `under_load()` returns."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from pytest_llmperf.judge import load_curve
from pytest_llmperf.plugin.results.result import Result, parse_limit
from pytest_llmperf.plugin.results.trial import TrialResult
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.formulas import known_median
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.measurement import Level, Measurement
from pytest_llmperf.records.metrics import parse_share

__tracebackhide__ = True


class LoadResult(Result):
    """At one level of load. The times of a request are those of the median one.

    >>> result = llmperf.under_load(server, users=8)  # doctest: +SKIP
    >>> result.assert_ttft(max_s=0.5, percentile=95)  # doctest: +SKIP
    """

    ttft_p95_s: float | None
    latency_p95_s: float | None
    token_gap_p95_s: float | None
    requests_per_second: float
    output_tokens_per_second: float | None
    goodput_per_second: float | None
    """The rate of the requests that met the `slo`."""
    error_rate: float

    _sample = "request"

    def __init__(
        self,
        measurement: Measurement,
        machine_state: str | None,
        requests: Sequence[SentRequest],
        *,
        check_limits: bool,
    ) -> None:
        super().__init__(measurement, machine_state, check_limits=check_limits)
        self._requests = requests
        self.token_gap_s = known_median(each.token_gap_s for each in requests)

    def __repr__(self) -> str:
        return f"<LoadResult requests_per_second={self.requests_per_second!r} latency_s={self.latency_s!r}>"

    @cached_property
    def trials(self) -> tuple[TrialResult, ...]:
        """The requests of this process, in the order in which they were sent. One that failed has only its `error`."""
        return tuple(
            TrialResult(error=each.error)
            if each.error
            else TrialResult(
                ttft_s=each.ttft_s,
                tokens_per_second=each.tokens_per_second,
                token_gap_s=each.token_gap_s,
                latency_s=each.latency_s,
            )
            for each in self._requests
        )

    def assert_requests_per_second(self, min: float) -> None:
        """Only requests that were answered count."""
        self._check("requests_per_second", parse_limit("min", min), at_least=True)

    def assert_error_rate(self, max: float | str) -> None:
        """A share of all requests, such as 0.01 or "1%"."""
        limit = parse_share(max, "max") if isinstance(max, str) else parse_limit("max", max)
        if limit > 1:
            raise InputError(f'max is a share of all requests, such as 0.01 or "1%", not {max!r}.')
        self._check("error_rate", limit)


class LoadCurve(Mapping[float, LoadResult]):
    """The result at each number of users, or at each rate.

    >>> curve = llmperf.under_load(server, users=[1, 4, 16], slo={"ttft_s": 0.5})  # doctest: +SKIP
    >>> assert curve.most_within_slo >= 4  # doctest: +SKIP
    """

    most_within_slo: float | None
    """The most load up to which 95% of all requests meet the `slo`: 0 if none does, and `None` without one."""

    def __init__(self, results: Mapping[Level, LoadResult]) -> None:
        self._results = {level.users or level.rate or 0: result for level, result in results.items()}
        measurements = [result._measurement for result in results.values()]
        most = load_curve.most_within_slo(measurements)
        self.most_within_slo = (most.users or most.rate) if most else 0 if load_curve.has_slo(measurements) else None

    def __repr__(self) -> str:
        return f"<LoadCurve at {', '.join(f'{level:g}' for level in self)}>"

    def __getitem__(self, level: float) -> LoadResult:
        return self._results[level]

    def __iter__(self) -> Iterator[float]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)
