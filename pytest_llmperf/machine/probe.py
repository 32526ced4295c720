"""The clock, and a fixed loop that shows the host's speed."""

import time

# About 5 ms on a current server core. Baselines store the result, so the loop must never change.
_PROBE_STEPS = 100_000

now = time.perf_counter


def host_probe_us() -> int:
    """The time of a fixed pure-Python loop, which slows down as an engine's Python and kernel launches do."""
    start = time.perf_counter_ns()
    total = 0
    for step in range(_PROBE_STEPS):
        total += step * step % 7
    return max(1, (time.perf_counter_ns() - start) // 1000)
