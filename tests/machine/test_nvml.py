"""NVML through a stand-in for the driver, and through a real one where there is a GPU."""

import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from pytest_llmperf.machine import nvml

GIB = 2**30


def device(uuid, *, slices=(), **answers):
    memory = SimpleNamespace(total=80 * GIB)
    return {"UUID": uuid, "Name": "H100", "MemoryInfo": memory, "slices": slices, **answers}


@pytest.fixture
def driver(monkeypatch):
    """Installs devices: dicts of answers by the end of the function's name. A missing one is not supported."""

    def answer(key):
        def function(handle):
            found = handle.get(key, pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
            if isinstance(found, Exception):
                raise found
            return found

        return function

    def install(*boards):
        by_uuid = {each["UUID"]: each for board in boards for each in (board, *board["slices"])}
        functions = {
            "Count": lambda: len(boards),
            "HandleByIndex": lambda index: (
                answer("denial")(boards[index]) if "denial" in boards[index] else boards[index]
            ),
            "HandleByUUID": lambda uuid: answer(uuid.decode())(by_uuid),
            "MigMode": lambda board: [int(bool(board["slices"]))] * 2,
            "MaxMigDeviceCount": lambda _: 7,
            "MigDeviceHandleByIndex": lambda board, place: answer(place)(dict(enumerate(board["slices"]))),
            "DeviceHandleFromMigDeviceHandle": lambda part: next(each for each in boards if part in each["slices"]),
        }
        for key in ("UUID", "Name", "MemoryInfo", "ComputeRunningProcesses", "EnforcedPowerLimit", "GpuInstanceId"):
            functions[key] = answer(key)
        functions["CurrentClocksEventReasons"] = answer("CurrentClocksEventReasons")
        for key, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{key}", function)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvml.available.cache_clear()
    yield install
    nvml.available.cache_clear()


def visible():
    return [gpu.uuid for gpu in nvml.visible_gpus()]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("2, 0", ["GPU-c3", "GPU-ab1"]),
        ("GPU-c", ["GPU-c3"]),
        ("GPU-ab2,0", ["GPU-ab2", "GPU-ab1"]),
        ("0,-1,1", ["GPU-ab1"]),
        ("1,7,0", ["GPU-ab2"]),
        *((setting, []) for setting in ("", "-1", "none", "GPU-ab", "0,0", "9" * 5000)),
    ],
    ids=lambda each: str(each)[:20],
)
def test_cuda_visible_devices(driver, monkeypatch, setting, expected):
    driver(device("GPU-ab1"), device("GPU-ab2"), device("GPU-c3"))
    assert len(visible()) == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert visible() == expected


def test_a_gpu_that_we_may_not_open_has_no_index(driver, monkeypatch):
    driver(device("GPU-a", denial=pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)), device("GPU-b"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert visible() == ["GPU-b"]


@pytest.mark.parametrize(("version", "expected"), [("565.57", ["MIG-1"]), ("570.86.10", ["MIG-1", "MIG-2", "GPU-b"])])
def test_mig_slices_stand_for_their_board(driver, monkeypatch, version, expected):
    slices = [device(f"MIG-{number}", GpuInstanceId=instance) for number, instance in ((1, 1), (2, 2), (3, 2))]
    driver(device("GPU-a", slices=slices, EnforcedPowerLimit=700_000), device("GPU-b"))
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: version)
    assert visible() == expected
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2")
    assert (visible(), nvml.power_limit_w("MIG-2")) == (["MIG-2"], 700)


def test_readings(driver):
    processes = [SimpleNamespace(pid=41), SimpleNamespace(pid=42)]
    driver(device("GPU-a", Name="H200", ComputeRunningProcesses=processes, CurrentClocksEventReasons=0x45))
    assert nvml.visible_gpus() == [nvml.Gpu("GPU-a", "H200", 80 * GIB)]
    assert nvml.compute_pids("GPU-a") == {41, 42}
    assert nvml.throttle_reasons("GPU-a") == {"heat", "power cap"}


@pytest.mark.parametrize("uuid", ["GPU-a", "GPU-gone"])
def test_what_the_driver_cannot_tell_is_unknown(driver, uuid):
    error = pynvml.NVMLLibraryMismatchError
    driver(device("GPU-a", ComputeRunningProcesses=error(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)))
    assert (nvml.compute_pids(uuid), nvml.throttle_reasons(uuid), nvml.power_limit_w(uuid)) == (None, None, None)


def test_no_driver(driver, monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    driver(device("GPU-a"))
    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert (nvml.available(), visible(), nvml.driver_version(), nvml.compute_pids("GPU-a")) == (False, [], None, None)


@pytest.mark.gpu
def test_the_real_driver_agrees_with_torch():
    torch = pytest.importorskip("torch")
    gpus, properties = nvml.visible_gpus(), torch.cuda.get_device_properties(0)
    assert len(gpus) == torch.cuda.device_count()
    assert gpus[0].uuid.endswith(str(properties.uuid))
    assert gpus[0].memory_bytes == pytest.approx(properties.total_memory, rel=0.05)
    assert nvml.power_limit_w(gpus[0].uuid) > 0
    assert nvml.driver_version()[0].isdigit()


@pytest.mark.gpu
def test_looking_at_the_gpus_starts_no_cuda():
    code = (
        "import ctypes, sys; from pytest_llmperf.machine import nvml; assert nvml.visible_gpus();"
        "has_context = ctypes.CDLL('libcuda.so.1').cuCtxGetDevice(ctypes.byref(ctypes.c_int())) == 0;"
        "print('torch' in sys.modules, has_context)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
