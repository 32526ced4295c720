"""Bars: a change before and after, the stages of a pipeline, and the sides of a `compare()`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.metrics import METRICS, metrics_in
from pytest_llmperf.records.units import duration
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.runner import judging


@dataclass(frozen=True)
class Bar:
    kind: str
    label: str
    size: float
    text: str
    note: str = ""


@dataclass(frozen=True)
class RaceCharts:
    title: str
    first: Outcome
    in_turns: bool
    charts: dict[str, list[Bar]]


def before_and_after(outcome: Outcome, metric: str) -> list[Bar]:
    figures = changes.on_show(outcome, metric)
    assert figures is not None
    sides = (("before", "baseline", figures.baseline), ("after", "now", figures.value))
    return [Bar(kind, name, size or 0, wording.amount(outcome, metric, size)) for kind, name, size in sides]


def stages(outcome: Outcome) -> Iterator[Bar]:
    for name, stage in outcome.stages.items():
        if stage.baseline is not None:
            yield Bar("before", name, stage.baseline, duration(stage.baseline * 1e6))
        text = "gone" if stage.value is None else duration(stage.value * 1e6)
        note = wording.relative("latency_s", stage.value / stage.baseline) if stage.value and stage.baseline else ""
        yield Bar("after", name if stage.baseline is None else "", stage.value or 0, text, note)


def races(outcomes: Iterable[Outcome]) -> Iterator[RaceCharts]:
    """Sides keep the order in which they were measured, since the others are against the first."""
    for sides in judging.races(outcomes):
        entrants = [side.measurement.entrant for side in sides if side.measurement.entrant]
        charts = {metric: bars for metric in metrics_in("race") if (bars := list(_sides(sides, metric)))}
        in_turns = all(entrant.in_turns for entrant in entrants)
        yield RaceCharts(label((sides[0].id, entrants[0].race)), sides[0], in_turns, charts)


def _sides(sides: Sequence[Outcome], metric: str) -> Iterator[Bar]:
    for side in sides:
        figures, entrant, ratio = side.metrics.get(metric), side.measurement.entrant, side.ratios.get(metric)
        if entrant is None or figures is None or figures.value is None:
            continue
        kind, note = "first" if side is sides[0] else "even", ""
        if ratio:
            low, high = ratio.interval
            kind = "worse" if low > 1 else "better" if high < 1 else "even"
            sure = kind != "even" or METRICS[metric].unit == "bytes"
            note = wording.relative(metric, ratio.value) + ("" if sure else ", within noise")
        yield Bar(kind, entrant.label, figures.value, wording.amount(side, metric, figures.value), note)
