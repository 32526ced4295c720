"""The cores that this process may use, by its affinity and its control groups' quotas."""

import math
import os
import re
from pathlib import Path

from pytest_llmperf.machine import kernel_files
from pytest_llmperf.machine.kernel_files import read


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    cores = len(affinity())
    quota = tightest_quota()
    return min(cores, math.ceil(quota[0])) if quota else cores


def affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def tightest_quota() -> tuple[float, Path] | None:
    """The least CPU quota in cores, and the control group that sets it."""
    quotas = []
    for folder in kernel_files.control_groups("cpu"):
        text = read(folder / "cpu.max") or f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"([1-9]\d*)\s+([1-9]\d*)\s*", text):
            quotas.append((int(match[1]) / int(match[2]), folder))
    return min(quotas, default=None)
