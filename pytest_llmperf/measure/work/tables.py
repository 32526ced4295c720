"""Adding up costs by name, and cutting the result down to what a baseline can hold."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_llmperf.records.work import UNLISTED, Row, Table

_LONGEST_NAME = 90
# What a row takes in a file besides its name.
_ROW_BYTES = 36


class TableBuilder:
    def __init__(self, decoded_tokens: int) -> None:
        self._per_token = 1 / max(decoded_tokens, 1)
        self._rows: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 4)

    def add(self, name: str, phase: int, amount: float, calls: float = 1) -> None:
        """`phase` is 0 for prefill and 1 for decoding."""
        row, weight = self._rows[name[:_LONGEST_NAME]], self._per_token if phase else 1
        row[2 * phase] += calls * weight
        row[2 * phase + 1] += amount * weight

    def table(self) -> Table:
        return {name: _row(values) for name, values in self._rows.items()}


def sums(table: Table) -> Row:
    return _rounded([sum(row[column] for row in table.values()) for column in range(4)])


def least(tables: Sequence[Table]) -> Table:
    """Of several passes, each figure at its smallest: noise and first calls only add."""
    names = [name for name in tables[0] if all(name in table for table in tables)]
    return {name: _row(map(min, zip(*(table[name] for table in tables), strict=True))) for name in names}


def shortened(table: Table, most_bytes: int) -> Table:
    """The rows with the largest share of either phase, by name, and a bound on the rest."""
    total = sums(table)

    def share(name: str) -> float:
        return max(table[name][1] / (total[1] or 1), table[name][3] / (total[3] or 1))

    kept, room = {}, most_bytes
    for name in sorted(table, key=share, reverse=True):
        room -= len(name.encode(errors="replace")) + _ROW_BYTES
        if room < 0:
            rest = [row for other, row in table.items() if other not in kept]
            kept[UNLISTED] = _row(map(max, zip(*rest, strict=True)))
            break
        kept[name] = table[name]
    return {name: _rounded(kept[name]) for name in sorted(kept)}


def _rounded(values: Iterable[float]) -> Row:
    return _row(round(value) if value >= 10 or value == round(value) else round(value, 1) for value in values)


def _row(values: Iterable[float]) -> Row:
    prefill_calls, prefill, decode_calls, decode = values
    return prefill_calls, prefill, decode_calls, decode
