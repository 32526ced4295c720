"""The rule on given processes: once, or through the loop that ships."""

from collections.abc import Iterable, Sequence
from itertools import tee

from pytest_llmperf.judge.answers import Found
from pytest_llmperf.judge.rule import compare
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import gates, resolve_tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement, Outcome
from pytest_llmperf.store.baseline_file import Baseline
from support.replay import Replay

DEFAULTS = resolve_tolerances()

Pair = tuple[Process, Process]


def measured(old: Sequence[Process], new: Sequence[Process], carried=None, **fields) -> tuple[Measurement, Measurement]:
    before = Baseline(id="test", processes=tuple(old), carried=carried or {}, **fields)
    return before, Measurement(id="test", processes=tuple(new), **fields)


def judge(old, new, tolerances=DEFAULTS, carried=None, *, paired=False, unchanged=False, **fields) -> Judgement:
    """Once. Other keywords go to both measurements."""
    before, after = measured(old, new, carried, **fields)
    return compare(Sides(before, after, paired, unchanged), gates(after, tolerances), Found())


def check(baseline, run: Sequence[Process], tolerances=DEFAULTS, *, unchanged=False, **fields) -> tuple[Outcome, int]:
    """Against a baseline with no old side. Also gives how many workers it took."""
    before, processes = measured(baseline, (), **fields)[0], iter(run)
    replay = Replay(Measurement(id="test", **{"kind": before.kind} | fields), tolerances, lambda _: next(processes))
    return replay.check(before, most=len(run), unchanged=unchanged).outcomes[0], len(replay.trials)


def both_sides(pairs: Iterable[Pair], tolerances=DEFAULTS, *, most=None, kind=None, **host) -> tuple[Outcome, int, int]:
    """Against a live old side. Also gives how many pairs it took, and the turns of the last one."""
    olds, news = tee(pairs)

    def draw(environment):
        return next(olds)[0] if environment.command == ["old"] else next(news)[1]

    replay = Replay(Measurement(id="test", kind=kind), tolerances, draw, **host)
    (outcome,) = replay.against(most=most).outcomes
    return outcome, len(outcome.measurement.processes), replay.trials[-1]
