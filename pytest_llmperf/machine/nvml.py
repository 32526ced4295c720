"""NVIDIA GPUs as the driver sees them, with no CUDA context. Whatever NVML cannot tell is `None`."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

# Bits of nvmlClocksEventReasons. Idle and clock settings are no fault.
_THROTTLE_BITS = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
# Some WSL drivers return a name that is not UTF-8.
_NO_ANSWER = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError)
# Under an older driver, CUDA offers the first MIG slice in place of all other devices.
_MANY_SLICES_DRIVER = 570


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG slice of one."""

    uuid: str
    name: str
    memory_bytes: int


@cache
def available() -> bool:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, OSError):
        return False
    return True


def driver_version() -> str | None:
    return _ask("nvmlSystemGetDriverVersion") or None


def visible_gpus(setting: str | None = None) -> list[Gpu]:
    """The GPUs that CUDA would offer this process, in the order of `CUDA_VISIBLE_DEVICES` or of `setting`.

    An index counts in NVML's order, which is CUDA's too unless the machine mixes GPU models.
    """
    handles = (_ask("nvmlDeviceGetHandleByIndex", index) for index in range(_ask("nvmlDeviceGetCount") or 0))
    # NVML also counts the GPUs that this process may not open, and CUDA gives those no index.
    boards = [handle for handle in handles if handle is not None]
    setting = setting or os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = boards if setting is None else _select(setting, boards)
    devices = [each for handle in chosen for each in _one_for_each_instance(_slices(handle)) or [handle]]
    if int((driver_version() or "0").partition(".")[0]) < _MANY_SLICES_DRIVER:
        devices = [each for each in devices if (_uuid(each) or "").startswith("MIG-")][:1] or devices
    return [gpu for gpu in map(_describe, devices) if gpu]


def compute_pids(uuid: str) -> set[int] | None:
    """The processes that compute on a GPU. Inside a container these can be the host's ids, or missing."""
    processes = _ask("nvmlDeviceGetComputeRunningProcesses", _handle(uuid))
    return None if processes is None else {process.pid for process in processes}


def free_bytes(uuid: str) -> int | None:
    memory = _ask("nvmlDeviceGetMemoryInfo", _handle(uuid))
    return None if memory is None else int(memory.free)


def throttle_reasons(uuid: str) -> set[str] | None:
    """Why the clock is held down at this moment."""
    bits = _ask("nvmlDeviceGetCurrentClocksEventReasons", _board(uuid))
    return None if bits is None else {reason for bit, reason in _THROTTLE_BITS.items() if bits & bit}


def power_limit_w(uuid: str) -> int | None:
    milliwatts = _ask("nvmlDeviceGetEnforcedPowerLimit", _board(uuid))
    return None if milliwatts is None else round(int(milliwatts) / 1000)


def used_millijoules(uuid: str) -> int | None:
    """The energy used since the driver was loaded. A MIG slice has no counter of its own."""
    return _ask("nvmlDeviceGetTotalEnergyConsumption", None if uuid.startswith("MIG-") else _handle(uuid)) or None


def _select(setting: str, boards: list[Any]) -> list[Any]:
    """As CUDA reads the variable: an entry that names no device ends the list, and a repeat empties it."""
    chosen: dict[str | None, Any] = {}
    for entry in setting.split(","):
        handle = _find(entry.strip(), boards)
        if handle is None:
            break
        if _uuid(handle) in chosen:
            return []
        chosen[_uuid(handle)] = handle
    return list(chosen.values())


def _find(entry: str, boards: list[Any]) -> Any:
    if entry.isdecimal():
        return dict(enumerate(boards)).get(int(entry[:9]))
    if entry.startswith("MIG-GPU-"):
        return _handle(entry)  # MIG-GPU-<board>/<instance>/<part>, from before slices had a UUID.
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    devices = boards if entry.startswith("GPU-") else [each for board in boards for each in _slices(board)]
    matches = [handle for handle in devices if (_uuid(handle) or "").startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _slices(board: Any) -> list[Any]:
    mode = _ask("nvmlDeviceGetMigMode", board)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    places = range(_ask("nvmlDeviceGetMaxMigDeviceCount", board) or 0)
    handles = [_ask("nvmlDeviceGetMigDeviceHandleByIndex", board, place) for place in places]
    return [handle for handle in handles if handle is not None]


def _one_for_each_instance(slices: list[Any]) -> list[Any]:
    """A GPU instance can be split further, and CUDA then offers its first part."""
    first: dict[object, Any] = {}
    for each in slices:
        instance = _ask("nvmlDeviceGetGpuInstanceId", each)
        first.setdefault(_uuid(each) if instance is None else instance, each)
    return list(first.values())


def _describe(handle: Any) -> Gpu | None:
    uuid, name = _uuid(handle), _ask("nvmlDeviceGetName", handle)
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    # A GPU that shares the host's memory reports none of its own.
    return Gpu(uuid, name, 0 if memory is None else int(memory.total)) if uuid and name else None


def _uuid(handle: Any) -> str | None:
    return _ask("nvmlDeviceGetUUID", handle) or None


def _handle(uuid: str) -> Any:
    return _ask("nvmlDeviceGetHandleByUUID", uuid.encode())


def _board(uuid: str) -> Any:
    """Clocks and power belong to the board, and not to a slice."""
    handle = _handle(uuid)
    return _ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle) if uuid.startswith("MIG-") else handle


def _ask(function: str, *arguments: Any) -> Any:
    """NVML's answer, or `None` if the driver, the device or our permissions do not allow one."""
    if not available() or any(argument is None for argument in arguments):
        return None
    try:
        return getattr(pynvml, function)(*arguments)
    except _NO_ANSWER:
        return None
