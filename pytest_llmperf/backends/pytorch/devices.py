"""Choosing and synchronizing torch's devices. A callable may not use torch, so it is never imported for one."""

import gc
import sys
from collections.abc import Callable
from typing import Any

from pytest_llmperf.machine import nvml
from pytest_llmperf.records.errors import InvalidMeasurementError, UnavailableError


def choose(asked: str | None) -> str:
    """The device to load on: the one asked for, else the GPU if torch has one."""
    import torch

    if asked is None:
        return "cuda:0" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if asked == "mps" and not torch.backends.mps.is_available():
        raise UnavailableError("device='mps' needs an Apple GPU. Leave out device= to use what this machine has.")
    if not asked.startswith("cuda"):
        return asked
    index = int(asked.partition(":")[2] or 0)
    if torch.cuda.is_available() and index < torch.cuda.device_count():
        return f"cuda:{index}"
    require_gpu(asked)
    raise InvalidMeasurementError(
        "cpu_fallback",
        f"The GPU was asked for and this machine has one, but torch {torch.__version__} cannot use it. "
        "Install a CUDA build that suits the driver: https://pytorch.org/get-started/locally/",
    )


def require_gpu(asked: str) -> None:
    """Skip unless the driver, or a torch that is already imported, knows this CUDA device."""
    index = int(asked.partition(":")[2] or 0)
    torch = sys.modules.get("torch")
    if index >= len(nvml.visible_gpus()) and (torch is None or index >= torch.cuda.device_count()):
        raise UnavailableError(
            f"device={asked!r} needs a GPU, and there is no such device. Install the NVIDIA driver and a CUDA build "
            "of the engine, check CUDA_VISIBLE_DEVICES, or leave out device= to use what this machine has."
        )


def cuda_in_use() -> list[int]:
    """The devices on which this process has worked. Touching any other would create a context there."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    current = torch.cuda.current_device()
    return [
        index for index in range(torch.cuda.device_count()) if index == current or torch.cuda.memory_reserved(index)
    ]


def allocated_bytes() -> int:
    return sum(sys.modules["torch"].cuda.memory_allocated(index) for index in cuda_in_use())


def synchronize() -> None:
    """Wait until every device in use is idle."""
    for index in cuda_in_use():
        sys.modules["torch"].cuda.synchronize(index)
    if mps := _mps_in_use():
        mps.synchronize()


def stream_waiter() -> Callable[[], None] | None:
    """A function that waits for the work queued by the calling thread, or `None` if no device is in use."""
    if cuda_in_use():
        current_stream = sys.modules["torch"].cuda.current_stream
        return lambda: current_stream().synchronize()
    mps = _mps_in_use()
    return mps.synchronize if mps else None


def broken() -> bool:
    """After a fault in a kernel, every later CUDA call in the process fails."""
    try:
        synchronize()
    except RuntimeError:
        return True
    return False


def release() -> None:
    """Hand the memory of dropped tensors back to the driver."""
    gc.collect()
    if cuda_in_use():
        sys.modules["torch"].cuda.empty_cache()
    if mps := _mps_in_use():
        mps.empty_cache()


def _mps_in_use() -> Any:
    torch = sys.modules.get("torch")
    in_use = torch is not None and torch.backends.mps.is_available() and torch.mps.current_allocated_memory()
    return torch.mps if torch is not None and in_use else None
