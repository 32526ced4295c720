"""How much memory is free, and how much a worker has needed."""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from pytest_llmperf.machine import kernel_files, nvml, process_trees
from pytest_llmperf.machine.kernel_files import number, read

HOST = "host"


def free() -> dict[str, int]:
    """The free bytes of the host, within a container's limit and without swap, and of each GPU by its UUID."""
    on_gpus = {gpu.uuid: nvml.free_bytes(gpu.uuid) for gpu in nvml.visible_gpus()}
    on_host = min(psutil.virtual_memory().available, *_under_limits(), 2**62)
    return {HOST: on_host} | {uuid: size for uuid, size in on_gpus.items() if size is not None}


def most_held_bytes() -> int:
    """The peak memory of this process and of those that it started. Loading a model can take more than holding it."""
    total = 0
    for process in process_trees.of(os.getpid()):
        with suppress(psutil.Error):
            peak_kib = number(r"VmHWM:\s*(\d+)", read(kernel_files.PROC / f"{process.pid}/status"))
            total += 1024 * peak_kib if peak_kib else process.memory_info().rss
    return total


def _under_limits() -> Iterator[int]:
    """A control group's use includes cached files, and the kernel drops the inactive ones first."""
    for folder in kernel_files.control_groups("memory"):
        used = number(r"(\d+)", read(folder / "memory.current") or read(folder / "memory.usage_in_bytes")) or 0
        stat = read(folder / "memory.stat")
        cached = number(r"total_inactive_file (\d+)", stat) or number(r"inactive_file (\d+)", stat) or 0
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if limit := number(r"(\d+)", read(folder / name)):
                yield max(0, limit - used + cached)
