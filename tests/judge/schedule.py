"""The loop that every replay and simulation goes through: who is measured, for how long, and when the rule is asked."""

from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from pytest_llmperf.judge.decide import decide
from pytest_llmperf.judge.estimate import wants_more_turns
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import gates, resolve_tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement
from pytest_llmperf.store.baseline_file import Baseline

DEFAULTS = resolve_tolerances()
TURNS = (2, 3, 4, 6, 9, 14, 20, 30, 40)
FEWEST_TRIALS, MOST_PAIRS = 8, 8

Pair = tuple[Process, Process]


def measured(old: Sequence[Process], new: Sequence[Process], carried=None, **fields) -> tuple[Measurement, Measurement]:
    before = Baseline(id="test", processes=tuple(old), carried=carried or {}, **fields)
    return before, Measurement(id="test", processes=tuple(new), **fields)


def judge(old, new, tolerances=DEFAULTS, carried=None, *, paired=False, unchanged=False, **fields) -> Judgement:
    """One look. Other keywords go to both measurements."""
    before, after = measured(old, new, carried, **fields)
    return decide(Sides(before, after, paired, unchanged), gates(after, tolerances))


def check(baseline, run: Sequence[Process], tolerances=DEFAULTS, **keywords) -> tuple[Judgement, int]:
    """Against a baseline with no old side: one worker, and for a suspect two more. Also gives how many."""
    for workers, trials in ((1, 10), (1, 15), (3, 15)):
        taken = [each if each.trials[0].depth is not None else _first(each, trials) for each in run[:workers]]
        judgement = judge(baseline, taken, tolerances, **keywords)
        if not judgement.suspect:
            break
    return judgement, len(taken)


def in_turns(
    pairs: Iterable[Pair], tolerances=DEFAULTS, *, rounds=(3, 5), fewest_turns=2, most_turns=40, **keywords
) -> tuple[Judgement, int, int]:
    """A crew of so many pairs in each round. Also gives the pairs that it took, and the last round's turns."""
    pairs, done = iter(pairs), []
    for size in rounds:
        if not (crew := list(islice(pairs, size))):
            break
        most = min(most_turns, *(len(each.trials) for pair in crew for each in pair))
        looks = [each for each in TURNS if fewest_turns <= each < most and (len(done) + size) * each >= FEWEST_TRIALS]
        for turns in (*looks, most):
            sides = [*zip(*done, *([_first(each, turns) for each in pair] for pair in crew), strict=True)]
            judgement = judge(*sides, tolerances, paired=True, **keywords)
            if not (judgement.suspect and wants_more_turns(*measured(*sides), tolerances)):
                break
        done = list(zip(*sides, strict=True))
        if not judgement.suspect:
            break
    return judgement, len(done), turns


def one_by_one(pairs: Iterable[Pair], tolerances=DEFAULTS, **keywords) -> tuple[Judgement, int]:
    """Whole processes, with a look after every second pair. Also gives how many pairs."""
    pairs = list(islice(pairs, MOST_PAIRS))
    for count in range(2, len(pairs) + 1, 2):
        judgement = judge(*zip(*pairs[:count], strict=True), tolerances, paired=True, **keywords)
        if not judgement.suspect:
            break
    return judgement, count


def _first(process: Process, trials: int) -> Process:
    return replace(process, trials=process.trials[:trials])
