"""The variables that a test may read: those that its own files name, and those that engines are known for."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_llmperf.machine.source import digest_of
from pytest_llmperf.records import privacy

_OF_ENGINES = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|MALLOC|CUBLAS|CUDNN|NCCL|PYTORCH|TORCH[A-Z]*|TRITON|XLA|JAX|GGML"
    r"|LLAMA|OLLAMA|VLLM|SGLANG|EXLLAMA|EXL3|GPTQMODEL|TOKENIZERS|RAYON)_.*|KMP_(AFFINITY|BLOCKTIME)"
    r"|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE|LD_PRELOAD|PYTHON(MALLOC|OPTIMIZE|DEVMODE|TRACEMALLOC|ASYNCIODEBUG)"
)
# These say where a process runs and not what it does. We or pytest set many of them.
_OF_THE_LOCATION = re.compile(
    r"_.*|(PYTEST|GITHUB|RUNNER|XDG|LC)_.*|(PYTHON|TRITON_.*)?PATH|PWD|TMPDIR|.*(HOME|_(CACHE|EXTENSIONS)_DIR)"
)
_LARGEST_TEXT = 2**20


def of(inherited: Mapping[str, str], files: Iterable[str], top: Path) -> dict[str, str]:
    """A digest of each such variable that is set. A path under the project's `top` is the same in every checkout."""
    words = set().union(*map(_words, files))
    prefixes = tuple(word for word in words if word.endswith("_"))  # As pydantic's settings have.
    return {
        name: digest_of(os.fsencode(value.replace(str(top), ".")))
        for name, value in sorted(inherited.items())
        if (name in words or name.startswith(prefixes) or _OF_ENGINES.fullmatch(name))
        and not (_OF_THE_LOCATION.fullmatch(name) or privacy.may_be_secret(name, value))
    }


@cache
def _words(path: str) -> frozenset[str]:
    """The words in a file that may name a variable: those in capitals that are quoted or follow a dollar sign."""
    with suppress(OSError):
        if Path(path).stat().st_size <= _LARGEST_TEXT:
            found = re.findall(rb"""["'$]\{?([A-Z][A-Z0-9_]+)\b""", Path(path).read_bytes())
            return frozenset(map(bytes.decode, found))
    return frozenset()
