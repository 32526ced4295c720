"""The verdict on a count of bytes. Except in a server, it repeats exactly from process to process."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_llmperf.judge.change import share
from pytest_llmperf.judge.decision import Gate
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import IN_A_SERVER, Process
from pytest_llmperf.records.verdicts import MetricVerdict, Verdict

# Which pages a server touches depends on how it happened to batch its requests. llama-server's varied by 7%.
_SERVER_SPREAD = 0.10


def judge(
    name: str, shown: MetricVerdict, baseline: Sequence[Process], run: Sequence[Process], carried: float
) -> MetricVerdict:
    if not is_comparable([*baseline, *run]):
        return replace(shown, reason="unlike_sources")
    if name == "kept_bytes" and _may_yet_level_off(baseline, run):
        return replace(shown, verdict="pass", reason="within_tolerance")
    old, new = max(shown.baseline or 0, 1), max(shown.value or 0, 1)
    is_served = any(each.memory and each.memory.source.startswith(IN_A_SERVER) for each in run)
    spread = _SERVER_SPREAD if is_served and name == "peak_memory_bytes" else 0.0
    change, limits = math.log(new / old * carried), Gate.around(name, old, (shown.tolerance or 0) + spread)
    verdict: Verdict = "regressed" if change > limits.worse else "improved" if change < -limits.better else "pass"
    judged = replace(
        shown,
        verdict=verdict,
        reason={"regressed": "more_memory", "improved": "less_memory", "pass": "within_tolerance"}[verdict],
    )
    if not METRICS[name].tolerance and old <= METRICS[name].floor:  # A share of next to nothing says nothing.
        return judged
    interval = share(change - spread), share(change + spread)
    return replace(judged, change=share(change), interval=interval, detectable=share(limits.worse))


def _may_yet_level_off(baseline: Sequence[Process], run: Sequence[Process]) -> bool:
    """The baseline's growth did, but only after as many calls as the run had time for."""
    levelled_after = max((each.kept_calls for each in baseline if each.kept_bytes == 0), default=0)
    return 0 < max(each.kept_calls for each in run) <= levelled_after


def is_comparable(processes: Sequence[Process]) -> bool:
    return len({process.memory.source for process in processes if process.memory}) <= 1
