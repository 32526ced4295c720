"""The CPU time of this process and of all that it started, and their wait for a core. Read it off the clock."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from pytest_llmperf.machine import kernel_files, process_trees
from pytest_llmperf.machine.cores import affinity

# A thread's wait for a core counts up to this many times its CPU time. One that waits longer mostly sleeps, and queues
# each time it wakes up.
_MOST_WAIT = 4


@dataclass(frozen=True)
class Reading:
    """Running totals, of which only the growth means anything."""

    cpu_ns: int
    """Includes threads that have ended, and children that were waited for."""
    threads: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each living thread, the nanoseconds that it has run and has waited for a core. Only Linux reports them."""
    pressure_us: int | None = None
    runnable: float = 0.0
    """How many tasks of the whole machine want a core, now or of late."""


class Use(NamedTuple):
    """The fields of the same names in a `Trial`."""

    cpu_us: int
    queued_us: int | None
    inferred_us: int | None


def read(server: Iterable[int] = ()) -> Reading:
    """`server` has the ids of further processes that work for this one."""
    waiting, own = {os.getpid(), *server}, os.getpid()
    if not (kernel_files.PROC / f"{own}/task/{own}/children").exists():
        others = {each for pid in waiting for each in process_trees.of(pid) if each.pid != own}
        threads = {name: times for each in (own, *(each.pid for each in others)) for name, times in _threads(each)}
        return _reading(round(process_trees.cpu_s(list(others)) * 1e9), threads)
    seen, threads, cpu_ns = set[int](), {}, 0
    while waiting:
        seen.add(pid := waiting.pop())
        for name, times in _threads(pid):
            threads[name] = times
            waiting |= set(map(int, _words(f"{pid}/task/{name}/children"))) - seen
        cpu_ns += _exact_cpu_ns(pid) if pid != own else 0
    return _reading(cpu_ns, threads)


def between(before: Reading, after: Reading, whole_us: int) -> Use:
    """The CPU time and the wait for a core between two readings, for a trial that took `whole_us`."""
    cpu_us = max(0, after.cpu_ns - before.cpu_ns) // 1000
    if not after.threads:
        return Use(cpu_us, None, None)
    ran_us, waited_us = (
        sum(max(0, now[part] - before.threads.get(name, (0, 0))[part]) for name, now in after.threads.items()) // 1000
        for part in (0, 1)
    )
    # The kernel forgets the wait of a task that has ended. It lies in the time that nothing else accounts for, and so
    # does sleep. But a task waits only while others run, which each get about as much of the core as it does.
    runnable = max(before.runnable, after.runnable, 2)
    bounds = [whole_us - cpu_us - waited_us, (cpu_us - ran_us) * (runnable - 1)]
    if before.pressure_us is not None and after.pressure_us is not None:
        # The pressure is a mean over the cores that are in use.
        bounds.append((after.pressure_us - before.pressure_us) * min(runnable, os.cpu_count() or 1) - waited_us)
    elif runnable <= len(affinity()):
        bounds.append(0)
    inferred_us = max(0, round(min(bounds)))
    return Use(cpu_us, waited_us + inferred_us, inferred_us)


def cores_wanted(tree: Sequence[psutil.Process], seconds: float) -> float:
    """The cores that `tree` uses or waits for over the next `seconds`. Its use alone would drop on a busy machine."""

    def times() -> dict[str, tuple[int, int]]:
        found = {name: each for process in tree for name, each in _threads(process.pid)}
        return found or {"all": (round(process_trees.cpu_s(tree) * 1e9), 0)}

    before, start_ns = times(), time.monotonic_ns()
    time.sleep(seconds)
    both = ((before.get(name, (0, 0)), now) for name, now in times().items())
    grown = [(now[0] - then[0], now[1] - then[1]) for then, now in both]
    return sum(ran + min(waited, _MOST_WAIT * ran) for ran, waited in grown) / (time.monotonic_ns() - start_ns)


def thread_queued_s() -> float:
    """How long the calling thread has waited for a core. A running total."""
    counts = _words("thread-self/schedstat")
    return int(counts[1]) / 1e9 if counts else 0.0


def _reading(of_others_ns: int, threads: dict[str, tuple[int, int]]) -> Reading:
    load = _words("loadavg")
    runnable = max(float(load[0]), float(load[3].partition(b"/")[0])) if load else 0.0
    return Reading(
        of_others_ns + _reaped_ns() + time.process_time_ns(), threads, kernel_files.cpu_pressure_us(), runnable
    )


def _reaped_ns() -> int:
    if os.name != "posix":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return round((usage.ru_utime + usage.ru_stime) * 1e9)


def _threads(pid: int) -> Iterable[tuple[str, tuple[int, int]]]:
    with suppress(OSError):
        for name in os.listdir(f"{kernel_files.PROC}/{pid}/task"):  # noqa: PTH208 - see _words
            if counts := _words(f"{pid}/task/{name}/schedstat"):
                yield name, (int(counts[0]), int(counts[1]))


def _exact_cpu_ns(pid: int) -> int:
    """A process's CPU time. Only the part that its children used is rounded to ticks of 10 ms."""
    with suppress(OSError, psutil.Error):
        times = psutil.Process(pid).cpu_times()
        # The id that clock_getcpuclockid(3) gives on Linux. Python does not wrap that function.
        return time.clock_gettime_ns(~pid << 3 | 2) + round((times.children_user + times.children_system) * 1e9)
    return 0


def _words(name: str) -> list[bytes]:
    """The words of a file in /proc, if it exists. pathlib would triple the cost, for each of hundreds of threads."""
    try:
        with open(f"{kernel_files.PROC}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read().split()
    except OSError:
        return []
