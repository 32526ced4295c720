"""The figures that a report shows, and the metric that it leads with."""

from collections.abc import Collection, Mapping, Sequence

from pytest_llmperf.records.formulas import longest_gap
from pytest_llmperf.records.measurement import Kind
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import MetricVerdict, worst

# Two pairs are enough to show a slowdown that is this far beyond its tolerance.
_GROSS = 0.25


def figures(kind: Kind | None, baseline: Sequence[Process], run: Sequence[Process]) -> dict[str, MetricVerdict]:
    """Each metric of this kind of measurement, with no verdict yet. The baseline may be empty."""
    return {
        name: MetricVerdict(
            value=metric.value(run),
            baseline=metric.value(baseline),
            position=longest_gap(run)[1] if name == "token_gap_s" else None,
        )
        for name, metric in METRICS.items()
        if kind in metric.kinds
    }


def excess(metrics: Mapping[str, MetricVerdict]) -> float:
    """How far the worst change lies beyond its tolerance."""
    return max(((each.change or 0) - (each.tolerance or 0) for each in metrics.values()), default=0)


def is_gross(metrics: Mapping[str, MetricVerdict]) -> bool:
    return excess(metrics) > _GROSS


def deciding(metrics: Mapping[str, MetricVerdict]) -> str | None:
    """The metric that explains the worst verdict."""
    verdict = worst(each.verdict for each in metrics.values() if each.verdict)
    candidates = [name for name, each in metrics.items() if each.verdict == verdict]
    if verdict == "regressed" and "error_rate" in candidates:  # Whatever else moved may follow from it.
        return "error_rate"
    candidates = leading(metrics, [name for name in candidates if metrics[name].change is not None] or candidates)
    return (min if verdict == "improved" else max)(candidates, key=lambda name: _severity(metrics[name]), default=None)


def leading(metrics: Mapping[str, MetricVerdict], names: Collection[str]) -> list[str]:
    """The `names`, less those that only follow from another, as a longer call follows from slower decoding."""
    sizes = {name: abs(metrics[name].change or 0) for name in names}
    return [name for name in names if not any(sizes[name] <= 2 * sizes.get(each, -1) for each in METRICS[name].follows)]


def _severity(metric: MetricVerdict) -> float:
    """The change over the smallest detectable one, so that a stall is reported as a gap and not as slow decoding."""
    ratio, needed = 1 + (metric.change or 0.0), 1 + (metric.detectable or 0.0)
    return ratio * needed if metric.verdict == "improved" else ratio / needed
