"""The rows of two tables of work that account for a growth. No release or function is known by name here."""

import math
from dataclasses import dataclass

from pytest_llmperf.records.work import UNLISTED, Phase, Table, cost

# A row must account for this share of its table's growth.
_OF_THE_GROWTH = 0.15
# Counts repeat exactly, so this much is a change. One row's time needs far more.
_MORE_CALLS = 1.1
_DEARER = 1.3
# A row that gained about what a vanished one had is the same work under another name.
_RENAMED = 1.35
# A growth that the call counts confirm ranks above one that only times show.
_COUNTED_WEIGHT = 3


@dataclass(frozen=True)
class Growth:
    name: str
    amount: float
    old: tuple[float, float] | None
    """Calls and amount. `None` if the baseline does not list it."""
    new: tuple[float, float]
    is_new: bool
    """Surely absent from the baseline, and not merely too small to be listed."""

    @property
    def counted(self) -> bool:
        return self.old is None or self.new[0] > _MORE_CALLS * self.old[0]

    @property
    def weight(self) -> float:
        return self.amount * (_COUNTED_WEIGHT if self.counted else 1)


def grown(old: Table, new: Table, phase: Phase, *, least: float, host: float = 1.0) -> list[Growth]:
    """The weightiest first. Each grew by more than `least`, beyond the `host` times that everything slowed by."""
    if not old or not new:
        return []
    unlisted = cost(old[UNLISTED], phase)[1] if UNLISTED in old else 0.0
    rows = []
    for name in sorted(new.keys() - {UNLISTED}):
        before, after = cost(old[name], phase) if name in old else None, cost(new[name], phase)
        amount = after[1] - host * (before[1] if before else unlisted)
        absent = before[1] == 0 if before else UNLISTED not in old
        rows.append(Growth(name, amount, None if absent else before, after, is_new=absent))
    for _, loss in gone(old, new, phase):
        # How far each new row is from having taken this one's place.
        apart = {row: abs(math.log(row.amount / (host * loss))) for row in rows if not row.old and row.amount > 0}
        if apart and min(apart.values()) < math.log(_RENAMED):
            rows.remove(min(apart, key=apart.__getitem__))
    least = max(least, _OF_THE_GROWTH * sum(row.amount for row in rows if row.amount > 0))
    rows = [row for row in rows if row.amount > least and (row.old is None or _stands_out(row, row.old[1] * host))]
    return sorted(rows, key=lambda row: (-row.weight, row.name))


def gone(old: Table, new: Table, phase: Phase) -> list[tuple[str, float]]:
    """Rows that the run does not list although it would at their old size, the largest first."""
    unlisted = cost(new[UNLISTED], phase)[1] if UNLISTED in new else 0.0
    rows = [(name, cost(row, phase)[1]) for name, row in old.items() if name not in new and name != UNLISTED]
    return sorted((row for row in rows if row[1] > 2 * unlisted), key=lambda row: -row[1])


def _stands_out(row: Growth, expected: float) -> bool:
    return row.counted or row.new[1] > _DEARER * expected
