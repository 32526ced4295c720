"""The stored rule, for a run against times from another moment. docs/method.md explains it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_field
from statistics import median
from types import MappingProxyType

from msgspec.structs import replace

from pytest_llmperf.judge import drift, failures, memory, slow_calls, unexplained, unseen
from pytest_llmperf.judge.change import SURE, share
from pytest_llmperf.judge.decision import FULL_RUN, OTHER_HOST, Gate, decide, detectable, with_machine
from pytest_llmperf.judge.estimate import estimate_change, forecast_change
from pytest_llmperf.judge.judgement import conclude, figures, gated
from pytest_llmperf.judge.machine_state import worst_interference
from pytest_llmperf.judge.readings import ProcessReading, Reader
from pytest_llmperf.records.measurement import Kind
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process, probe_ms
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict


def judge(
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float] = MappingProxyType({}),
    *,
    kind: Kind | None = "stream",
    confirmed: bool = False,
    drifts: bool = False,
    unchanged: bool = False,
) -> Judgement:
    """Whether a run passed, improved, regressed or is inconclusive. Each side needs a process.

    `carried` gives, by metric, the factor by which the baseline's cost is already above the last accepted one.
    A `confirmed` run needs no further process to show that a slowdown is no passing noise.
    `drifts` says that the work runs on the CPU. `unchanged` says that code and packages are those of the baseline.
    """
    reader, metrics = Reader([*baseline, *run]), figures(kind, baseline, run)
    for name, shown in gated(kind, metrics, tolerances):
        factor = carried.get(name, 1.0)
        if METRICS[name].unit == "bytes":
            shown = memory.judge(name, shown, baseline, run, factor)
        elif name == failures.METRIC:
            shown = failures.judge(shown, baseline, run)
        elif name == unseen.METRIC:
            shown = unseen.judge(shown, baseline, run, factor)
        elif name == slow_calls.METRIC:
            shown = slow_calls.judge(shown, baseline, run, factor, paired=False)
        else:
            old, new = reader.read(name, baseline), reader.read(name, run)
            shown = _judge_timing(name, shown, old, new, factor, drifts=drifts, unchanged=unchanged)
            if confirmed and shown.reason == "unconfirmed":
                shown = replace(shown, verdict="regressed", reason="slower")
        metrics[name] = shown
    judgement = conclude(kind, metrics, baseline, run, carried)
    in_doubt = [each for each in metrics.values() if each.verdict == "inconclusive"]
    return replace(judgement, suspect=judgement.suspect and any(_may_settle(each, baseline, run) for each in in_doubt))


def detectable_slowdown(
    baseline: Sequence[Process], tolerances: Tolerances, *, drifts: bool = False
) -> dict[str, float]:
    """For each gated timing that a baseline knows, the smallest slowdown (0.1 is 10%) that it can show."""
    reader = Reader(baseline)
    smallest = {}
    for name, tolerance in tolerances.items():
        has_own_rule = not METRICS[name].is_timing or name in (unseen.METRIC, slow_calls.METRIC)
        if not has_own_rule and (found := reader.read(name, baseline)):
            change = forecast_change(name, found, FULL_RUN).allowing(drift.allowance(found) if drifts else 0.0)
            smallest[name] = detectable(change, _gate(name, found, tolerance))
    return smallest


def _gate(name: str, baseline: Sequence[ProcessReading], tolerance: float) -> Gate:
    cost = math.exp(median(each.readings["typical"].cost for each in baseline))
    return Gate.around(name, cost, tolerance)


def _judge_timing(
    name: str,
    shown: MetricVerdict,
    old: Sequence[ProcessReading],
    new: Sequence[ProcessReading],
    carried: float,
    *,
    drifts: bool,
    unchanged: bool,
) -> MetricVerdict:
    change, gate = estimate_change(name, old, new).times(carried), _gate(name, old, shown.tolerance or 0)
    baseline, run = [each.process for each in old], [each.process for each in new]
    added, hidden = unexplained.delays(baseline, run)
    allowance = drift.allowance(old, new) if drifts else None
    # Work that only the run's counters saw drifts too.
    missed = drift.allowance(new, old) if drifts else 0.0
    change = replace_field(change, unseen_may_add=max(added, missed), unseen_may_hide=max(hidden, missed))
    verdict, reason = decide(change, gate, len(new), allowance, unchanged=unchanged)
    if reason == "host_drifts" and change.size > gate.worse and added > max(missed, allowance or 0.0):
        reason = "machine_slower"
    if verdict == "inconclusive" and reason not in ("unconfirmed", "host_drifts"):
        if change.machine_may_add > change.error and (found := worst_interference(run, baseline)):
            reason = next(iter(found))
        elif change.machine_may_hide > change.error and "cpu_contended" in worst_interference(baseline):
            reason = "baseline_contended"
    change = with_machine(change, allowance)
    return replace(
        shown,
        verdict=verdict,
        reason=reason,
        change=share(change.size),
        interval=(share(change.low(SURE)), share(change.high(SURE))),
        detectable=detectable(change, gate),
    )


def _may_settle(metric: MetricVerdict, baseline: Sequence[Process], run: Sequence[Process]) -> bool:
    if (found := worst_interference(run, baseline).get(metric.reason or "")) and found.lasting:
        return False
    if metric.reason == "host_drifts" and (metric.change or 0) <= (metric.tolerance or 0):
        return False  # Drift outlasts the run.
    old_ms, new_ms = probe_ms(baseline), probe_ms(run)
    if metric.reason in ("machine_slower", "machine_faster") and old_ms and new_ms:
        return abs(math.log(new_ms / old_ms)) < OTHER_HOST
    return True
