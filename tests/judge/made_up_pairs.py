"""Pairs of processes whose noise is known, and the loop that asks for more of them."""

from collections.abc import Iterable

import numpy as np
from made_up_hosts import DEFAULTS

from pytest_llmperf.judge import paired
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.verdicts import Judgement

MOST_PAIRS = 8


def made_up(seed=0, *, between=0.013, jitter=0.02, turns=6, in_turns=True, first=1.0, decode=1.0, **fields):
    """Pairs without end. Each process has its own level for the first token, and for the two of 20 ms that follow.

    `between` and `jitter` are standard deviations of logarithms, for a process and for a trial. The new side is slowed
    by `first` and `decode`. Sides `in_turns` share a host whose speed varies by 30% from turn to turn.
    """
    normal = np.random.default_rng(seed).normal

    def process(host, factors):
        waits = 20_000 * np.exp(host + normal(0, between, 2) + normal(0, jitter, (turns, 2))) * factors
        trials = (
            Trial(turn=turn if in_turns else None, waits_us=(5 * round(one), round(two), round(two)))
            for turn, (one, two) in enumerate(waits.tolist())
        )
        return Process(trials=tuple(trials), **fields)

    while True:
        host = normal(0, 0.3 * in_turns, (turns, 1))
        yield process(host, (1, 1)), process(host, (first, decode))


def sides(pairs: Iterable[tuple[Process, Process]], **fields) -> list[Measurement]:
    return [Measurement(id="test", processes=side, **fields) for side in zip(*pairs, strict=True)]


def in_pairs(pairs: Iterable[tuple[Process, Process]], tolerances=DEFAULTS, **keywords) -> tuple[Judgement, int]:
    """One more pair while the last verdict is a suspect. Also gives how many it took."""
    taken = []
    for pair in pairs:
        taken.append(pair)
        judgement = paired.judge(*sides(taken), tolerances, **keywords)
        if not judgement.suspect or len(taken) == MOST_PAIRS:
            break
    return judgement, len(taken)
