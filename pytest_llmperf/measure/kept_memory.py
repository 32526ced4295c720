"""Memory that each call keeps. A cache grows too, but levels off, so growth is followed through further calls."""

import gc
from collections.abc import Callable

import psutil

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import heap, probe
from pytest_llmperf.records.metrics import METRICS

_NOTABLE_BYTES = METRICS["kept_bytes"].floor / 2
_CALLS_A_ROUND = 4
# A heap grows in bursts, while a leak shows in each of this many rounds.
_ROUNDS = 3
# Enough to fill an `lru_cache` of the default size twice over.
_MOST_ROUNDS, _MOST_S, _MOST_BYTES = 80, 10.0, 2**30


def held_bytes() -> int:
    return int(psutil.Process().memory_info().rss) - heap.free_bytes() + devices.allocated_bytes()


def is_notable(grown_bytes: int, calls: int) -> bool:
    return grown_bytes >= _NOTABLE_BYTES * calls


def bytes_a_call(call: Callable[[], object], held: Callable[[], int]) -> tuple[int, int]:
    """The bytes that each call keeps, and the number of calls that it took to find out."""
    started_s, levels, rates = probe.now(), [_after_collecting(held)], list[int]()
    while len(rates) < _MOST_ROUNDS and levels[-1] - levels[0] < _MOST_BYTES:
        for _ in range(_CALLS_A_ROUND):
            call()
        levels.append(_after_collecting(held))
        rates.append((levels[-1] - levels[-2]) // _CALLS_A_ROUND)
        if rates[-1] < _NOTABLE_BYTES:
            return 0, len(rates) * _CALLS_A_ROUND
        if len(rates) >= _ROUNDS and probe.now() - started_s > _MOST_S:
            break
    return min(rates[-_ROUNDS:]), len(rates) * _CALLS_A_ROUND


def _after_collecting(held: Callable[[], int]) -> int:
    gc.collect()
    return held()
