"""What a server says of its own work, in its answers and at /metrics."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from statistics import median

from pytest_llmperf.backends.engines.openai.stream import Stream

_SAMPLE = re.compile(r"^([\w:]+)(\{.*\})?[ \t]+(\d[\d.eE+-]*)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
# Each is one counter's growth over another's, under the names of vLLM, SGLang and TGI.
_RATIOS = {
    "queue_s": [
        (f"{name}_sum", f"{name}_count")
        for name in ("vllm:request_queue_time_seconds", "sglang:queue_time_seconds", "tgi_request_queue_duration")
    ],
    "prefill_s": [("vllm:request_prefill_time_seconds_sum", "vllm:request_prefill_time_seconds_count")],
    "cached_share": [
        ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
        ("sglang:cached_tokens_total", "sglang:prompt_tokens_total"),
    ],
    "accepted_share": [("vllm:spec_decode_num_accepted_tokens_total", "vllm:spec_decode_num_draft_tokens_total")],
    "preemptions": [("vllm:num_preemptions_total", "vllm:request_success_total")],
}
_LARGEST = 2**31


class Report:
    """Covers the time from its creation to `finish()`. `metrics` returns the text of the /metrics page."""

    def __init__(self, metrics: Callable[[], str], model: str) -> None:
        self._metrics = metrics
        self._before = metrics()
        self._names = {model}
        self._prefills_s: list[float] = []
        self._sums = Counter[str]()

    def note(self, stream: Stream) -> None:
        self._names.add(stream.model)  # The page knows a model by one of its names, as the answers do.
        self._prefills_s += [] if stream.prefill_s is None else [stream.prefill_s]
        if stream.cached_tokens is not None and stream.prompt_tokens:
            self._sums.update(cached=stream.cached_tokens, read=stream.prompt_tokens)
        self._sums.update(accepted=stream.accepted, drafted=stream.drafted)

    def finish(self) -> dict[str, float]:
        before, sums = _counters(self._before, self._names), self._sums
        now = _counters(self._metrics(), self._names) if _SAMPLE.search(self._before) else {}
        grown = {name: count - before.get(name, 0) for name, count in now.items()}
        found = {
            sign: grown[part] / grown[whole]
            for sign, spellings in _RATIOS.items()
            for part, whole in spellings
            if part in grown and grown.get(whole, 0) > 0
        }
        # Figures from the answers win, since they cover only our requests and /metrics covers everyone's.
        found |= {"prefill_s": median(self._prefills_s)} if self._prefills_s else {}
        found |= {"cached_share": sums["cached"] / sums["read"]} if sums["read"] else {}
        found |= {"accepted_share": sums["accepted"] / sums["drafted"]} if sums["drafted"] else {}
        return {name: float(f"{value:.4g}") for name, value in found.items() if 0 <= value < _LARGEST}


def _counters(text: str, model_names: Collection[str]) -> dict[str, float]:
    """The model's counters, each summed over its labels, such as those of several engines."""
    sums: dict[str, float] = {}
    for name, braces, value in _SAMPLE.findall(text):
        labels = {label: re.sub(r"\\(.)", r"\1", each) for label, each in _LABEL.findall(braces)}
        model = labels.get("model_name") or labels.get("model")
        if not model or model in model_names:
            with suppress(ValueError):
                sums[name] = sums.get(name, 0) + float(value)
    return sums
