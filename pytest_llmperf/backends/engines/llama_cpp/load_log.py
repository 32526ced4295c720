"""llama.cpp's log of a load: the only place where it tells which buffers it set aside, and on which device."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import llama_cpp

from pytest_llmperf.backends.engines.llama_cpp import releases

_CONTINUED = 5  # ggml_log_level
# Before late 2024, a buffer of weights had no word for its kind.
_BUFFER = re.compile(r"(\S+) +(?:(model|KV|RS|compute|output) )?buffer size = +([\d.]+) MiB")
# In 2023, there were only these sums.
_SUM = re.compile(r"(kv|compute) (?:self|buffer total) size += +([\d.]+) Mi?B", re.IGNORECASE)
# llama.cpp logs this warning for every model that is loaded with less than its longest context.
_ROUTINE = "the full capacity of the model will not be utilized"


@dataclass
class Log:
    lines: list[tuple[int, str]] = field(default_factory=list)

    def warnings(self) -> list[str]:
        return [text for text in self._graver_than_information(1) if _ROUTINE not in text]

    def errors(self) -> list[str]:
        return self._graver_than_information(2)

    def buffers(self, *kinds: str) -> dict[str, int]:
        """Bytes by place."""
        sums = [("CPU", *match.groups()) for _, text in self.lines if (match := _SUM.search(text))]
        places: Counter[str] = Counter()
        for name, kind, mebibytes in self._buffers() or sums:
            if kind.lower() in map(str.lower, kinds):
                places[_place(name)] += round(float(mebibytes) * 2**20)
        return dict(sorted(places.items()))

    def weight_buffers(self) -> list[str]:
        """A buffer's type chooses the kernels for the weights in it: CUDA0, AMX, CPU_REPACK or plain CPU."""
        return sorted({name.removesuffix("_Mapped") for name, kind, _ in self._buffers() if kind == "model"})

    def _buffers(self) -> list[tuple[str, ...]]:
        return [match.groups("model") for _, text in self.lines if (match := _BUFFER.search(text))]

    def _graver_than_information(self, steps: int) -> list[str]:
        """llama.cpp has renumbered its log levels twice, so they are found from a line that every load logs."""
        usual, direction = (4, -1) if releases.SAMPLES_IN_PYTHON else (2, 1)
        information = next((level for level, text in self.lines if "loaded meta data" in text), usual)
        return [text.strip() for level, text in self.lines if level == information + direction * steps]


@contextmanager
def listen() -> Iterator[Log]:
    """Every line is passed on to the callback that was in place, which is put back afterwards."""
    log = Log()
    previous, previous_data = _callback_in_place()

    def hear(level: int, text: bytes, _data: object) -> None:
        if level != _CONTINUED:
            log.lines.append((level, text.decode(errors="replace")))
        if previous:
            previous(level, text, previous_data)

    callback = llama_cpp.llama_log_callback(hear)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    try:
        yield log
    finally:
        llama_cpp.llama_log_set(previous, previous_data)


def _callback_in_place() -> tuple[Any, ctypes.c_void_p]:
    callback, data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    if hasattr(llama_cpp, "llama_log_get"):
        llama_cpp.llama_log_get(ctypes.byref(callback), ctypes.byref(data))
    elif hasattr(llama_cpp, "_logger"):  # Older releases cannot be asked, so assume their own.
        callback = llama_cpp._logger.llama_log_callback
    return callback, data


def _place(buffer: str) -> str:
    """From a name such as CUDA0, CUDA_Host, CPU_Mapped or Metal."""
    if buffer.startswith(("CPU", "AMX", "BLAS")) or buffer.endswith("_Host"):
        return "cpu"
    if buffer.startswith(("Metal", "MTL")):
        return "mps"
    numbered = re.match(r"([A-Za-z]+)(\d+)", buffer)
    return f"{numbered[1].lower()}:{numbered[2]}" if numbered else buffer.lower()
