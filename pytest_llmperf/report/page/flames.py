"""Where the time went, old against new, as a flame graph of the difference."""

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_llmperf.records.phases import in_phase, phases_of
from pytest_llmperf.records.units import duration
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.records.work import Phase, Stacks, with_callees
from pytest_llmperf.report import changes

_Path = tuple[str, ...]


@dataclass(frozen=True)
class Box:
    """`left` and `width` are percentages, and so is `heat`: of the largest change in any function's own time."""

    name: str
    depth: int
    left: float
    width: float
    kind: str
    heat: float
    text: str


@dataclass(frozen=True)
class Flame:
    title: str
    boxes: list[Box]


def of(outcome: Outcome) -> Iterator[Flame]:
    """One for each phase in which a metric has moved."""
    old, new = outcome.reference.stacks if outcome.reference else (), outcome.measurement.work
    if not (old and new and new.stacks):
        return
    for phase in phases_of(changes.in_question(outcome)):
        if boxes := list(_boxes(_own_times(old, phase), _own_times(new.stacks, phase))):
            yield Flame(f"Where the time goes in {in_phase(outcome.measurement, phase).removeprefix('in ')}", boxes)


def _own_times(stacks: Stacks, phase: Phase) -> dict[_Path, float]:
    found, path = dict[_Path, float](), _Path()
    for depth, name, prefill, decode in stacks:
        path = (*path[:depth], name)
        found[path] = prefill if phase == "prefill" else decode
    return found


def _boxes(old: dict[_Path, float], new: dict[_Path, float]) -> Iterator[Box]:
    """Each function is as wide as on its slower side, so that one which is gone still shows."""
    gains = {path: new.get(path, 0) - old.get(path, 0) for path in sorted({*old, *new})}
    before, after = with_callees(old), with_callees(new)
    widths = with_callees({path: max(old.get(path, 0), new.get(path, 0)) for path in gains})
    hottest, edges = max(map(abs, gains.values())) or 1, {_Path(): 0.0}
    for path, gain in gains.items():
        edges[path] = left = edges[path[:-1]]
        edges[path[:-1]] += (width := 100 * widths[path] / (widths[()] or 1))
        own = f"{duration(abs(gain))} {'more' if gain > 0 else 'less'} in the function itself"
        then, now = (duration(each[path]) if each[path] else "negligible" for each in (before, after))
        text = f"{path[-1]}: {then} -> {now}, {own}"
        if width:
            yield Box(
                path[-1], len(path) - 1, left, width, "worse" if gain > 0 else "better", 100 * abs(gain) / hottest, text
            )
