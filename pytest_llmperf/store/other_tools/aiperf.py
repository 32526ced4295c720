"""aiperf's summary, profile_export_aiperf.json, and the requests in profile_export.jsonl beside it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from pytest_llmperf.machine.text_files import BadFileError, exists, read_text
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.measurement import Level
from pytest_llmperf.store.other_tools import json_values
from pytest_llmperf.store.other_tools.json_values import Figure, Number
from pytest_llmperf.store.other_tools.load_run import FAILED, LoadRun, counted_requests, seconds_of, speed_of
from pytest_llmperf.store.other_tools.results import ImportedResult

_TOOL = "aiperf"
_SUMMARY, _REQUESTS = "_aiperf.json", ".jsonl"
_ARRIVALS = {"concurrency": None, "poisson": None, "constant": "evenly spaced", "gamma": "gamma arrivals"}
_InMilliseconds = Annotated[str, Meta(pattern=r"^ms\Z")]


class _Time(Struct, frozen=True):
    """Of one request a value, and of all the percentiles."""

    unit: _InMilliseconds = "ms"
    value: Figure | None = None
    p50: Figure | None = None
    p95: Figure | None = None


class _Amount(Struct, frozen=True):
    value: Figure = 0
    avg: Figure = 0


class _Metrics(Struct, frozen=True, kw_only=True):
    request_latency: _Time = _Time()
    time_to_first_token: _Time = _Time()
    inter_token_latency: _Time = _Time()
    input_sequence_length: _Amount = _Amount()
    output_sequence_length: _Amount = _Amount()


class _Error(Struct, frozen=True):
    code: int | None = None

    @property
    def reason(self) -> str:
        return f"HTTP {self.code}" if self.code and 400 <= self.code < 600 else FAILED


class _Errors(Struct):
    error_details: _Error
    count: Number


class _Phase(Struct):
    type: str
    exclude_from_results: bool = False
    requests: Number | None = None
    concurrency: Number | None = None
    rate: Figure | None = None
    smoothness: Figure | None = None


class _Model(Struct):
    name: str


class _Models(Struct, frozen=True):
    items: tuple[_Model, ...] = ()


class _Endpoint(Struct, frozen=True):
    urls: Any = None
    type: str = "chat"
    path: Any = None
    extra: Any = None


class _Config(Struct):
    phases: list[_Phase]
    models: _Models = _Models()
    endpoint: _Endpoint = _Endpoint()
    datasets: Any = None


class _Summary(_Metrics, frozen=True, kw_only=True):
    input_config: _Config
    error_summary: list[_Errors]
    request_count: _Amount = _Amount()
    request_throughput: _Amount = _Amount()
    was_cancelled: bool = False


class _Metadata(Struct):
    benchmark_phase: str
    request_start_ns: Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Request(Struct):
    metadata: _Metadata
    metrics: _Metrics
    error: _Error | None = None


def run_in(folder: Path) -> Path | None:
    """If it is the folder of one run, the file that tells most."""
    summary, requests = (folder / f"profile_export{ending}" for ending in (_SUMMARY, _REQUESTS))
    return next((each for each in (requests, summary) if exists(each)), None)


def of_summary(path: Path, text: str) -> list[ImportedResult]:
    return [_load_run(path, summary, ()).result() for _, summary in json_values.read(path, text, _Summary, _TOOL)]


def of_requests(path: Path, text: str) -> list[ImportedResult]:
    beside = path.with_name(path.stem + _SUMMARY)
    if not exists(beside):
        problem = "aiperf's requests, which do not say what load was asked for"
        raise BadFileError(path, None, f"{problem}. Keep {beside.name} beside them, or give that file.")
    listed = (request for _, request in json_values.read(path, text, _Request, _TOOL))
    requests = [_sent(each) for each in listed if each.metadata.benchmark_phase != "warmup"]
    runs = [
        _load_run(beside, each, requests) for _, each in json_values.read(beside, read_text(beside), _Summary, _TOOL)
    ]
    if [run.answered for run in runs] != [sum(not each.error for each in requests)]:
        raise BadFileError(path, None, f"does not hold the requests that {beside.name} counts. Give that file alone.")
    return [runs[0].result()]


def _load_run(path: Path, summary: _Summary, requests: Sequence[SentRequest]) -> LoadRun:
    phases = [each for each in summary.input_config.phases if not each.exclude_from_results]
    if summary.was_cancelled:
        raise BadFileError(path, None, "aiperf's result for a run that was cancelled. Let one run to its end.")
    if len(phases) != 1 or phases[0].type not in _ARRIVALS:
        problem = "aiperf's result for a load that is not one number of users or one rate"
        raise BadFileError(path, None, f"{problem}. Run one phase, with --concurrency or --request-rate.")
    phase, answered, failed = phases[0], round(summary.request_count.avg), Counter[str]()
    for each in summary.error_summary:
        failed[each.error_details.reason] += each.count
    arrivals = [_ARRIVALS[phase.type], phase.smoothness and f"smoothness {phase.smoothness:g}"]
    endpoint, models = summary.input_config.endpoint, [each.name for each in summary.input_config.models.items]
    return LoadRun(
        tool=_TOOL,
        model=next(iter(models), ""),
        described={"endpoint": endpoint.type},
        other={
            "models": models[1:],
            "path": endpoint.path,
            "extra": endpoint.extra,
            "data": summary.input_config.datasets,
        },
        address=endpoint.urls,
        level=Level(users=phase.concurrency or None, rate=phase.rate or None),
        asked=[*counted_requests(phase.requests), *(str(each) for each in arrivals if each)],
        answered=answered,
        failed=failed,
        requests_per_second=summary.request_throughput.avg,
        prompt_tokens=summary.input_sequence_length.avg * answered,
        tokens=summary.output_sequence_length.avg * answered,
        figures={
            "ttft_s": seconds_of(summary.time_to_first_token.p50),
            "ttft_p95_s": seconds_of(summary.time_to_first_token.p95),
            "latency_s": seconds_of(summary.request_latency.p50),
            "latency_p95_s": seconds_of(summary.request_latency.p95),
            "tokens_per_second": speed_of(summary.inter_token_latency.p50),
        },
        requests=requests,
    )


def _sent(request: _Request) -> SentRequest:
    metrics = request.metrics
    return SentRequest(
        request.metadata.request_start_ns / 1e9,
        seconds_of(metrics.request_latency.value) or 0,
        seconds_of(metrics.time_to_first_token.value),
        round(metrics.output_sequence_length.value),
        speed_of(metrics.inter_token_latency.value),
        request.error.reason if request.error else None,
    )
