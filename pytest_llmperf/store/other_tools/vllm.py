"""What `vllm bench serve` writes with --save-result, or a line at a time with --append-result."""

import math
import re
from itertools import count, repeat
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

_TOOL = "vllm bench serve"
_Positive = Annotated[float, Meta(gt=0)]


class _Run(Struct, frozen=True):
    model_id: str
    num_prompts: Number
    request_rate: _Positive
    completed: Number
    request_throughput: Figure
    total_input_tokens: Number
    total_output_tokens: Number | None = None
    failed: Number | None = None
    max_concurrency: Number | None = None
    burstiness: _Positive = 1.0
    ramp_up_strategy: str | None = None
    ramp_up_start_rps: Figure = 0
    ramp_up_end_rps: Figure = 0
    median_ttft_ms: Figure | None = None
    median_tpot_ms: Figure | None = None
    median_e2el_ms: Figure | None = None
    p95_ttft_ms: Figure | None = None
    p95_e2el_ms: Figure | None = None
    latencies: tuple[Figure, ...] = ()
    ttfts: tuple[Figure, ...] = ()
    itls: tuple[tuple[Figure, ...], ...] = ()
    output_lens: tuple[Number, ...] = ()
    errors: tuple[str | None, ...] = ()


_NO_SETTINGS = (*_Run.__struct_fields__, "endpoint_type", "tokenizer_id")
# A tool that rewrites the file may quote its numbers.
_FIGURE = re.compile(r".*_(ms|throughput|goodput|per_s)|spec_decode_.*|duration|rtfx|max_concurrent_requests")


def read(path: Path, text: str) -> list[ImportedResult]:
    results = []
    runs = json_values.read(path, text, _Run, _TOOL)
    for (line, run), (_, fields) in zip(runs, json_values.read(path, text, dict[str, Any], _TOOL), strict=True):
        if run.failed is None and run.completed > run.num_prompts:
            raise BadFileError(path, line, "more requests were completed than sent. Restore the file.")
        results.append(_load_run(run, _described(fields)).result())
    return results


def _described(fields: dict[str, Any]) -> dict[str, object]:
    """--metadata puts its texts among the figures. `vllm bench sweep` adds its parameters after the run's number."""
    names = [name for name in fields if name not in _NO_SETTINGS]
    swept = names[names.index("run_number") :] if "run_number" in names else ()
    return {
        name: fields[name]
        for name in sorted(names, key=lambda name: (name != "label", name))
        if (isinstance(fields[name], str) and not _FIGURE.fullmatch(name)) or name in swept
    }


def _load_run(run: _Run, described: dict[str, object]) -> LoadRun:
    failed = run.num_prompts - run.completed if run.failed is None else run.failed
    rate = run.request_rate if run.request_rate < 2**31 and not run.ramp_up_strategy else None
    asked = counted_requests(run.completed + failed)
    if run.ramp_up_strategy:
        shape = "evenly" if run.ramp_up_strategy == "linear" else "ever faster"
        asked.append(f"rising {shape} from {run.ramp_up_start_rps:g} to {run.ramp_up_end_rps:g} a second")
    if (rate or run.ramp_up_strategy) and run.burstiness != 1:
        asked.append("evenly spaced" if math.isinf(run.burstiness) else f"burstiness {run.burstiness:g}")
    return LoadRun(
        tool=_TOOL,
        model=run.model_id,
        described=described,
        level=Level(users=run.max_concurrency or None, rate=rate),
        asked=asked,
        answered=run.completed,
        failed={FAILED: failed},
        requests_per_second=run.request_throughput,
        prompt_tokens=run.total_input_tokens,
        tokens=run.total_output_tokens,
        # Its ITL is the time between chunks, which may hold several tokens. TPOT is our decoding time.
        figures={
            "ttft_s": seconds_of(run.median_ttft_ms),
            "ttft_p95_s": seconds_of(run.p95_ttft_ms),
            "latency_s": seconds_of(run.median_e2el_ms),
            "latency_p95_s": seconds_of(run.p95_e2el_ms),
            "tokens_per_second": speed_of(run.median_tpot_ms),
        },
        requests=_detailed(run) or ([] if failed else _only_latencies(run)),
        notes=()
        if run.ttfts or run.total_output_tokens is None
        else ("For more figures, run the benchmark with --save-detailed.",),
    )


def _detailed(run: _Run) -> list[SentRequest]:
    latencies = run.latencies or [first + sum(gaps) for first, gaps in zip(run.ttfts, run.itls, strict=False)]
    requests = []
    for place, latency, first, tokens, error in zip(
        count(), latencies, run.ttfts, run.output_lens, run.errors or repeat(None), strict=False
    ):
        if error or not tokens:
            requests.append(SentRequest(place, latency, error=FAILED))
        else:
            speed = speed_of(1e3 * (latency - first) / (tokens - 1)) if tokens > 1 else None
            requests.append(SentRequest(place, latency, first or None, tokens, speed))
    return requests


def _only_latencies(run: _Run) -> list[SentRequest]:
    return [SentRequest(place, latency) for place, latency in enumerate(run.latencies)]
