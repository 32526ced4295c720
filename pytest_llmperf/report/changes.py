"""Which figures of an outcome moved, and where. Every report for people shows these."""

from statistics import geometric_mean

from msgspec.structs import replace

from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import counted, some
from pytest_llmperf.records.verdicts import MetricVerdict, Outcome
from pytest_llmperf.verdict.judgement import leading
from pytest_llmperf.verdict.stretches import Stretch, place_of

_SPEED = "tokens_per_second"
_NAMED_PROMPTS = 16


def moved(outcome: Outcome) -> list[str]:
    """The metrics behind a sure change, the largest first."""
    if outcome.verdict not in ("regressed", "improved"):
        return []
    metrics = outcome.metrics
    names = leading(metrics, [name for name, each in metrics.items() if each.verdict == outcome.verdict])
    return sorted(
        names,
        key=lambda name: (
            METRICS[name].unit != "share",
            METRICS[name].unit == "bytes",
            -abs(metrics[name].change or 0),
        ),
    )


def on_show(outcome: Outcome, name: str) -> MetricVerdict | None:
    """Where a stretch of a curve or some prompts decide, their figures: the whole's median need not have moved."""
    metric, (stretch, points) = outcome.metrics.get(name), _regressed_part(outcome, name)
    if metric and (part := outcome.slower_prompts.get(name)):
        return replace(metric, value=part.value, baseline=part.baseline)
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
    if part := outcome.slower_prompts.get(name):
        return f"on {len(part.places)} of {len(outcome.measurement.prompts)} prompts"
    position = outcome.metrics[name].position
    return f"before token {position}" if position else ""


def slower_prompts(outcome: Outcome) -> str | None:
    """Those behind the verdict, by number and length."""
    measurement, names = outcome.measurement, [n for n, m in outcome.metrics.items() if m.verdict == outcome.verdict]
    if outcome.verdict not in ("regressed", "inconclusive") or not measurement.prompts or not names:
        return None
    first = next(iter(moved(outcome) or [name for name in names if name in outcome.slower_prompts]), None)
    if first is None or not METRICS[first].of_trial:
        return None
    if first not in outcome.slower_prompts:
        return f"all {len(measurement.prompts)} alike"
    tokens = {trial.prompt: trial.prompt_tokens for trial in measurement.trials}

    def named(place: int) -> str:
        number, characters = measurement.prompts[place]
        count = tokens.get(place)
        return f"#{number} ({counted(count, 'token') if count else counted(characters, 'character')})"

    return some(map(named, outcome.slower_prompts[first].places), _NAMED_PROMPTS)


def _regressed_part(outcome: Outcome, name: str) -> tuple[Stretch | None, dict[int, tuple[float, float]]]:
    """The stretch, and by depth the speeds now and before."""
    if name != _SPEED or outcome.curve is None or (stretch := outcome.curve.worse) is None:
        return None, {}
    return stretch, {depth: (new, old) for depth, new, old in outcome.curve.points if new and old}
