"""Choosing and synchronizing torch's devices. A callable may not use torch, so it is never imported for one."""

import asyncio
import gc
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pytest_llmperf.machine import nvml
from pytest_llmperf.records.errors import InvalidMeasurementError, UnavailableError

# One thread is enough, since a stream's work ends in the order it was queued. Each further thread that waits for a GPU
# would keep a core busy.
_WAITING_THREAD = ThreadPoolExecutor(1, "llmperf-device")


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
    return _in_use("cuda")


def allocated_bytes() -> int:
    return sum(sys.modules["torch"].cuda.memory_allocated(index) for index in cuda_in_use())


def synchronize() -> None:
    """Wait until every device in use is idle."""
    for module, index in _gpus_in_use():
        module.synchronize(index)
    if mps := _mps_in_use():
        mps.synchronize()


def stream_waiter() -> Callable[[], None] | None:
    """A function that waits for the work queued by the calling thread, or `None` if no device is in use."""
    if not (gpus := _gpus_in_use()):
        mps = _mps_in_use()
        return mps.synchronize if mps else None

    def wait() -> None:
        for module, index in gpus:
            module.current_stream(index).synchronize()

    return wait


def async_stream_waiter() -> Callable[[], Awaitable[None]]:
    """As `stream_waiter`, but other tasks run meanwhile. Work that they queue during the wait is not waited for."""
    gpus = _gpus_in_use()
    wait_in_place = None if gpus else stream_waiter()  # An Apple GPU has no streams to mark.

    async def wait() -> None:
        if wait_in_place:
            wait_in_place()
        streams = (module.current_stream(index) for module, index in gpus)
        for event in [stream.record_event() for stream in streams if not stream.query()]:
            await asyncio.wrap_future(_WAITING_THREAD.submit(event.synchronize))

    return wait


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


def _gpus_in_use() -> list[tuple[Any, int]]:
    """Each GPU's index, with the module of torch that drives it."""
    return [(getattr(sys.modules["torch"], kind), index) for kind in ("cuda", "xpu") for index in _in_use(kind)]


def _in_use(kind: str) -> list[int]:
    """The devices on which this process has worked. Touching any other would create a context there."""
    module = getattr(sys.modules.get("torch"), kind, None)
    if module is None or not module.is_initialized():
        return []
    current = module.current_device()
    return [index for index in range(module.device_count()) if index == current or module.memory_reserved(index)]


def _mps_in_use() -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return torch.mps
    return None
