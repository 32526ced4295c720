"""The sentence that goes with a verdict."""

from collections.abc import Sequence

from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.units import counted, figure
from pytest_llmperf.records.verdicts import MetricVerdict
from pytest_llmperf.verdict.machine_state import describe_host, worst_interference

_DOUBTS = {
    "near_tolerance": "that is too near the tolerance to call",
    "too_noisy": "the times vary too much to tell",
    "host_drifts": "a shared CPU drifts enough to cause or hide a slowdown; `llmperf ab` takes turns, and can tell",
    "baseline_contended": "the baseline was recorded on a busy CPU",
}
# The estimate and the medians on show may differ by this much before a reader would wonder.
_VISIBLE_DIFFERENCE = 0.05


def explain(
    name: str,
    metric: MetricVerdict,
    baseline: Sequence[Process],
    run: Sequence[Process],
    carried: float,
    *,
    paired: bool,
) -> str:
    """For the metric that decided a measurement's verdict."""
    change = metric.change or 0.0
    subject = f"Time per {METRICS[name].each} ({name})" if METRICS[name].unit == "rate" else name
    if metric.position:
        subject += f", the wait for token {metric.position},"
    finding = f"{subject} changed by {change:+.1%}"
    if metric.change is None:
        finding = f"{subject} went from {figure(name, metric.baseline)} to {figure(name, metric.value)}"
    elif carried > 1:
        finding += f" since the last accepted baseline ({carried - 1:+.1%} of it in earlier updates)"
    if metric.change is not None and abs((1 + change) / carried / shown_ratio(name, metric) - 1) > _VISIBLE_DIFFERENCE:
        finding += " after allowing for the machine"
    tolerance = f"the tolerance of {(metric.tolerance or 0.0) * 100:g}%"
    one = "pair" if paired else "process"
    samples = counted(len(run), one)
    if metric.verdict == "pass":
        return f"No metric is worse than its tolerance and floor allow. {finding}{f', in {samples}' if paired else ''}."
    if metric.verdict != "inconclusive":
        return f"{finding}, beyond {tolerance}, in {samples}{'' if paired else f' against {len(baseline)}'}."
    if metric.reason == "unconfirmed":
        seen_in = f" in {samples}," if paired else ""
        return f"{finding}, beyond {tolerance},{seen_in} but it takes another {one} to confirm that."
    if metric.reason == "one_pair":
        return f"{finding}, but one pair cannot show how far processes differ by chance."
    return f"{finding}, but {_doubt(metric.reason or '', baseline, run)}. {_reach(metric.detectable or 0.0, samples)}"


def _doubt(reason: str, baseline: Sequence[Process], run: Sequence[Process]) -> str:
    if reason in _DOUBTS:
        return _DOUBTS[reason]
    found = worst_interference(run, baseline).get(reason)
    return found.text if found else describe_host(baseline, run)


def _reach(detectable: float, samples: str) -> str:
    if detectable >= 9:
        return "Not even a tenfold slowdown could have been shown."
    return f"With {samples}, a slowdown of {detectable:.0%} or more could have been shown."


def shown_ratio(name: str, metric: MetricVerdict) -> float:
    """The cost of the value on show over the baseline's, before any allowance for the machine."""
    if not metric.value or not metric.baseline:
        return 1.0
    return metric.baseline / metric.value if METRICS[name].unit == "rate" else metric.value / metric.baseline
