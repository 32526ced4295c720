"""The parts of a measurement that look slower than the rest: some prompts or exchanges, a depth range, or late calls.

Judging each part by itself would multiply the false alarms. So only the few sets of parts that stand out are judged,
and each must also exceed what picking the worst of so many adds by chance.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pytest_llmperf.judge.costs import Costs, Integers, medians
from pytest_llmperf.judge.gate import Gate
from pytest_llmperf.judge.readings import Floats
from pytest_llmperf.judge.sides import Sides

Kind = Literal["prompts", "depths", "late"]

# Sets are searched for at these distances beyond the gate, so that a large, mild one cannot hide a small, steep one.
_LEVELS = (0.0, 0.1, 0.4)
# A set is judged if it stands out from the rest by this share of what chance could give.
_WORTH_JUDGING = 0.75
_LAST_QUARTER = 3
# The median distance between two normal draws, in standard deviations; and a median's standard error over a mean's.
_MEDIAN_STEP, _OF_A_MEDIAN = 0.954, 1.25


@dataclass(frozen=True)
class Part:
    kind: Kind
    members: tuple[int, ...]
    """The prompts or the depths, in rising order."""
    costs: Costs
    luck: float
    """What picking it as the worst of many may have added to its change."""
    stands_out: bool
    """It is slower than the other parts by more than `luck`."""


def suspicious(name: str, table: Costs, sides: Sides, tolerance: float) -> Iterator[Part]:
    """The sets of parts that are worth judging, the clearest first."""
    if len(table.levels) > 1:
        yield from _among("depths" if sides.new.is_sweep else "prompts", name, table, sides, tolerance)
    if (is_late := table.quarter == _LAST_QUARTER)[table.is_new].any():
        halves = replace(table, part=is_late.astype(np.int64), levels=dict.fromkeys((0, 1), table.level))
        # An old side with few trials has no late ones, so all of its trials are used.
        rows = is_late | (~table.is_new & (not is_late[~table.is_new].any()))
        yield from (replace(part, costs=table.only(rows)) for part in _among("late", name, halves, sides, tolerance))


def _among(kind: Kind, name: str, table: Costs, sides: Sides, tolerance: float) -> list[Part]:
    means = [each.costs for each in table.readings if each.is_mean]
    jitter, steadiest = min((_jitter(table, each), place) for place, each in enumerate(means))
    costs = means[steadiest]
    old, by_part = ~table.is_new, medians(table.part[table.is_new], costs[table.is_new])
    before = medians(table.part[old], costs[old]) if old.any() else {0: 0.0}
    members = np.array(list(by_part))
    changes = np.array([cost - before.get(part, next(iter(before.values()))) for part, cost in by_part.items()])
    changes += math.log(sides.carried(name))
    levels = np.array([table.levels[part] for part in by_part])
    gates = np.array([Gate.around(name, math.exp(level), tolerance).worse for level in levels])
    found = []
    for chosen, choices in _candidates(kind, changes - gates, levels):
        rest, rows = np.delete(changes, chosen), np.isin(table.part, members[chosen])
        error = _OF_A_MEDIAN * jitter * math.sqrt(sum(1 / max(1, (rows & side).sum()) for side in table.sides()))
        luck = error * math.sqrt(2 * choices)
        excess = changes[chosen].mean() - max(gates[chosen].mean(), rest.mean()) if rest.size else 0.0
        if excess > _WORTH_JUDGING * luck:
            its_levels = {part: table.levels[part] for part in sorted(members[chosen].tolist())}
            its_costs = replace(table.only(rows), levels=its_levels, jitter=jitter, knows_jitter=True)
            # The widest depth range says where a slowdown starts.
            plainness = chosen.size if kind == "depths" else excess * math.sqrt(chosen.size)
            found.append((plainness, Part(kind, tuple(its_levels), its_costs, luck, excess > luck)))
    return [part for _, part in sorted(found, key=lambda each: (-each[0], each[1].luck))]


def _candidates(kind: Kind, excess: Floats, levels: Floats) -> Iterator[tuple[Integers, float]]:
    """Sets of parts, as indexes. Each comes with the logarithm of the number of sets that it was picked from."""
    count = len(excess)
    of_ranges = math.log(count * (count + 1) / 2)
    if kind == "late":
        yield np.array([count - 1]), math.log(10)
        return
    order = np.argsort(levels) if kind == "prompts" else np.arange(count)
    for level in _LEVELS:
        sums = np.concatenate([[0.0], np.cumsum(excess[order] - level)])
        stop = int((sums - np.minimum.accumulate(sums)).argmax())
        if stop:
            yield order[int(sums[:stop].argmin()) : stop], of_ranges
        if kind == "prompts" and (worst := np.flatnonzero(excess > level)).size:
            yield worst, math.log(math.comb(count, worst.size))


def _jitter(table: Costs, costs: Floats) -> float:
    """The standard deviation of a trial, from the differences within a part, or else between neighbouring parts."""
    order = np.lexsort((table.part, table.is_new))
    steps, is_same_side = np.abs(np.diff(costs[order])), np.diff(table.is_new[order]) == 0
    is_same_part = is_same_side & (np.diff(table.part[order]) == 0)
    steps = steps[is_same_part if is_same_part.any() else is_same_side & table.is_new[order][1:]]
    return float(np.median(steps)) / _MEDIAN_STEP if steps.size > 2 else table.jitter
