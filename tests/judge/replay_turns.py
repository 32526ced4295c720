"""Replays recordings of identical processes through the paired rule. Run it to print the table in docs/figures.md."""

import random
from collections import Counter
from itertools import count

from made_up_hosts import DEFAULTS, slowed
from made_up_pairs import in_pairs
from msgspec.structs import replace
from replay_traces import Rates, read, table_row

from pytest_llmperf.judge.paired import MOST_TURNS, wants_more_turns
from pytest_llmperf.records.metrics import resolve_tolerances

IN_TURNS = ("h100-quiet", "h100-cpu-bursts", "h100-gpu-shared", "cpu-idle", "cpu-crowded")
APART = ("h100-quiet", "h200-bursts", "cpu-drift")
SLOWDOWNS = {
    "decode +10%": {"decode": 1.1},
    "decode +15%": {"decode": 1.15},
    "decode +25%": {"decode": 1.25},
    "first token +15%": {"first": 1.15},
    "first token +100%": {"first": 2.0},
}


def take_turns(old, new, start=0):
    """As many turns as the rule wants, and the recording has."""
    for stop in range(start + 1, len(old.trials) + 1):
        pair = [replace(side, trials=side.trials[start:stop]) for side in (old, new)]
        if not wants_more_turns(*pair, DEFAULTS):
            break
    return pair


def replay(name: str, slowdown: str | dict | None = None, *, cases: int, in_turns: bool = True, **keywords) -> Rates:
    """Processes `in_turns` are paired at random. Others are paired as they ran, from a random start."""
    olds = read(f"turns/{name}" if in_turns else f"traces/{name}")
    factors = slowdown if isinstance(slowdown, dict) else SLOWDOWNS.get(slowdown, {})
    news = [slowed(process, **factors) for process in olds]
    rng, verdicts, used = random.Random(1), Counter(), 0

    def pairs():
        order = rng.sample(range(len(olds)), len(olds))
        if not in_turns:
            order = [(order[0] + step) % len(olds) for step in range(len(olds))]
        for both in zip(order[::2], order[1::2], strict=False):
            old, new = rng.sample(both, 2)
            start = rng.randrange(max(len(olds[old].trials) - MOST_TURNS, 0) + 1)
            yield take_turns(olds[old], news[new], start) if in_turns else (olds[old], news[new])

    for _ in range(cases):
        judgement, taken = in_pairs(pairs(), **keywords)
        verdicts[judgement.verdict] += 1
        used += taken
    return Rates.of(verdicts, used)


def least_shown(name: str) -> int:
    """The slowdown of decoding, in percent, that is red 9 times in 10 at a tolerance of 1%."""
    rates = (
        replay(name, {"decode": 1 + each / 100}, cases=100, tolerances=resolve_tolerances("1%")) for each in count()
    )
    return next(percent for percent, found in enumerate(rates) if found.regressed >= 0.9)


if __name__ == "__main__":
    print("| Recording | Unchanged: red | inconclusive | pairs |", " | ".join(SLOWDOWNS), "|")
    print("|---" * (4 + len(SLOWDOWNS)) + "|")
    for name, in_turns in (*((name, True) for name in IN_TURNS), *((name, False) for name in APART)):
        same = replay(name, cases=500, in_turns=in_turns)
        slow = [replay(name, slowdown, cases=100, in_turns=in_turns) for slowdown in SLOWDOWNS]
        print(table_row(f"`turns/{name}`" if in_turns else f"`traces/{name}`, whole processes", same, slow), flush=True)
    print(f"At a tolerance of 1%, h100-quiet shows {least_shown('h100-quiet')}% nine times in ten.")
