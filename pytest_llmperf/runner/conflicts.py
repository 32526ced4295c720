"""A baseline that two branches have both recorded, and that a merge has left with conflict markers."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine.text_files import conflict_line, read_text, sides_of_conflict, write_atomically
from pytest_llmperf.records.answers import DRIFT
from pytest_llmperf.records.metrics import Tolerances
from pytest_llmperf.store import baseline_file, documents
from pytest_llmperf.store.baseline_file import Baseline


def resolve(paths: Iterable[Path], tolerances: Tolerances) -> Iterator[Baseline]:
    """Keeps the faster branch's baseline. A metric in which the other branch was faster carries that loss."""
    for path in paths:
        if conflict_line(text := read_text(path)):
            one, other = (
                documents.parse(path, each, Baseline, baseline_file.ADVICE) for each in sides_of_conflict(text)
            )
            _, merged = min(
                _held_to(one, other, tolerances), _held_to(other, one, tolerances), key=lambda each: each[0]
            )
            write_atomically(path, baseline_file.render(merged))
            yield merged


def _held_to(side: Baseline, other: Baseline, tolerances: Tolerances) -> tuple[float, Baseline]:
    """The sum of `side`'s changes against `other`, and `side` with its regressions as carried losses."""
    metrics = {name: each for name, each in judge(side, other, tolerances).metrics.items() if name != DRIFT}
    losses = {
        name: round(1 + each.change, 4) for name, each in metrics.items() if each.verdict == "regressed" and each.change
    }
    carried = side.carried | {name: max(loss, side.carried.get(name, 1.0)) for name, loss in losses.items()}
    return sum(each.change or 0 for each in metrics.values()), replace(side, carried=carried)
