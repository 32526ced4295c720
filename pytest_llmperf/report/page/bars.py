"""Bars: a change before and after, the stages of a pipeline, and the sides of a `compare()`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_llmperf.judge import outcomes as judged
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.metrics import metrics_in
from pytest_llmperf.records.units import duration, relative
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording

_TONES = {"regressed": "worse", "improved": "better"}
_NOT_IN_TURNS = "The sides ran one after the other, so a drifting machine may favour one."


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
    note: str
    charts: dict[str, list[Bar]]


def before_and_after(outcome: Outcome, metric: str) -> list[Bar]:
    figures = changes.on_show(outcome, metric)
    assert figures is not None
    sides = (("before", wording.old_side(outcome), figures.baseline), ("after", "now", figures.value))
    return [Bar(kind, name, size or 0, wording.amount(outcome, metric, size)) for kind, name, size in sides]


def stages(outcome: Outcome) -> Iterator[Bar]:
    for name, stage in outcome.stages.items():
        if stage.baseline is not None:
            yield Bar("before", name, stage.baseline, duration(stage.baseline * 1e6))
        text = "gone" if stage.value is None else duration(stage.value * 1e6)
        note = relative(stage.value / stage.baseline) if stage.value and stage.baseline else ""
        yield Bar("after", name if stage.baseline is None else "", stage.value or 0, text, note)


def levels(outcomes: Iterable[Outcome], metric: str) -> Iterator[Bar]:
    """An old and a new bar for each level of load."""
    for outcome in outcomes:
        if (figures := outcome.metrics.get(metric)) and figures.value is not None:
            name, kind = str(outcome.measurement.level), _TONES.get(figures.verdict or "", "after")
            if figures.baseline is not None:
                yield Bar("before", name, figures.baseline, wording.amount(outcome, metric, figures.baseline))
            text, note = wording.amount(outcome, metric, figures.value), changes.told(outcome, metric)
            note += f" ({own})" if (own := changes.of_values(outcome, metric)) else ""
            yield Bar(kind, name if figures.baseline is None else "", figures.value, text, note)


def comparisons(outcomes: Iterable[Outcome]) -> Iterator[RaceCharts]:
    """Sides keep the order in which they were measured, since the others are against the first."""
    for sides in judged.comparisons(outcomes):
        variants = [side.measurement.variant for side in sides if side.measurement.variant]
        charts = {metric: bars for metric in metrics_in("comparison") if (bars := list(_sides(sides, metric)))}
        note = changes.sides_note(sides) if all(variant.in_turns for variant in variants) else _NOT_IN_TURNS
        yield RaceCharts(label((sides[0].id, variants[0].comparison)), sides[0], note, charts)


def _sides(sides: Sequence[Outcome], metric: str) -> Iterator[Bar]:
    for side in sides:
        figures, variant, ratio = side.metrics.get(metric), side.measurement.variant, side.ratios.get(metric)
        if variant is None or figures is None or figures.value is None:
            continue
        kind = "first" if side is sides[0] else "even"
        if ratio:
            low, high = ratio.interval
            kind = "worse" if low > 1 else "better" if high < 1 else "even"
        note = changes.against_first(side, metric)
        yield Bar(kind, variant.label, figures.value, wording.amount(side, metric, figures.value), note)
