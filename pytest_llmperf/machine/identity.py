"""Which hardware this is, for the key of a baseline."""

import importlib.util
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from pytest_llmperf.machine import gpu_worker, nvml
from pytest_llmperf.machine.cores import usable_cores
from pytest_llmperf.records.measurement import Machine


@cache
def identify(name: str | None) -> Machine:
    """GPUs come from NVML, so that a torch that has lost its CUDA support still meets the same baseline."""
    gpus = [(gpu.name, gpu.memory_bytes) for gpu in gpu_worker.job_gpus()] if nvml.available() else _gpus_by_torch()
    return Machine(
        cpu=_cpu(),
        cores=usable_cores(),
        gpu=" + ".join(sorted({gpu_name for gpu_name, _ in gpus})) or None,
        gpu_memory_gib=round(min(size for _, size in gpus) / 2**30) if gpus else None,
        gpu_count=len(gpus),
        name=name,
    )


def cpu_from_cpuinfo(text: str) -> str | None:
    """Cloud CPUs of different generations share a name, so the model number is part of it."""
    fields = dict(reversed(re.findall(r"^([^:\n]*\S)[ \t]*:[ \t]*(\S.*)$", text, re.MULTILINE)))
    if "CPU part" in fields:
        return f"Arm {fields.get('CPU implementer', '')} part {fields['CPU part']}"
    if "model name" not in fields:
        return None
    name = " ".join(re.sub(r"\((R|TM)\)|\bCPU\b|\bProcessor\b|@.*", " ", fields["model name"], flags=re.I).split())
    return f"{name} (family {fields.get('cpu family', '?')}, model {fields.get('model', '?')})"


def _cpu() -> str:
    try:
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        found = cpu_from_cpuinfo(Path("/proc/cpuinfo").read_text())
    except (OSError, subprocess.CalledProcessError):
        found = None
    return found or platform.processor() or platform.machine()


def _gpus_by_torch() -> list[tuple[str, int]]:
    """For AMD, and where NVML is not installed. An Apple GPU is named by its chip, which is the CPU."""
    has_driver = any(Path("/dev", node).exists() for node in ("kfd", "nvidiactl", "dxg"))
    if not has_driver or importlib.util.find_spec("torch") is None:
        return []
    import torch

    properties = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [(each.name, each.total_memory) for each in properties]
