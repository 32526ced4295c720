"""The pairs in two files of timings: generations with the same test, process and turn."""

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process


def pair_up(
    old: Measurement, old_names: Sequence[str], new: Measurement, new_names: Sequence[str]
) -> tuple[Measurement, Measurement] | None:
    """Both sides with only what has a partner, process beside process. `None` if nothing has one."""
    before, after = dict(zip(old_names, old.processes, strict=False)), dict(zip(new_names, new.processes, strict=False))
    pairs = [
        (_only(before[name], turns), _only(after[name], turns))
        for name in sorted(before.keys() & after.keys())
        if (turns := _turns(before[name]) & _turns(after[name]))
    ]
    if not pairs:
        return None
    olds, news = zip(*pairs, strict=True)
    paired = sum(len(process.trials) for process in news)
    lone_old, lone_new = (sum(len(process.trials) for process in side.processes) - paired for side in (old, new))
    note = f"Left out, since the other side lacks their process or turn: {lone_old} old and {lone_new} new generations."
    return replace(old, processes=olds), replace(new, processes=news, notes=(note,) if lone_old or lone_new else ())


def _turns(process: Process) -> set[int | None]:
    return {trial.turn for trial in process.trials}


def _only(process: Process, turns: set[int | None]) -> Process:
    return replace(process, trials=tuple(trial for trial in process.trials if trial.turn in turns))
