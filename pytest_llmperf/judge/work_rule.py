"""What the work says about a verdict. It can confirm or clear a slower time, and alone it fails nothing."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from pytest_llmperf.judge import added_time
from pytest_llmperf.judge.decision import NOTABLE_HOST
from pytest_llmperf.judge.messages import DOUBTS, shown_ratio
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.phases import changed_counts, host_ratio, in_phase, phase_metrics, phases_of, time_us
from pytest_llmperf.records.units import duration
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict
from pytest_llmperf.records.work import are_comparable

# The time of host-bound work has been seen to follow the probe up to this power.
_STEEPEST = 1.5


def looks_worse(metrics: Mapping[str, MetricVerdict]) -> list[str]:
    """The metrics that regressed. Failing that, those in doubt whose figure is beyond the tolerance."""
    return [name for name, metric in metrics.items() if metric.verdict == "regressed"] or [
        name
        for name, metric in metrics.items()
        if metric.verdict == "inconclusive" and shown_ratio(name, metric) > 1 + (metric.tolerance or 0)
    ]


def confirm(judgement: Judgement, old: Measurement, new: Measurement) -> Judgement:
    """More time with more work is a regression, if that work would break the gate on any machine."""
    if judgement.verdict != "inconclusive":
        return judgement
    metrics, sentences, worse = dict(judgement.metrics), [], looks_worse(judgement.metrics)
    for phase, name in phase_metrics(new).items():
        if name not in worse:
            continue
        metric = metrics[name]
        before_us, extra_us = time_us(old, phase), added_time.least_us(old, new, phase)
        gate_us = max(before_us * (metric.tolerance or 0), METRICS[name].floor * 1e6)
        if min(extra_us, time_us(new, phase) - before_us) > gate_us and (metric.change or 0) > 0:
            metrics[name] = replace(metric, verdict="regressed", reason="more_work", interval=None)
            sentences.append(
                f"The added work costs at least {duration(extra_us)} {in_phase(new, phase)}, however quiet the machine."
            )
    if not sentences:
        return judgement
    message = " ".join(sorted(sentences))
    return replace(judgement, verdict="regressed", reason="more_work", message=message, metrics=metrics, suspect=False)


def clear(judgement: Judgement, old: Measurement, new: Measurement, *, has_cause: bool) -> Judgement:
    """More time with the same work and a slower probe is the machine's doing. A changed setting is a cause."""
    worse, host = looks_worse(judgement.metrics), host_ratio(old, new)
    if has_cause or not worse or math.log(host) <= NOTABLE_HOST or not _same_work(old, new, worse):
        return judgement
    if not all(phases_of([name]) and shown_ratio(name, judgement.metrics[name]) <= host**_STEEPEST for name in worse):
        return judgement
    cleared: dict[str, MetricVerdict] = {
        name: replace(judgement.metrics[name], verdict="inconclusive", reason="machine_slower") for name in worse
    }
    return replace(
        judgement,
        verdict="inconclusive",
        reason="machine_slower",
        message=f"It takes longer, but the work is the same and {DOUBTS['machine_slower']}.",
        metrics=judgement.metrics | cleared,
        # A slow spell may be over by the next process, and then this can still pass.
        suspect=judgement.suspect or judgement.verdict == "regressed",
    )


def _same_work(old: Measurement, new: Measurement, metrics: list[str]) -> bool:
    if not (old.work and new.work and old.work.functions and new.work.functions):
        return False
    return are_comparable(old.work, new.work) and not any(
        changed_counts(old.work, new.work, phase) for phase in phases_of(metrics)
    )
