"""The verdict on a count of bytes. It repeats exactly from process to process, so there is no noise to weigh."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import MetricVerdict, Verdict
from pytest_llmperf.verdict.change import share
from pytest_llmperf.verdict.decision import Gate


def judge(
    name: str,
    shown: MetricVerdict,
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerance: float,
    carried: float,
) -> MetricVerdict:
    if len({process.memory.source for process in (*baseline, *run) if process.memory}) > 1:
        return replace(shown, reason="unlike_sources")
    old, new = max(shown.baseline or 0, 1), max(shown.value or 0, 1)
    change, limits = math.log(new / old * carried), gate(name, old, tolerance)
    verdict: Verdict = "regressed" if change > limits.worse else "improved" if change < -limits.better else "pass"
    return replace(
        shown,
        verdict=verdict,
        reason={"regressed": "more_memory", "improved": "less_memory", "pass": "within_tolerance"}[verdict],
        change=share(change),
        interval=(share(change), share(change)),
        detectable=share(limits.worse),
    )


def gate(name: str, count: float, tolerance: float) -> Gate:
    return Gate.around(max(count, 1), tolerance, METRICS[name].floor)
