"""Replays recordings of identical processes as an old and a new side. Run it to print the table in docs/figures.md."""

import random
from collections import Counter
from functools import cache
from itertools import count

from made_up_hosts import slowed
from msgspec.structs import replace
from replay_traces import Rates, read, table_row
from schedule import DEFAULTS, TURNS, in_turns, one_by_one

from pytest_llmperf.records.metrics import resolve_tolerances

CALM_GPU = "crews/h200-own-gpu"
# With the pairs of each round: 6 and 6 on a host of 16 cores, and 3 and 5 on one of two.
IN_TURNS = {
    CALM_GPU: (6, 6),
    "crews/h100-shared-gpu": (6, 6),
    "turns/h100-quiet": (3,),
    "turns/h100-cpu-bursts": (3,),
    "turns/h100-gpu-shared": (3,),
    "turns/cpu-idle": (3, 5),
    "turns/cpu-crowded": (3, 5),
}
APART = ("traces/h100-quiet", "traces/h200-bursts", "traces/cpu-drift")
SLOWDOWNS = {
    "decode +10%": {"decode": 1.1},
    "decode +15%": {"decode": 1.15},
    "decode +25%": {"decode": 1.25},
    "first token +15%": {"first": 1.15},
    "first token +100%": {"first": 2.0},
}


def replay(name: str, slowdown: str | dict | None = None, *, cases: int, tolerances=DEFAULTS, seed=1, **how) -> Rates:
    """Processes that took turns are paired at random, and drawn again only once all have been.

    Others are paired as they ran, from a random start.
    """
    factors = slowdown if isinstance(slowdown, dict) else SLOWDOWNS.get(slowdown, {})
    olds, news = read(name), _slowed(name, **factors)
    rng, verdicts, used = random.Random(seed), Counter(), 0
    how = {"rounds": IN_TURNS.get(name)} | how

    def crews():
        order, length = [], len(olds[0].trials)
        for size in how["rounds"]:
            start = rng.randrange(max(length - how.get("most_turns", TURNS[-1]), 0) + 1)
            for _ in range(size):
                order = order or rng.sample(range(len(olds)), len(olds))
                yield [replace(each, trials=each.trials[start:]) for each in (olds[order.pop()], news[order.pop()])]

    def as_they_ran():
        start = rng.randrange(len(olds))
        for pair in range(len(olds) // 2):
            new, old = [(start + 2 * pair + step) % len(olds) for step in (0, 1)][:: -1 if pair % 2 else 1]
            yield olds[old], news[new]

    for _ in range(cases):
        judgement, pairs, *_ = (
            in_turns(crews(), tolerances, **how) if how["rounds"] else one_by_one(as_they_ran(), tolerances)
        )
        verdicts[judgement.verdict] += 1
        used += pairs
    return Rates.of(verdicts, used)


def take_turns(old, new, start=0):
    """Of one pair, as many turns as the rule wants and the recording has."""
    turns = in_turns([[replace(each, trials=each.trials[start:]) for each in (old, new)]], rounds=(1,))[2]
    return [replace(each, trials=each.trials[start : start + turns]) for each in (old, new)]


def least_shown(name: str) -> int:
    """The slowdown of decoding, in percent, that is red 9 times in 10 at a tolerance of 1%."""
    how = {"cases": 100, "tolerances": resolve_tolerances("1%"), "most_turns": 4}
    return next(percent for percent in count() if replay(name, {"decode": 1 + percent / 100}, **how).regressed >= 0.9)


@cache
def _slowed(name, **factors):
    return [slowed(process, **factors) for process in read(name)]


if __name__ == "__main__":
    print("| Recording | Unchanged: red | inconclusive | pairs |", " | ".join(SLOWDOWNS), "|")
    print("|---" * (4 + len(SLOWDOWNS)) + "|")
    for name in (*IN_TURNS, *APART):
        same, slow = replay(name, cases=500), [replay(name, slowdown, cases=100) for slowdown in SLOWDOWNS]
        print(table_row(f"`{name}`{', whole processes' * (name in APART)}", same, slow), flush=True)
    print(f"At a tolerance of 1%, {CALM_GPU} shows {least_shown(CALM_GPU)}% nine times in ten.")
