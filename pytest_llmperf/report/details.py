"""What the summary table has no room for: curves over depth and load, stages, and the sides of a comparison."""

from collections.abc import Iterator, Sequence

from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.metrics import METRICS, metrics_in
from pytest_llmperf.records.units import duration, figure, percent
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import curve, load, wording
from pytest_llmperf.report.explanation import block, printable
from pytest_llmperf.report.table import aligned
from pytest_llmperf.runner.judging import races
from pytest_llmperf.verdict import load_curve

_OF_A_LEVEL = ("requests_per_second", "goodput_per_second", "ttft_p95_s", "latency_s", "latency_p95_s")


def lines(outcomes: Sequence[Outcome]) -> list[str]:
    """Each part starts with an empty line."""
    found = []
    for outcome in outcomes:
        name = label(outcome.key)
        if outcome.curve:
            found += ["", *block(f"speed over depth: {name}", curve.shape(outcome.curve)).splitlines()]
            found += curve.plot(outcome.curve, outcome.measurement.unit)
        if outcome.stages:
            found += ["", printable(f"stages: {name}"), *_indented(list(_stages(outcome)))]
    for levels in load_curve.curves(outcomes):
        found += ["", printable(f"under load: {load.title(levels)}"), *_indented(list(_levels(levels)))]
        found += [f"  {text}"] if (text := load.within_slo(levels)) else []
    for sides in races(outcomes):
        entrant = sides[0].measurement.entrant
        assert entrant is not None
        heading = f"side by side: {label((sides[0].id, entrant.race))}"
        found += ["", printable(heading), *_indented(list(_sides(sides)))]
        found.append(printable(f"  In brackets: the speed against {entrant.label}, and its 95% interval."))
    return found


def _stages(outcome: Outcome) -> Iterator[tuple[str, ...]]:
    for name, stage in outcome.stages.items():
        change = f"({percent(stage.value / stage.baseline - 1)})" if stage.value and stage.baseline else ""
        yield "gone" if stage.value is None else duration(stage.value * 1e6), change, printable(name)


def _levels(levels: Sequence[Outcome]) -> Iterator[tuple[str, ...]]:
    names = [
        name
        for name in _OF_A_LEVEL
        if any(getattr(each.metrics.get(name), "value", None) is not None for each in levels)
    ]
    yield *(METRICS[name].title for name in names), "load"
    for level in levels:
        yield *(_cell(level, name) for name in names), str(level.measurement.level)


def _sides(sides: Sequence[Outcome]) -> Iterator[tuple[str, ...]]:
    known = (name for name in metrics_in("race") if any(name in side.metrics for side in sides))
    timings = {name: wording.heading(name, sides) for name in known if METRICS[name].unit != "bytes"}
    yield *timings.values(), "side"
    for side in sides:
        entrant = side.measurement.entrant
        yield *(_cell(side, name) for name in timings), printable(entrant.label if entrant else "")


def _cell(outcome: Outcome, name: str) -> str:
    metric, ratio = outcome.metrics.get(name), outcome.ratios.get(name)
    if metric is None or metric.value is None:
        return "-"
    text = figure(name, metric.value, outcome.measurement.unit)
    if ratio is None:
        return text
    return f"{text} ({1 / ratio.value:.2f}x, {1 / ratio.interval[1]:.2f} to {1 / ratio.interval[0]:.2f})"


def _indented(rows: Sequence[tuple[str, ...]]) -> list[str]:
    return [f"  {line}" for line in aligned(rows, words=0)]
