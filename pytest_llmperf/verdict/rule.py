"""The rule that the plugin and `llmperf compare` share. docs/verdicts.md explains it."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from types import MappingProxyType

from msgspec.structs import replace

from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict, worst
from pytest_llmperf.verdict import drift, memory, unseen
from pytest_llmperf.verdict.change import SURE, share
from pytest_llmperf.verdict.decision import FULL_RUN, Gate, decide, detectable
from pytest_llmperf.verdict.estimate import estimate_change, forecast_change
from pytest_llmperf.verdict.machine_state import describe_machine, hindrances, probe_ms
from pytest_llmperf.verdict.messages import explain
from pytest_llmperf.verdict.metrics import gap_position, value
from pytest_llmperf.verdict.readings import Reader, Sample

_OWN_RULES = {memory.METRIC: memory.judge, unseen.METRIC: unseen.judge}
# Slow spells come and go at up to twice the probe's time. Beyond that it is another class of host.
_OTHER_HOST = 2.0


def judge(
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float] = MappingProxyType({}),
    *,
    confirmed: bool = False,
    drifts: bool = False,
) -> Judgement:
    """Whether a run passed, improved, regressed or is inconclusive. Each side needs a process.

    `carried` gives, by metric, the factor by which the baseline's cost is already above the last accepted one.
    A `confirmed` run needs no further process to show that a slowdown is no passing luck.
    `drifts` says that the work runs on the CPU, and that the sides did not take turns.
    """
    reader = Reader([*baseline, *run])
    metrics = {}
    for name in METRICS:
        shown = MetricVerdict(
            value=value(name, run),
            baseline=value(name, baseline),
            position=gap_position(run) if name == "token_gap_s" else None,
        )
        if name in tolerances and shown.value is not None and shown.baseline is not None:
            shown = replace(shown, tolerance=tolerances[name])
            if name in _OWN_RULES:
                shown = _OWN_RULES[name](shown, baseline, run, tolerances[name], carried.get(name, 1.0))
            else:
                old, new = reader.samples(name, baseline), reader.samples(name, run)
                drifted = drift.allowance(old, new) if drifts else 0.0
                shown = _judge_timing(name, shown, old, new, tolerances[name], carried.get(name, 1.0), drifted)
                if confirmed and shown.reason == "unconfirmed":
                    shown = replace(shown, verdict="regressed", reason="slower")
        metrics[name] = shown
    return _conclude(metrics, baseline, run, carried)


def detectable_slowdown(
    baseline: Sequence[Process], tolerances: Tolerances, *, drifts: bool = False
) -> dict[str, float]:
    """For each gated metric that a baseline knows, the smallest slowdown (0.1 is 10%) that it can show."""
    reader = Reader(baseline)
    smallest = {}
    for name, tolerance in tolerances.items():
        if name == memory.METRIC:
            if (peak := value(name, baseline)) is not None:
                smallest[name] = share(memory.gate(peak, tolerance).worse)
        elif name != unseen.METRIC and (samples := reader.samples(name, baseline)):
            change = forecast_change(name, samples, FULL_RUN).excusing(drift.allowance(samples) if drifts else 0.0)
            smallest[name] = detectable(change, _gate(name, samples, tolerance))
    return smallest


def _gate(name: str, baseline: Sequence[Sample], tolerance: float) -> Gate:
    return Gate.around(
        math.exp(median(sample.readings["typical"].cost for sample in baseline)), tolerance, METRICS[name].floor
    )


def _judge_timing(
    name: str,
    shown: MetricVerdict,
    old: Sequence[Sample],
    new: Sequence[Sample],
    tolerance: float,
    carried: float,
    drifted: float,
) -> MetricVerdict:
    witnessed, gate = estimate_change(name, old, new).times(carried), _gate(name, old, tolerance)
    change = witnessed.excusing(drifted)
    verdict, reason = decide(change, gate, len(new))
    if verdict == "inconclusive" and reason != "unconfirmed":
        baseline, run = [sample.process for sample in old], [sample.process for sample in new]
        if decide(witnessed, gate, FULL_RUN)[0] == "regressed":
            reason = "host_drifts"
        elif witnessed.excused > change.error and (found := hindrances(run, baseline)):
            reason = found[0].reason
        elif change.hidden > change.error and any(each.reason == "cpu_contended" for each in hindrances(baseline)):
            reason = "baseline_contended"
    return replace(
        shown,
        verdict=verdict,
        reason=reason,
        change=share(change.size),
        interval=(share(change.low(SURE)), share(change.high(SURE))),
        detectable=detectable(change, gate),
    )


def _conclude(
    metrics: dict[str, MetricVerdict], baseline: Sequence[Process], run: Sequence[Process], carried: Mapping[str, float]
) -> Judgement:
    verdict = worst(each.verdict for each in metrics.values() if each.verdict)
    candidates = [name for name, each in metrics.items() if each.verdict == verdict]
    if not candidates:
        reason, message = "nothing_to_compare", "No gated metric is known on both sides."
    else:
        deciding = (min if verdict == "improved" else max)(candidates, key=lambda name: _severity(metrics[name]))
        reason = metrics[deciding].reason or verdict
        message = explain(deciding, metrics[deciding], baseline, run, carried.get(deciding, 1.0))
    return Judgement(
        verdict=verdict if candidates else "inconclusive",
        reason=reason,
        message=message,
        metrics=metrics,
        machine_state=describe_machine(baseline, run),
        suspect=verdict == "inconclusive" and any(_may_settle(metrics[name], baseline, run) for name in candidates),
    )


def _severity(metric: MetricVerdict) -> float:
    """The change against what it takes to be seen, so that a stall is told as a gap and a slow decode as a speed."""
    ratio, needed = 1 + (metric.change or 0.0), 1 + (metric.detectable or 0.0)
    return ratio * needed if metric.verdict == "improved" else ratio / needed


def _may_settle(metric: MetricVerdict, baseline: Sequence[Process], run: Sequence[Process]) -> bool:
    if any(obstacle.lasting and obstacle.reason == metric.reason for obstacle in hindrances(run, baseline)):
        return False
    old_ms, new_ms = probe_ms(baseline), probe_ms(run)
    if metric.reason in ("machine_slower", "machine_faster") and old_ms and new_ms:
        return abs(math.log(new_ms / old_ms)) < math.log(_OTHER_HOST)
    return True
