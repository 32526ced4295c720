"""How fast the memory that holds a model can be read."""

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import numpy as np

# Several times the largest caches.
_BYTES = 256 * 2**20
_REPEATS = 4


@cache
def bytes_per_s(place: str, threads: int) -> float | None:
    """`place` is "cpu" or "cuda:N". `None` for any other, and where there is no room to measure."""
    try:
        if place == "cpu":
            return _on_cpu(threads)
        return _on_cuda(int(place.partition(":")[2])) if place.startswith("cuda:") else None
    except (OSError, MemoryError):
        return None


def _on_cpu(threads: int) -> float:
    parts = np.array_split(np.ones(_BYTES // 8, np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return _BYTES / _quickest_s(lambda: list(pool.map(np.bitwise_or.reduce, parts)))


def _on_cuda(index: int) -> float:
    """Through the driver itself, since an engine such as llama.cpp comes without torch."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise OSError(f"{name} gave CUDA error {status}")

    device, context, buffer = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    with ExitStack() as undo:
        call("cuInit", 0)
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(driver.cuCtxPopCurrent_v2, ctypes.byref(ctypes.c_void_p()))
        call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(2 * _BYTES))
        undo.callback(driver.cuMemFree_v2, buffer)

        def copy() -> None:
            for _ in range(_REPEATS):
                call("cuMemcpyDtoD_v2", ctypes.c_uint64(buffer.value + _BYTES), buffer, ctypes.c_size_t(_BYTES))
            call("cuCtxSynchronize")

        # A copy reads and writes each byte.
        return 2 * _BYTES * _REPEATS / _quickest_s(copy)


def _quickest_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
