"""What the summary table has no room for: curves, exchanges, stages, and the sides of a comparison."""

import math
from collections.abc import Iterator, Sequence

from pytest_llmperf.judge import load_curve
from pytest_llmperf.judge.outcomes import comparisons
from pytest_llmperf.records import parts
from pytest_llmperf.records.answers import DRIFT
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.metrics import METRICS, metrics_in
from pytest_llmperf.records.samples import Exchange
from pytest_llmperf.records.units import duration, figure, relative
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, curve, load, wording
from pytest_llmperf.report.lines import block, printable
from pytest_llmperf.report.table import Row, aligned, fitted

EXCHANGE_TITLES = ("first token", "decode", "prompt tokens", "reused")
_MOST_EXCHANGES = 12
# Each conversation has its own tag and its own replies, so its tokens vary a little.
_SAME_COUNT = 0.05
_OF_A_LEVEL = ("requests_per_second", "goodput_per_second", "ttft_p95_s", "latency_s", "latency_p95_s")


def lines(outcomes: Sequence[Outcome], width: int, *, verbose: bool = False) -> list[str]:
    """Each part starts with an empty line."""
    found = []
    for outcome in outcomes:
        name = label(outcome.key)
        if outcome.curve and (outcome.curve.points[1:] or any(curve.shape(outcome.curve))):
            found += ["", *block(f"speed over depth: {name}", curve.shape(outcome.curve)).splitlines()]
            found += curve.plot(outcome.curve, outcome.measurement.unit)
        if rows := list(exchanges(outcome)):
            found += ["", printable(f"conversation: {name}")]
            found += [line for line, _ in fitted(Row("exchange", list(EXCHANGE_TITLES)), rows, width)]
        if outcome.stages:
            found += ["", printable(f"stages: {name}"), *aligned(list(_stages(outcome)))]
    for levels in load_curve.curves(outcomes):
        found += ["", printable(f"under load: {load.title(levels)}"), *_levels(levels, width)]
        found += [f"  {text}"] if (text := load.within_slo(levels)) else []
    for sides in comparisons(outcomes):
        variant = sides[0].measurement.variant
        assert variant is not None
        heading = f"side by side: {label((sides[0].id, variant.comparison))}, against {variant.label}"
        found += ["", printable(heading), *_sides(sides, width, verbose)]
        found += [f"  {text}"] if (text := changes.sides_note(sides)) else []
    return found


def exchanges(outcome: Outcome) -> Iterator[Row]:
    """Of a long conversation, evenly spaced ones and the last."""
    now, numbers = parts.exchanges(outcome.measurement), parts.numbers(outcome.measurement)
    before = dict(enumerate(outcome.reference.exchanges if outcome.reference else ()))

    def cell(place: int, name: str) -> str:
        was, value = (getattr(each, name, None) for each in (before.get(place), now[place]))
        if value is None or name in METRICS:
            return "" if value is None else figure(name, value, outcome.measurement.unit)
        return f"{value:,}" if was is None or math.isclose(was, value, rel_tol=_SAME_COUNT) else f"{was:,} -> {value:,}"

    for place in reversed(range(len(now))[:: -math.ceil(len(now) / _MOST_EXCHANGES) or 1]):
        yield Row(numbers[place], [cell(place, name) for name in Exchange.__struct_fields__])


def _stages(outcome: Outcome) -> Iterator[tuple[str, ...]]:
    for name, stage in outcome.stages.items():
        change = f"({relative(stage.value / stage.baseline)})" if stage.value and stage.baseline else ""
        yield "", "gone" if stage.value is None else duration(stage.value * 1e6), change, printable(name)


def _levels(levels: Sequence[Outcome], width: int) -> list[str]:
    names = [name for name in _OF_A_LEVEL if any(_figure(each, name) for each in levels)]
    titles = Row("load", [METRICS[name].title + "/s" * (METRICS[name].unit == "rate") for name in names])
    rows = [
        Row(str(each.measurement.level), [_figure(each, name).removesuffix(" requests/s") for name in names])
        for each in levels
    ]
    return [line for line, _ in fitted(titles, rows, width)]


def _sides(sides: Sequence[Outcome], width: int, verbose: bool) -> list[str]:
    known = (name for name in metrics_in("comparison") if any(_figure(side, name) for side in sides))
    names = [name for name in known if METRICS[name].unit != "bytes"]

    def cell(side: Outcome, name: str) -> str:
        if name == DRIFT:
            return "" if side.drift_from_first is None else figure(name, side.drift_from_first)
        if not (ratio := side.ratios.get(name)):
            return _figure(side, name)
        interval = "; " + " to ".join(relative(end, name) for end in ratio.interval) if verbose else ""
        return f"{_figure(side, name)} ({changes.against_first(side, name)}{interval})"

    variants = [(variant, side) for side in sides if (variant := side.measurement.variant)]
    names += [DRIFT] * any(side.drift_from_first is not None for side in sides)
    rows = [Row(variant.label, [cell(side, name) for name in names]) for variant, side in variants]
    return [line for line, _ in fitted(Row("side", [wording.heading(name, sides) for name in names]), rows, width)]


def _figure(outcome: Outcome, name: str) -> str:
    metric = outcome.metrics.get(name)
    return "" if metric is None or metric.value is None else figure(name, metric.value, outcome.measurement.unit)
