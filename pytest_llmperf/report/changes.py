"""Which figures of an outcome moved, and where. Every report for people shows these."""

from statistics import geometric_mean

from msgspec.structs import replace

from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import MetricVerdict, Outcome
from pytest_llmperf.verdict.judgement import leading
from pytest_llmperf.verdict.stretches import Stretch, place_of

_SPEED = "tokens_per_second"


def moved(outcome: Outcome) -> list[str]:
    """The metrics behind a sure change, the largest first."""
    if outcome.verdict not in ("regressed", "improved"):
        return []
    metrics = outcome.metrics
    names = leading(metrics, [name for name, each in metrics.items() if each.verdict == outcome.verdict])
    return sorted(names, key=lambda name: (METRICS[name].unit == "bytes", -abs(metrics[name].change or 0)))


def on_show(outcome: Outcome, name: str) -> MetricVerdict | None:
    """Where a stretch of a curve regressed, its figures: the median of the whole curve need not have moved."""
    metric, (stretch, points) = outcome.metrics.get(name), _regressed_part(outcome, name)
    if metric is None or stretch is None:
        return metric
    inside = [pair for depth, pair in points.items() if stretch[0] <= depth <= stretch[1]]
    now, before = map(geometric_mean, zip(*inside, strict=True))
    return replace(metric, value=now, baseline=before)


def place(outcome: Outcome, name: str) -> str:
    """Such as "before token 30" or "from depth 4,000". It is empty for a change of the whole generation."""
    stretch, points = _regressed_part(outcome, name)
    if stretch is not None:
        return place_of(stretch, max(points))
    position = outcome.metrics[name].position
    return f"before token {position}" if position else ""


def _regressed_part(outcome: Outcome, name: str) -> tuple[Stretch | None, dict[int, tuple[float, float]]]:
    """The stretch, and by depth the speeds now and before."""
    if name != _SPEED or outcome.curve is None or (stretch := outcome.curve.worse) is None:
        return None, {}
    return stretch, {depth: (new, old) for depth, new, old in outcome.curve.points if new and old}
