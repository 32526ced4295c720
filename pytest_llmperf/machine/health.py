"""What else went on in the machine while a process measured."""

import os
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psutil

from pytest_llmperf.machine import kernel_files, nvml, process_trees
from pytest_llmperf.machine.cores import affinity, tightest_quota, usable_cores
from pytest_llmperf.machine.kernel_files import number, read
from pytest_llmperf.records.samples import Health

PARENT_OF_CREW = "_LLMPERF_PARENT"
# The kernel counts CPU time in ticks of 10 ms, so a shorter watch would report its rounding.
_SHORTEST_WATCH_S = 0.1
# A few pages come back from swap on any machine that has some.
_SWAPPING_BYTES_PER_S = 2**20


class HealthWatch:
    """Make one just before the timed trials, `sample()` after each, and `finish()` after the last."""

    def __init__(self, *, threads: int | None, on_gpu: bool) -> None:
        self._threads = threads
        self._gpus = [gpu.uuid for gpu in nvml.visible_gpus()] if on_gpu else []
        self._gpu_pids: dict[str, set[int]] = {}
        self._note_gpu_pids()
        self._gpus = self._own_gpus(family()) or self._gpus
        self._throttles: list[set[str]] = []
        self._tracer = _tracer()
        self._start = _read_counters()

    def sample(self) -> None:
        """Notes what no counter records: a tracer, the GPUs' other users, and throttling."""
        self._tracer = self._tracer or _tracer()
        self._note_gpu_pids()
        reasons = [each for each in map(nvml.throttle_reasons, self._gpus) if each is not None]
        if reasons:
            self._throttles.append(set().union(*reasons))

    def finish(self) -> Health:
        start, end = self._start, _read_counters()
        elapsed_s = end.clock_s - start.clock_s
        span_s = elapsed_s if elapsed_s >= _SHORTEST_WATCH_S else None
        swapped = _growth(start.swapped_bytes, end.swapped_bytes, elapsed_s)
        limits = [limit for limit in map(nvml.power_limit_w, self._gpus) if limit is not None]
        return Health(
            cores=usable_cores(),
            threads=self._threads,
            other_cores=_growth(start.others_s, end.others_s, span_s),
            stolen_cores=_growth(start.stolen_s, end.stolen_s, span_s),
            cpu_pressure=_growth(start.pressure_s, end.pressure_s, span_s),
            quota_stall=_growth(start.stalled_periods, end.stalled_periods, end.periods - start.periods),
            swapping=None if swapped is None else swapped > _SWAPPING_BYTES_PER_S,
            tracer=self._tracer,
            gpu_users=self._gpu_users(),
            gpu_throttle=self._lasting_throttles(),
            power_limit_w=min(limits, default=None),
        )

    def _note_gpu_pids(self) -> None:
        for uuid in self._gpus:
            self._gpu_pids.setdefault(uuid, set()).update(nvml.compute_pids(uuid) or ())

    def _own_gpus(self, ours: set[int]) -> list[str]:
        return [uuid for uuid in self._gpus if self._gpu_pids[uuid] & ours]

    def _gpu_users(self) -> int | None:
        """The number of other processes on our GPUs.

        `None` if the driver lists none of our ids. Its list is then another namespace's, where any entry could be ours.
        """
        ours = family() if self._gpus else set()
        own_gpus = self._own_gpus(ours)
        return len({pid for uuid in own_gpus for pid in self._gpu_pids[uuid]} - ours) if own_gpus else None

    def _lasting_throttles(self) -> tuple[str, ...] | None:
        """The reasons that held in half of the trials, since fewer cannot move a median."""
        if not self._throttles:
            return None
        counts = Counter(reason for reasons in self._throttles for reason in reasons)
        return tuple(sorted(reason for reason, count in counts.items() if 2 * count >= len(self._throttles)))


@dataclass(frozen=True)
class _Counters:
    """Running totals, of which only the growth means anything."""

    clock_s: float
    others_s: float | None
    stolen_s: float | None
    pressure_s: float | None
    periods: int
    stalled_periods: int | None
    swapped_bytes: int | None


def _read_counters() -> _Counters:
    quota = tightest_quota()
    quota_stat = read(quota[1] / "cpu.stat") if quota else ""
    pressure_us = kernel_files.cpu_pressure_us()
    swapped_pages = number(r"pswpin (\d+)", read(kernel_files.PROC / "vmstat"))
    others_s, stolen_s = _foreign_cpu_s()
    return _Counters(
        clock_s=time.monotonic(),
        others_s=others_s,
        stolen_s=stolen_s,
        pressure_s=None if pressure_us is None else pressure_us / 1e6,
        periods=number(r"nr_periods (\d+)", quota_stat) or 0,
        stalled_periods=number(r"nr_throttled (\d+)", quota_stat),
        swapped_bytes=None if swapped_pages is None else swapped_pages * os.sysconf("SC_PAGE_SIZE"),
    )


def _growth(start: float | None, end: float | None, per: float | None) -> float | None:
    return None if start is None or end is None or not per else round(max(0.0, (end - start) / per), 2)


def _foreign_cpu_s() -> tuple[float | None, float | None]:
    """The time on our cores that went to other programs, and to other virtual machines. Our relatives do not count."""
    try:
        own_s = process_trees.cpu_s(_relatives())
        cores = psutil.cpu_times(percpu=True)
    except (psutil.Error, OSError):
        return None, None
    # Some containers number their cores anew in /proc/stat, and then list only ours.
    allowed = affinity()
    ours = [cores[index] for index in allowed] if max(allowed) < len(cores) else cores
    busy_s = sum(core.user + core.system + getattr(core, "nice", 0.0) for core in ours)
    if not busy_s:
        return None, None  # A sandbox such as gVisor reports zeros.
    return busy_s - own_s, sum(core.steal for core in ours) if hasattr(ours[0], "steal") else None


def _relatives() -> list[psutil.Process]:
    """This process and all that it started. Its siblings too, which wait while it measures."""
    eldest = psutil.Process(int(os.environ.get(PARENT_OF_CREW, 0)) or None)
    return [eldest, *eldest.children(recursive=True)]


def family() -> set[int]:
    """The ids of our relatives, and of our ancestors, which wait for this process and so leave the GPU alone."""
    with suppress(psutil.Error, OSError):
        return {each.pid for each in (*psutil.Process().parents(), *_relatives())}
    return {os.getpid()}


def _tracer() -> str | None:
    """The package whose hook runs on every Python call, or a tool that is attached from outside."""
    for hook in (sys.gettrace(), sys.getprofile()):
        if hook is not None:
            return str(getattr(hook, "__module__", None) or type(hook).__module__).partition(".")[0]
    if monitoring := getattr(sys, "monitoring", None):
        for tool in (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID, monitoring.PROFILER_ID):
            if name := monitoring.get_tool(tool):
                return str(name)
    tracemalloc = sys.modules.get("tracemalloc") or sys.modules.get("_tracemalloc")
    if tracemalloc and tracemalloc.is_tracing():
        return "tracemalloc"
    return "ptrace" if number(r"TracerPid:\s*(\d+)", read(kernel_files.PROC / "self/status")) else None
