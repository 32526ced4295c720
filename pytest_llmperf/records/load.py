"""From the requests of a run under load to its summary. Requests that overlap are no independent samples.

So the run is the sample. It is cut into a few slices, which are its trials and show how steady it was.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.records.limits import MAX_STAGES, MAX_WAIT_US
from pytest_llmperf.records.parts import usual_exchange
from pytest_llmperf.records.samples import Exchange, LoadSummary, Process, Trial

SLO_METRICS = ("ttft_s", "latency_s", "tokens_per_second")
FEWEST_FOR_P95 = 20
_MOST_SLICES, _LEAST_SLICE = 5, 4
_SPREAD_STEPS = 50


class SentRequest(NamedTuple):
    """One request. Its clock started when it was due."""

    start_s: float
    latency_s: float
    ttft_s: float | None = None
    tokens: int | None = None
    tokens_per_second: float | None = None
    error: str | None = None
    prompt: int | None = None
    token_gap_s: float | None = None
    prompt_tokens: int | None = None
    reused_tokens: int | None = None


def process_of(
    requests: Sequence[SentRequest],
    seconds: float,
    *,
    slo: Mapping[str, float] | None = None,
    users: int | None = None,
    prompts: int = 1,
) -> Process:
    """`requests` are in the order in which they were sent. A slice holds each of so many `prompts` equally often."""
    rounds = max(len(requests) // prompts, 1)
    count = max(1, min(_MOST_SLICES, rounds, len(requests) // max(users or 0, _LEAST_SLICE)))
    edges = [prompts * (rounds * index // count) for index in range(count)]
    parts = [requests[start:end] for start, end in pairwise([*edges, len(requests)])]
    # Users wait for their answers, so slow ones make a slice last longer. At a rate, its length is fixed.
    weights = [sum(each.latency_s for each in part) + 1e-9 if users else len(part) for part in parts]
    slices = [_summary(part, seconds * weight / sum(weights), slo) for part, weight in zip(parts, weights, strict=True)]
    whole = _summary(requests, seconds, slo)
    if latencies := [each.latency_s for each in requests if not each.error]:
        spread = np.percentile(latencies, np.linspace(0, 100, _SPREAD_STEPS + 1))
        whole = replace(whole, spread_us=tuple(map(_microseconds, spread.tolist())))
    return process_from(whole, slices)


def exchanges_of(requests: Sequence[SentRequest], count: int) -> tuple[Exchange, ...]:
    """Where the requests were so many exchanges of conversations."""
    found: list[list[Exchange]] = [[] for _ in range(count)]
    for each in (each for each in requests if not each.error):
        times = (value and float(f"{value:.6g}") for value in (each.ttft_s or each.latency_s, each.tokens_per_second))
        found[each.prompt or 0].append(Exchange(next(times), next(times), each.prompt_tokens, each.reused_tokens))
    return tuple(map(usual_exchange, found))


def process_from(whole: LoadSummary, slices: Sequence[LoadSummary]) -> Process:
    if whole.answered < FEWEST_FOR_P95:
        whole = replace(whole, ttft_p95_s=None, latency_p95_s=None, token_gap_p95_s=None)
    usual_s = whole.latency_s or whole.ttft_s or 0
    trials = (
        Trial(under_load=each, waits_us=(_microseconds(each.latency_s or usual_s),)) for each in slices or [whole]
    )
    return Process(under_load=whole, trials=tuple(trials))


def _summary(requests: Sequence[SentRequest], seconds: float, slo: Mapping[str, float] | None) -> LoadSummary:
    answered = [each for each in requests if not each.error]
    failed = Counter(each.error for each in requests if each.error)
    if len(failed) > MAX_STAGES:
        failed = Counter({"various errors": failed.total()})

    def at(name: str, percentile: int) -> float | None:
        known = [value for each in answered if (value := getattr(each, name)) is not None]
        # A figure that most requests lack would be chance.
        return float(f"{np.percentile(known, percentile):.6g}") if 2 * len(known) > len(answered) else None

    return LoadSummary(
        requests=len(requests),
        seconds=float(f"{max(seconds, 1e-6):.6g}"),
        failed=dict(failed.most_common()),
        tokens=sum(each.tokens or 0 for each in answered) or None,
        good=sum(_meets(each, slo) for each in answered) if slo else None,
        ttft_s=at("ttft_s", 50),
        ttft_p95_s=at("ttft_s", 95),
        latency_s=at("latency_s", 50),
        latency_p95_s=at("latency_s", 95),
        tokens_per_second=at("tokens_per_second", 50),
        token_gap_p95_s=at("token_gap_s", 95),
    )


def _meets(request: SentRequest, slo: Mapping[str, float]) -> bool:
    """A figure that a request lacks, such as the speed of an answer that came at once, misses no limit."""
    figures = ((getattr(request, name), limit, name == "tokens_per_second") for name, limit in slo.items())
    return all(value is None or (value >= limit if at_least else value <= limit) for value, limit, at_least in figures)


def _microseconds(seconds: float) -> int:
    return min(round(seconds * 1e6), MAX_WAIT_US)
