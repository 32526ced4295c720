"""The pairs in two files of timings that took turns."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process


def pair_up(
    old: Measurement, old_names: Sequence[str], new: Measurement, new_names: Sequence[str]
) -> tuple[Measurement, Measurement] | None:
    """Both sides with only what has a partner, process beside process. `None` if nothing has one.

    Where one side has more workers, several of them stand as one process beside a worker of the other.
    """
    before, after = dict(zip(old_names, old.processes, strict=False)), dict(zip(new_names, new.processes, strict=False))
    pairs = [
        (_joined(olds, turns), _joined(news, turns))
        for olds, news in _partners(before, after)
        if (turns := _turns(*olds) & _turns(*news))
    ]
    if not pairs:
        return None
    sides = [replace(side, processes=its) for side, its in zip((old, new), zip(*pairs, strict=True), strict=True)]
    lone_old, lone_new = len(old.trials) - len(sides[0].trials), len(new.trials) - len(sides[1].trials)
    note = f"Left out, since the other side lacks their process or turn: {lone_old} old and {lone_new} new generations."
    return sides[0], replace(sides[1], notes=(note,) if lone_old or lone_new else ())


def _partners(old: dict[str, Process], new: dict[str, Process]) -> Iterator[tuple[list[Process], list[Process]]]:
    """Workers of the same name are a pair. The rest are matched by their turns, unless most names match."""
    if len(old) > len(new):
        yield from ((olds, news) for news, olds in _partners(new, old))
        return
    groups = {name: [new[name]] if name in new else [] for name in sorted(old)}
    is_of_pairs = len(old) == len(new) and 2 * len(old.keys() & new.keys()) > len(old)
    turns = {name: _turns(process) for name, process in old.items()}
    for spare in () if is_of_pairs else sorted(new.keys() - old.keys()):
        its = _turns(new[spare])
        if met := [name for name in groups if not its.isdisjoint(turns[name])]:
            groups[min(met, key=lambda name: len(groups[name]))].append(new[spare])
    yield from (([old[name]], partners) for name, partners in groups.items())


def _turns(*processes: Process) -> set[int | None]:
    return {trial.turn for process in processes for trial in process.trials}


def _joined(processes: Sequence[Process], turns: set[int | None]) -> Process:
    trials = (trial for process in processes for trial in process.trials if trial.turn in turns)
    return replace(processes[0], trials=tuple(sorted(trials, key=lambda trial: trial.turn or 0)))
