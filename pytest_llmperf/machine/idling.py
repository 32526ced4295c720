"""Whether this process, and those that it started, can wait for a sibling's turn without being in its way."""

import os
import time

from pytest_llmperf.machine import process_trees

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
    tree = process_trees.of(os.getpid())
    for _ in range(round(_LONGEST_SPIN_S / _LOOK_S)):
        before_s = process_trees.cpu_s(tree)
        time.sleep(_LOOK_S)
        if process_trees.cpu_s(tree) - before_s < _AT_REST * _LOOK_S:
            return False
    return True


def ports() -> tuple[int, ...]:
    return tuple(sorted(process_trees.ports(process_trees.of(os.getpid()))))
