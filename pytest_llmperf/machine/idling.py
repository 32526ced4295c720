"""What this process, and those that it started, do while they have no work. They may be in a sibling's way."""

import os
import time
from collections.abc import Sequence

import psutil

from pytest_llmperf.machine import cpu_use, process_trees

# OpenMP's threads spin for up to 0.2 s after their last work.
_LONGEST_SPIN_S = 0.5
_AT_REST = 0.25
_GLANCE_S = 0.002
# The kernel counts other processes' time in ticks of 10 ms.
_LOOK_S = 0.1


def come_to_rest() -> None:
    """Returns once our own threads have stopped spinning, or have shown that they will not."""
    for _ in range(round(_LONGEST_SPIN_S / _GLANCE_S)):
        before_s = time.process_time()
        time.sleep(_GLANCE_S)
        if time.process_time() - before_s < _AT_REST * _GLANCE_S:
            return


def is_restless() -> bool:
    return idle_cores(process_trees.of(os.getpid())) >= _AT_REST


def idle_cores(tree: Sequence[psutil.Process]) -> float:
    """The cores that `tree` still uses once the spinning that follows its last work should have ended."""
    cores = 0.0
    for _ in range(round(_LONGEST_SPIN_S / _LOOK_S)):
        if (cores := cpu_use.cores_wanted(tree, _LOOK_S)) < _AT_REST:
            break
    return round(cores, 2)


def ports() -> tuple[int, ...]:
    return tuple(sorted(process_trees.ports(process_trees.of(os.getpid()))))
