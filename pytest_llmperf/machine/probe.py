"""All that a trial reads: the clock, a fixed loop that shows the host's speed, and the scheduler's counters."""

import os
import threading
import time

import psutil

from pytest_llmperf.machine.kernel_files import cpu_pressure_us

# About 5 ms on a current server core. Baselines store the result, so the loop must never change.
_PROBE_STEPS = 100_000
_TASKS = "/proc/self/task"

now = time.perf_counter


def host_probe_us() -> int:
    """The time of a fixed pure-Python loop, which slows down as an engine's Python and kernel launches do."""
    start = time.perf_counter_ns()
    total = 0
    for step in range(_PROBE_STEPS):
        total += step * step % 7
    return max(1, (time.perf_counter_ns() - start) // 1000)


class _QueueClock:
    """Adds up run-queue waits. The kernel forgets a thread when it ends, so a plain sum could run backwards."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen_ns: dict[str, int] = {}
        self._total_ns = 0

    def read_us(self) -> int | None:
        with self._lock:
            waits_ns = _thread_waits_ns()
            if not waits_ns:
                return None
            self._total_ns += sum(max(0, wait - self._seen_ns.get(task, 0)) for task, wait in waits_ns.items())
            self._seen_ns = waits_ns
            return self._total_ns // 1000


_queue_clock = _QueueClock()


def cpu_counters() -> tuple[int, int | None]:
    """Microseconds that this process's threads have run, and have waited for a core (`None` except on Linux).

    Both only grow. Read them before and after a trial, off the clock, and keep the differences.
    """
    queued_us = _queue_clock.read_us()
    return time.process_time_ns() // 1000, queued_us


def machine_counters() -> tuple[int | None, int | None]:
    """The same for all programs together, to the nearest 10 ms. A sandbox such as gVisor counts neither."""
    times = psutil.cpu_times()
    return round((times.user + times.system + getattr(times, "nice", 0.0)) * 1e6) or None, cpu_pressure_us()


def _thread_waits_ns() -> dict[str, int]:
    try:
        tasks = os.listdir(_TASKS)  # noqa: PTH208 - pathlib triples the cost, and an engine can have hundreds of threads
    except OSError:
        return {}
    waits = {}
    for task in tasks:
        try:
            with open(f"{_TASKS}/{task}/schedstat", "rb", buffering=0) as file:  # noqa: PTH123
                waits[task] = int(file.read(128).split()[1])
        except (OSError, ValueError, IndexError):
            continue  # The thread has ended, or this kernel keeps no such count.
    return waits
