"""The sentence that goes with a verdict, and the words for a change that every report uses."""

from pytest_llmperf.judge.counts import is_counted
from pytest_llmperf.judge.machine_state import worst_interference
from pytest_llmperf.judge.parts import Part
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records import parts
from pytest_llmperf.records.measurement import Kind
from pytest_llmperf.records.metrics import METRICS, title_in
from pytest_llmperf.records.units import SAME, counted, figure, percent, relative
from pytest_llmperf.records.verdicts import MetricVerdict

DOUBTS = {
    "near_tolerance": "the change is too near the tolerance to tell",
    "too_noisy": "the times vary too much to tell",
    "host_drifts": "a shared CPU drifts enough to cause or hide a slowdown",
    "baseline_contended": "the baseline was recorded on a busy CPU",
    "machine_slower": "the machine itself is slower than it was for the baseline",
    "machine_faster": "the machine itself is faster than it was for the baseline",
}
_NOTHING = 0.005


def explain(name: str, metric: MetricVerdict, part: Part | None, sides: Sides) -> str:
    """The verdict's sentence, from the metric that decided it."""
    baseline, run, paired = sides.old.processes, sides.new.processes, sides.paired
    found = _place(part, sides) + finding(name, sides.new.kind, metric)
    if (carried := sides.carried(name)) > 1 and metric.change is not None:
        found += f" since the last accepted baseline ({percent(carried - 1)} of it in earlier updates)"
    tolerance = f"the tolerance of {(metric.tolerance or 0.0) * 100:g}%"
    one = "pair" if paired else "process"
    samples = counted(min(len(run), len(baseline)) if paired else len(run), one)
    if metric.verdict == "pass":
        return f"No metric is worse than its tolerance and floor allow. {found}{f', in {samples}' if paired else ''}."
    if metric.verdict != "inconclusive":
        return (
            f"{found}, beyond {tolerance}, in {samples}{'' if paired else f' against {len(baseline)} in the baseline'}."
        )
    found += f" in {samples}" if paired else ""
    if metric.reason == "unconfirmed":
        return f"{found}, but another {one} is needed to confirm the change."
    if metric.reason == "one_pair":
        return f"{found}, but one pair cannot show how far processes differ by chance."
    doubts = DOUBTS | {reason: each.text for reason, each in worst_interference(run, baseline).items()}
    return f"{found}, but {doubts.get(metric.reason or '', DOUBTS['too_noisy'])}."


def _place(part: Part | None, sides: Sides) -> str:
    if part is None:
        return ""
    deepest = max(sides.depths) if part.kind == "depths" else 0
    return (
        "In late calls: " if part.kind == "late" else f"{parts.where(sides.new, part.members, deepest).capitalize()}: "
    )


def finding(name: str, kind: Kind | None, metric: MetricVerdict) -> str:
    """Such as "First token looks 12% slower"."""
    if metric.verdict == "inconclusive" and metric.change is not None and metric.change < _NOTHING:
        return "No slowdown shows"
    title = title_in(kind, name)
    subject = title[0].upper() + title[1:] + (f", before token {metric.position}," if metric.position else "")
    verb = "look" if title.partition(" at ")[0].endswith("s") else "looks"
    return f"{subject} {verb} {change_in_words(name, metric).replace(SAME, 'the same') or 'different'}"


def change_in_words(name: str, metric: MetricVerdict) -> str:
    """Such as "12% slower". It is the change that was judged, if any was. Empty if a side lacks the figure."""
    row = METRICS[name]
    if metric.change is not None:
        return relative(1 + metric.change, name)
    if metric.value is None or metric.baseline is None:
        return ""
    if row.unit != "share" and (metric.baseline > row.floor or not is_counted(name)):
        return relative(shown_ratio(name, metric), name) if metric.value and metric.baseline else ""
    # A percentage of almost zero would mislead, so this gives the difference.
    step = metric.value - metric.baseline
    amount = figure(name, abs(step)).replace("%", " points")
    return f"{amount} {row.comparatives[step > 0]}" if amount.split()[0].strip("0.") else SAME


def shown_ratio(name: str, metric: MetricVerdict) -> float:
    """The reported cost over the baseline's, before any correction for the machine."""
    if not metric.value or not metric.baseline:
        return 1.0
    return metric.baseline / metric.value if METRICS[name].unit == "rate" else metric.value / metric.baseline
