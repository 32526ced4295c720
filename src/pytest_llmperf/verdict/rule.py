"""The rule: `judge`, `detectable_slowdown` and `describe_machine`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict, Verdict, worst
from pytest_llmperf.verdict.metrics import gap_position, value


def judge(
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float] = MappingProxyType({}),
) -> Judgement:
    """Compares medians, with a fixed allowance for noise."""
    metrics = {}
    for name, metric in METRICS.items():
        old, new = value(name, baseline), value(name, run)
        if name not in tolerances or not old or not new:
            metrics[name] = MetricVerdict(value=new, baseline=old)
            continue
        change = (old / new if metric.kind == "rate" else new / old) * carried.get(name, 1.0) - 1
        limit = max(tolerances[name] + 0.1, metric.floor * old if metric.kind == "rate" else metric.floor / old)
        verdict: Verdict = "regressed" if change > limit else "improved" if change < -limit else "pass"
        metrics[name] = MetricVerdict(
            value=new,
            baseline=old,
            verdict=verdict,
            reason={"regressed": "slower", "improved": "faster", "pass": "within_tolerance"}[verdict],
            change=change,
            interval=(change - 0.1, change + 0.1),
            tolerance=tolerances[name],
            detectable=limit,
            position=gap_position(run) if name == "token_gap_s" else None,
        )
    overall = worst(each.verdict for each in metrics.values() if each.verdict)
    reason = next((each.reason for each in metrics.values() if each.verdict == overall), None) or "within_tolerance"
    return Judgement(verdict=overall, reason=reason, message=reason, metrics=metrics)


def detectable_slowdown(baseline: Sequence[Process], tolerances: Tolerances) -> dict[str, float]:
    metrics = judge(baseline, baseline, tolerances).metrics
    return {name: each.detectable for name, each in metrics.items() if each.detectable is not None}


def describe_machine(baseline: Sequence[Process], run: Sequence[Process]) -> str | None:
    return None
