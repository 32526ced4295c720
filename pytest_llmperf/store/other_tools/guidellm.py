"""guidellm's JSON report, which has a benchmark for each level of load."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.measurement import Level
from pytest_llmperf.store.other_tools import json_values
from pytest_llmperf.store.other_tools.json_values import Figure, Number
from pytest_llmperf.store.other_tools.load_run import FAILED, LoadRun, counted_requests, seconds_of, speed_of
from pytest_llmperf.store.other_tools.results import ImportedResult

_TOOL = "guidellm"
_STRATEGIES = ("synchronous", "concurrent", "throughput", "constant", "poisson")
_SWEPT = "A sweep chooses its rates anew in each run, so those levels are reported and not compared."


class _Percentiles(Struct):
    p95: Figure


class _Spread(Struct):
    mean: Figure
    median: Figure
    percentiles: _Percentiles


class _Metric(Struct):
    successful: _Spread


class _Totals(Struct):
    successful: Number
    errored: Number


class _Metrics(Struct):
    request_totals: _Totals
    requests_per_second: _Metric
    request_latency: _Metric
    prompt_token_count: _Metric
    output_token_count: _Metric
    time_to_first_token_ms: _Metric
    inter_token_latency_ms: _Metric


class _Request(Struct):
    request_start_time: Annotated[float, Meta(ge=0)] | None = None
    request_latency: Figure | None = None
    time_to_first_token_ms: Figure | None = None
    inter_token_latency_ms: Figure | None = None
    output_tokens: Number | None = None


class _Requests(Struct):
    successful: tuple[_Request, ...] = ()
    errored: tuple[_Request, ...] = ()


class _Strategy(Struct):
    type_: str
    max_concurrency: Number | None = None
    rate: Figure | None = None


class _Part(Struct, frozen=True):
    """The profile or the backend."""

    kind: str = ""
    model: str | None = None
    target: Any = None
    request_format: Any = None
    extras: Any = None


class _Count(Struct, frozen=True):
    count: Number | tuple[Number, ...] | None = None


class _MaxRequests(Struct, frozen=True):
    args: _Count = _Count()


class _Constraints(Struct, frozen=True):
    max_requests: _MaxRequests = _MaxRequests()


class _Config(Struct):
    strategy: _Strategy
    profile: _Part = _Part()
    backend: _Part = _Part()
    constraints: _Constraints = _Constraints()


class _Benchmark(Struct):
    config: _Config
    metrics: _Metrics
    requests: _Requests | None = None


class _Labelled(Struct, frozen=True):
    labels: dict[str, Any] = {}


class _Spec(Struct, frozen=True):
    data: Any = None


class _Scenario(Struct, frozen=True):
    metadata: _Labelled = _Labelled()
    spec: _Spec = _Spec()


class _Report(Struct):
    benchmarks: Annotated[list[_Benchmark], Meta(min_length=1)]
    config: _Scenario = _Scenario()


def read(path: Path, text: str) -> list[ImportedResult]:
    reports = [report for _, report in json_values.read(path, text, _Report, _TOOL)]
    if any(each.config.strategy.type_ not in _STRATEGIES for report in reports for each in report.benchmarks):
        problem = "guidellm's result for a load that is set neither by users nor by a rate, such as a trace"
        raise BadFileError(path, None, f"{problem}. Run it with the profile concurrent, constant or poisson.")
    return [_load_run(each, report.config).result() for report in reports for each in report.benchmarks]


def _load_run(benchmark: _Benchmark, scenario: _Scenario) -> LoadRun:
    config, metrics, strategy = benchmark.config, benchmark.metrics, benchmark.config.strategy
    totals, requests = metrics.request_totals, benchmark.requests or _Requests()
    first, latency = metrics.time_to_first_token_ms.successful, metrics.request_latency.successful
    count, is_sweep = config.constraints.max_requests.args.count, config.profile.kind == "sweep"
    asked = counted_requests(totals.successful + totals.errored if isinstance(count, tuple) else count)
    return LoadRun(
        tool=_TOOL,
        model=config.backend.model or "",
        described={**dict(sorted(scenario.metadata.labels.items())), "endpoint": config.backend.request_format},
        other={"backend": config.backend.kind, "extras": config.backend.extras, "data": scenario.spec.data},
        address=config.backend.target,
        level=Level(users=strategy.max_concurrency or None, rate=strategy.rate or None),
        asked=[*asked, *(["evenly spaced"] if strategy.type_ == "constant" else [])],
        answered=totals.successful,
        failed={FAILED: totals.errored},
        requests_per_second=metrics.requests_per_second.successful.mean,
        prompt_tokens=metrics.prompt_token_count.successful.mean * totals.successful,
        tokens=metrics.output_token_count.successful.mean * totals.successful,
        # Its time per output token includes the wait for the first. Its inter-token latency is our decoding time.
        figures={
            "ttft_s": seconds_of(first.median),
            "ttft_p95_s": seconds_of(first.percentiles.p95),
            "latency_s": latency.median,
            "latency_p95_s": latency.percentiles.p95,
            "tokens_per_second": speed_of(metrics.inter_token_latency_ms.successful.median),
        },
        requests=[*map(_sent, requests.successful), *(_sent(each, FAILED) for each in requests.errored)],
        notes=[_SWEPT] if is_sweep else [],
        is_repeatable=not (is_sweep and strategy.rate),
    )


def _sent(request: _Request, error: str | None = None) -> SentRequest:
    first_s, speed = seconds_of(request.time_to_first_token_ms), speed_of(request.inter_token_latency_ms)
    start_s, latency_s = request.request_start_time or 0, request.request_latency or 0
    return SentRequest(start_s, latency_s, first_s, request.output_tokens, speed, error)
