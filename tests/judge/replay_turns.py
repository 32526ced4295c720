"""Replays recordings of identical processes as an old and a new side. Run it to print the table in docs/figures.md."""

import random
from collections import Counter
from functools import cache
from itertools import chain, count, cycle, islice

from made_up_hosts import slowed
from msgspec.structs import replace
from replay_traces import Rates, read, table_row
from schedule import DEFAULTS

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import resolve_tolerances
from support.replay import Replay

MOST_TURNS, MOST_PAIRS = 40, 8
CALM_GPU = "crews/h200-own-gpu"
# With the cores of each host, which set the size of a crew.
IN_TURNS = {
    CALM_GPU: 16,
    "crews/h100-shared-gpu": 16,
    "turns/h100-quiet": 16,
    "turns/h100-cpu-bursts": 16,
    "turns/h100-gpu-shared": 16,
    "turns/cpu-idle": 2,
    "turns/cpu-crowded": 2,
}
APART = ("traces/h100-quiet", "traces/h200-bursts", "traces/cpu-drift")
SLOWDOWNS = {
    "decode +10%": {"decode": 1.1},
    "decode +15%": {"decode": 1.15},
    "decode +25%": {"decode": 1.25},
    "first token +15%": {"first": 1.15},
    "first token +100%": {"first": 2.0},
}


def replay(name: str, slowdown: str | dict | None = None, *, cases: int, tolerances=DEFAULTS, plain=False) -> Rates:
    """Processes that took turns are drawn at random, and again only once all have been. Others come as they ran.

    A `plain` check records a baseline from them first, and runs the old side only if the stored times leave doubt.
    """
    factors = slowdown if isinstance(slowdown, dict) else SLOWDOWNS.get(slowdown, {})
    recorded = {"old": read(name), "new": _slowed(name, **factors)}
    rng, verdicts, used, size = random.Random(1), Counter(), 0, len(recorded["old"])

    def host(side=None):
        return Replay(
            Measurement(id="test"),
            tolerances,
            lambda environment: _from(recorded[side or environment.command[0]][next(order)], start),
            cores=IN_TURNS.get(name, 2),
            exclusive=name in APART,
        )

    for _ in range(cases):
        if name in APART:
            order, start = islice(cycle(range(size)), rng.randrange(size), None), 0
        else:
            order = chain.from_iterable(rng.sample(range(size), size) for _ in count())
            start = rng.randrange(max(len(recorded["old"][0].trials) - MOST_TURNS, 0) + 1)
        # A short recording has few processes, and those that come again would only seem to add evidence.
        ended = host().plain_check(host("old").record()) if plain else host().against(most=min(size // 2, MOST_PAIRS))
        verdicts[ended.outcomes[0].verdict] += 1
        used += ended.outcomes[0].paired.pairs if ended.outcomes[0].paired else 0
    return Rates.of(verdicts, used)


def least_shown(name: str) -> int:
    """The slowdown of decoding, in percent, that a plain check at a tolerance of 1% fails 9 times in 10."""
    how = {"cases": 100, "tolerances": resolve_tolerances("1%"), "plain": True}
    return next(percent for percent in count() if replay(name, {"decode": 1 + percent / 100}, **how).regressed >= 0.9)


def _from(process, start):
    return replace(process, trials=process.trials[start:])


@cache
def _slowed(name, **factors):
    return [slowed(process, **factors) for process in read(name)]


if __name__ == "__main__":
    print("| Recording | Unchanged: red | inconclusive | pairs |", " | ".join(SLOWDOWNS), "|")
    print("|---" * (4 + len(SLOWDOWNS)) + "|")
    for name in (*IN_TURNS, *APART):
        same, slow = replay(name, cases=500), [replay(name, slowdown, cases=100) for slowdown in SLOWDOWNS]
        print(table_row(f"`{name}`{', whole processes' * (name in APART)}", same, slow), flush=True)
    for name in (name for name in IN_TURNS if len(read(name)) >= 12):
        same, *slow = (replay(name, each, cases=100 if each else 500, plain=True) for each in (None, *SLOWDOWNS))
        print(table_row(f"`{name}`, a plain check", same, slow), flush=True)
    print(f"At a tolerance of 1%, {CALM_GPU} shows {least_shown(CALM_GPU)}% nine times in ten.")
