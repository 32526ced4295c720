"""llama.cpp's log of a load: the only place where it tells which buffers it set aside, and on which device."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import llama_cpp

_WARN, _ERROR, _CONTINUED = 3, 4, 5  # ggml_log_level
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output) buffer size = +([\d.]+) MiB")
# Said of every model that is loaded with less than its longest context.
_ROUTINE = "the full capacity of the model will not be utilized"


@dataclass
class Log:
    lines: list[tuple[int, str]] = field(default_factory=list)

    def warnings(self) -> list[str]:
        return [text.strip() for level, text in self.lines if level == _WARN and _ROUTINE not in text]

    def errors(self) -> list[str]:
        return [text.strip() for level, text in self.lines if level == _ERROR]

    def buffers(self, *kinds: str) -> dict[str, int]:
        """Bytes by place."""
        places: Counter[str] = Counter()
        for _, text in self.lines:
            if (match := _BUFFER.search(text)) and match[2] in kinds:
                places[_place(match[1])] += round(float(match[3]) * 2**20)
        return dict(sorted(places.items()))

    def weight_buffers(self) -> list[str]:
        """A buffer's type chooses the kernels for the weights in it: CUDA0, AMX, CPU_REPACK or plain CPU."""
        matches = (_BUFFER.search(text) for _, text in self.lines)
        return sorted({match[1].removesuffix("_Mapped") for match in matches if match and match[2] == "model"})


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
    if not hasattr(llama_cpp, "llama_log_get"):  # Older releases cannot be asked, so assume their own.
        return llama_cpp._logger.llama_log_callback, data
    llama_cpp.llama_log_get(ctypes.byref(callback), ctypes.byref(data))
    return callback, data


def _place(buffer: str) -> str:
    """From a name such as CUDA0, CUDA_Host, CPU_Mapped or Metal."""
    if buffer.startswith(("CPU", "AMX", "BLAS")) or buffer.endswith("_Host"):
        return "cpu"
    if buffer.startswith(("Metal", "MTL")):
        return "mps"
    numbered = re.match(r"([A-Za-z]+)(\d+)", buffer)
    return f"{numbered[1].lower()}:{numbered[2]}" if numbered else buffer.lower()
