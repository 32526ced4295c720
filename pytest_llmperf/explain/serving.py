"""Causes that lie in how requests were served: what failed, who waited, and what the server reports."""

from collections import Counter
from collections.abc import Collection, Iterator
from statistics import median

from pytest_llmperf.records.formulas import answer_length, requests_and_failures
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, value
from pytest_llmperf.records.units import duration, percent, size, some

_MORE, _MUCH_MORE = 1.15, 3.0
_FEWER = 0.75
_POINTS = 0.05
# Of a request's time, the least that is worth calling a cause.
_LEAST_SHARE = 0.02
_IF_A_CACHE = ". To rule out a cache of prompts, switch it off, as with llama-server's --cache-ram 0"


def changes(old: Measurement, new: Measurement, metrics: Collection[str]) -> Iterator[str]:
    """For the `metrics` that are surely worse."""
    if "error_rate" in metrics:
        requests, failures = requests_and_failures(new.processes)
        reasons = sum((Counter(each.under_load.failed) for each in new.processes if each.under_load), Counter[str]())
        listed = some(f"{reason}: {count:,}" for reason, count in reasons.most_common())
        yield f"failures: {failures:,} of {requests:,} requests ({listed})"
    if "kept_bytes" in metrics and (kept := value("kept_bytes", new)) and new.setup and new.setup.server:
        tokens = answer_length(new.processes)
        each = f", or {kept / tokens / 1e3:,.0f} kB for each token" if tokens else ""
        yield f"the server keeps {size(kept)} for each request{each}{_IF_A_CACHE}"
    was, now = (value("cpu_per_token_s", side) or 0 for side in (old, new))
    if new.setup and new.setup.server == "started" and was and now > _MUCH_MORE * was:
        yield f"CPU time in the server: {_time(was)} -> {_time(now)} a token"
    before, after = _signs(old), _signs(new)
    both = {name: (before[name], after[name]) for name in before.keys() & after.keys()}
    if any(METRICS[name].is_timing for name in metrics):
        yield from _seen(old, new, both)
        yield from _reported(both, _LEAST_SHARE * (value("latency_s", old) or 0))


def _seen(old: Measurement, new: Measurement, signs: dict[str, tuple[float, float]]) -> Iterator[str]:
    first, usual = (value("ttft_s", side) or value("latency_s", side) or 0 for side in (old, new))
    was, now = signs.get("longest_silence_s", (0, 0))
    if now > _MUCH_MORE * max(was, usual):
        yield f"stalls: no request got anything for {_time(now)}; before, {_time(was)} at most"
    is_later = usual > _MORE * first
    was, now = signs.get("streams_at_once", (0, 0))
    if is_later and now < _FEWER * was:
        yield f"queueing: {now:.1f} answers stream at once, down from {was:.1f}"
    was, now = signs.get("alone_s", (0, 0))
    if is_later and now and now - was < (usual - first) / 4:
        yield f"only among other requests: alone, the wait is {_time(was)} -> {_time(now)}"


def _reported(signs: dict[str, tuple[float, float]], least_s: float) -> Iterator[str]:
    for name, title in (("queue_s", "queueing in the server"), ("prefill_s", "prefill in the server")):
        was, now = signs.get(name, (0, 0))
        if now > _MORE * was + least_s:
            yield f"{title}: {_time(was)} -> {_time(now)} a request"
    for name, title in (("cached_share", "cache hits"), ("accepted_share", "accepted drafts")):
        was, now = signs.get(name, (0, 0))
        if now < was - _POINTS:
            yield f"{title}: {percent(was)} -> {percent(now)} of the tokens"
    was, now = signs.get("preemptions", (0, 0))
    if now > was + _POINTS:
        yield f"preemptions: {was:.2f} -> {now:.2f} a request, since the KV cache is full"


def _signs(measurement: Measurement) -> dict[str, float]:
    known = [process.signs for process in measurement.processes]
    signs = {name: median(each[name] for each in known if name in each) for each in known for name in each}
    if signs and measurement.setup and measurement.setup.server:
        signs.setdefault("accepted_share", 0.0)  # It drafts nothing.
    if "prefill_s" in signs and (first := value("ttft_s", measurement)):
        signs.setdefault("queue_s", max(0.0, first - signs["prefill_s"]))
    return signs


def _time(seconds: float) -> str:
    return duration(seconds * 1e6)
