"""Simulated GPUs, and a backend named "simulated" that runs on them. A sample project loads this as a plugin.

GPUS lists their names. Each load and each generation is logged with the GPUs that its process saw. With MEET=N, no
load ends until N processes are loading, which shows that they work at once. SIBLINGS multiplies the waits in a
process that sees fewer GPUs than there are. With TOKEN_S, a token takes that much real time.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml

from pytest_llmperf.backends import Entry, Setup, registry
from pytest_llmperf.machine import nvml, probe
from support import injected

_LOG = "schedule.log"


def use(project, count=4, addopts=""):
    project.configure(addopts=f"-p support.gpus -p xdist {addopts}")
    return {"GPUS": ",".join(["H100"] * count), "LLMPERF_LOCK_DIR": str(project.path / "locks")}


def schedule(folder, event=None):
    path = Path(folder, _LOG)
    entries = [SimpleNamespace(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    return [entry for entry in entries if event in (None, entry.event)]


def log(event, model=None):
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2].rpartition(" ")[0]
    entry = {"event": event, "model": model, "test": test, "pid": os.getpid(), "gpus": _visible()}
    with Path(_LOG).open("a") as file:
        file.write(json.dumps(entry) + "\n")


class Engine:
    model = context = tokenizer = None
    vocabulary_size = 1000
    warmup_tokens = 0

    def __init__(self, name, place):
        self._name, self._place = name, place

    def reset(self):
        log("generate", self._name)

    def generate(self, request, on_step):
        shared = len(_visible()) < len(_names())
        factor = float(os.environ.get("SIBLINGS", 1) if shared else 1) * float(os.environ.get("DECODE", 1))
        for step in range(request.new_tokens):
            if "TOKEN_S" in os.environ:
                time.sleep(float(os.environ["TOKEN_S"]))
            injected.sleep(0.02 * factor)
            on_step([step] * len(request.prompts))

    def peak_memory(self, generate):
        return None

    def describe(self):
        return Setup("simulated", weight_bytes={self._place: 1000})

    def close(self):
        pass


def load(spec):
    log("load", spec.model)
    deadline = time.monotonic() + 60
    # Not by the log: workers that read a file which they also write run one at a time.
    Path(f"{os.getpid()}.loading").touch()
    while len(list(Path().glob("*.loading"))) < int(os.environ.get("MEET", 0)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return Engine(spec.model, spec.options.get("lands_on") or ("cpu" if spec.device == "cpu" else "cuda:0"))


def wrap(model, tokenizer):
    return Engine("wrapped", "cuda:0")


class Weights:
    """What `wrap()` takes."""


def pytest_addoption():
    """The first hook, so that nothing has asked the driver yet."""
    memory = SimpleNamespace(total=80 * 2**30, free=70 * 2**30)
    pynvml.nvmlInit = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: len(_names())
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
    pynvml.nvmlDeviceGetName = lambda index: _names()[index]
    pynvml.nvmlDeviceGetMemoryInfo = lambda index: memory
    registry._BUILT_IN += (Entry("simulated", __name__, needs=("support",), install=""),)
    probe.now = injected.now


def _names():
    return os.environ["GPUS"].split(",")


def _visible():
    return [int(gpu.uuid.removeprefix("GPU-")) for gpu in nvml.visible_gpus()]
