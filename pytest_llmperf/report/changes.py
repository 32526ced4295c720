"""Which figures of an outcome moved, by how much and where. Every report for people takes its words from here."""

from collections.abc import Sequence
from statistics import geometric_mean

from msgspec.structs import replace

from pytest_llmperf.judge import counts, lost
from pytest_llmperf.judge.figures import deciding, leading
from pytest_llmperf.judge.messages import change_in_words, shown_ratio
from pytest_llmperf.records import parts
from pytest_llmperf.records.answers import CHANGED, DRIFT
from pytest_llmperf.records.metrics import METRICS, metrics_in, title_in
from pytest_llmperf.records.units import counted, figure, percent, relative, some
from pytest_llmperf.records.verdicts import MetricVerdict, Outcome, SlowerParts

_SPEED = "tokens_per_second"
_NAMED_PROMPTS = 16
# A judged change and the ratio of the figures may differ by this share before a reader would wonder.
_VISIBLE = 0.01
_OWN_RULES = {counts.SLOW_CALLS: "relative to the usual call", counts.NEW_LENGTHS: "relative to warm lengths"}
_DOWN_AND_UP = {"rate": ("fewer", "more"), "seconds": ("less time", "more time")}
_PAIRED_SIDES = "The changes come from paired trials, not from these medians."


def moved(outcome: Outcome) -> list[str]:
    """The metrics behind a sure change, the largest first. The answers have lines of their own."""
    if outcome.verdict not in ("regressed", "improved"):
        return []
    metrics = outcome.metrics
    names = leading(metrics, [name for name, each in metrics.items() if each.verdict == outcome.verdict])
    return sorted(
        (name for name in names if name != DRIFT),
        key=lambda name: (
            METRICS[name].unit != "share",
            METRICS[name].unit == "bytes",
            -abs(metrics[name].change or 0),
        ),
    )


def foremost(outcome: Outcome) -> str | None:
    """The first metric that moved, unless something is wrong that matters more than any figure."""
    return None if outcome.reason in ("out_of_memory", lost.REASON, CHANGED) else next(iter(moved(outcome)), None)


def further(outcome: Outcome) -> list[str]:
    return [name for name in moved(outcome) if name != foremost(outcome)]


def in_question(outcome: Outcome) -> list[str]:
    """The metrics that moved, or else the one that is in doubt."""
    name = deciding(outcome.metrics) if outcome.verdict == "inconclusive" else None
    return [name] if name and outcome.metrics[name].verdict == "inconclusive" else moved(outcome)


def size(outcome: Outcome, name: str) -> str:
    """Such as "84% slower". Empty where a side lacks the figure."""
    metric = on_show(outcome, name)
    return change_in_words(name, metric) if metric else ""


def aside(outcome: Outcome, name: str) -> str:
    """What stands beside the size: where the change is, and why it is not the ratio of the figures."""
    return ", ".join(filter(None, [_place(outcome, name), _allowance(outcome, name)]))


def told(outcome: Outcome, name: str, basis: str = "") -> str:
    """The size of the change, with its aside."""
    change, text = size(outcome, name), aside(outcome, name)
    change += basis if change.endswith("slower") else ""
    return f"{change}{' ' if _place(outcome, name) else ', '}{text}" if change and text else change


def cell(outcome: Outcome, name: str) -> str:
    """Such as "184 ms (84% slower)". Empty where there is no figure."""
    metric = on_show(outcome, name)
    if metric is None or metric.value is None:
        return ""
    text, change = figure(name, metric.value, outcome.measurement.unit), told(outcome, name)
    return f"{text} ({change})" if change else text


def sentence(outcome: Outcome, name: str) -> str:
    """Such as "first token 84% slower (100 ms -> 184 ms)"."""
    row, measurement = METRICS[name], outcome.measurement
    # A third fewer tokens a second is 50% slower.
    each = f" per {(row.counts or measurement.unit).removesuffix('s')}" if row.unit == "rate" else ""
    return f"{title_in(measurement.kind, name)} {told(outcome, name, each)} ({values(outcome, name)})"


def values(outcome: Outcome, name: str) -> str:
    """Such as "100 ms -> 184 ms", or "60.0 -> 40.0 tokens/s, 33% fewer"."""
    metric = on_show(outcome, name)
    assert metric is not None
    before, now = (figure(name, value, outcome.measurement.unit) for value in (metric.baseline, metric.value))
    both = f"{before.partition(' ')[0] if METRICS[name].unit == 'rate' else before} -> {now}"
    return ", ".join(filter(None, [both, of_values(outcome, name)]))


def of_values(outcome: Outcome, name: str) -> str:
    """What a reader would work out from the old and the new value, where that is not the size of the change.

    It goes wherever both values stand beside a change: "33% fewer" beside "50% slower", or "16% more time before
    adjustment" beside a change from which the machine's noise was taken out.
    """
    metric = on_show(outcome, name)
    if metric is None or not (metric.value and metric.baseline):
        return ""
    step, raw = metric.value / metric.baseline - 1, shown_ratio(name, metric) - 1
    judged = raw if metric.change is None else metric.change
    is_opposite = raw * judged < 0 and "0%" not in (percent(abs(raw)), percent(abs(judged)))
    is_adjusted = is_opposite or _is_apart(1 + judged, 1 + raw)
    # "Slower" counts time and "faster" counts speed, so a value that falls by a third is a change of 50%.
    is_inverted = METRICS[name].comparatives[0] == "faster" and step < 0 and _is_apart(1 / (1 + step), 1 - step)
    if not (is_adjusted or is_inverted):
        return ""
    amount, direction = percent(abs(step)), _DOWN_AND_UP.get(METRICS[name].unit, ("less", "more"))[step > 0]
    return ("equal" if amount == "0%" else f"{amount} {direction}") + " before adjustment" * is_adjusted


def against_first(side: Outcome, name: str) -> str:
    """For a side of a `compare()`."""
    if not (ratio := side.ratios.get(name)):
        return ""
    is_sure = not ratio.interval[0] <= 1 <= ratio.interval[1] or METRICS[name].unit == "bytes"
    return relative(ratio.value, name) + ("" if is_sure else ", within noise")


def sides_note(sides: Sequence[Outcome]) -> str:
    """For the sides of a `compare()`, where a change against the first is not the ratio of the two values."""
    for side in sides:
        for name in (
            side.ratios.keys() & side.metrics.keys() & sides[0].metrics.keys() & metrics_in("comparison").keys()
        ):
            values = MetricVerdict(value=side.metrics[name].value, baseline=sides[0].metrics[name].value)
            if _is_apart(side.ratios[name].value, shown_ratio(name, values)):
                return _PAIRED_SIDES
    return ""


def on_show(outcome: Outcome, name: str) -> MetricVerdict | None:
    """Where some parts decide, their figures: the whole's median need not have moved."""
    metric, part = outcome.metrics.get(name), slower_part(outcome, name)
    return replace(metric, value=part.value, baseline=part.baseline) if metric and part else metric


def slower_part(outcome: Outcome, name: str) -> SlowerParts | None:
    """The prompts, exchanges or depths that decide a metric."""
    if name != _SPEED or outcome.curve is None or (depths := outcome.curve.worse) is None:
        return outcome.slower_prompts.get(name)
    inside = [
        (depth, new, old) for depth, new, old in outcome.curve.points if new and old and depths[0] <= depth <= depths[1]
    ]
    places, now, before = zip(*inside, strict=True)
    return SlowerParts(places, geometric_mean(now), geometric_mean(before))


def slower_prompts(outcome: Outcome) -> str | None:
    """The prompts behind the verdict, by number and length."""
    measurement, names = outcome.measurement, [n for n, m in outcome.metrics.items() if m.verdict == outcome.verdict]
    if outcome.verdict not in ("regressed", "inconclusive") or not measurement.prompts or not names:
        return None
    first = next(iter(moved(outcome) or [name for name in names if name in outcome.slower_prompts]), None)
    if first is None or not METRICS[first].of_trial:
        return None
    if first not in outcome.slower_prompts:
        return f"all {len(measurement.prompts)} alike"
    tokens, numbers = {trial.prompt: trial.prompt_tokens for trial in measurement.trials}, parts.numbers(measurement)

    def named(place: int) -> str:
        count, characters = tokens.get(place), measurement.prompts[place][1]
        return f"#{numbers[place]} ({counted(count, 'token') if count else counted(characters, 'character')})"

    return some(map(named, outcome.slower_prompts[first].places), _NAMED_PROMPTS)


def _place(outcome: Outcome, name: str) -> str:
    """Such as "before token 30" or "from depth 4,000". It is empty for a change of the whole generation."""
    if part := slower_part(outcome, name):
        compared = [depth for depth, new, old in outcome.curve.points if new and old] if outcome.curve else []
        return parts.where(outcome.measurement, part.places, max(compared, default=0))
    metric = outcome.metrics[name]
    return f"before token {metric.position}" if metric.position and metric.verdict != "pass" else ""


def _allowance(outcome: Outcome, name: str) -> str:
    metric = on_show(outcome, name)
    if metric is None or metric.change is None or not _is_apart(1 + metric.change, shown_ratio(name, metric)):
        return ""
    if outcome.reference and name in outcome.reference.carried:
        return "including earlier updates"
    if name in _OWN_RULES:
        return _OWN_RULES[name]
    if outcome.paired:
        return "from paired trials"
    if outcome.measurement.prompts or outcome.curve:
        return "adjusted {0} by {0}".format(parts.noun(outcome.measurement))
    knows_machine = outcome.measurement.machine or any(trial.probe_us for trial in outcome.measurement.trials)
    return f"adjusted for {'the machine' if knows_machine else 'noise'}"


def _is_apart(ratio: float, other: float) -> bool:
    return abs(ratio / other - 1) > _VISIBLE
