"""Where hubs, compilers and installers keep what they can make again."""

import getpass
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from pytest_llmperf.machine import user_cache

_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "TRANSFORMERS_CACHE"),
    *("SENTENCE_TRANSFORMERS_HOME", "TORCH_HOME", "LLAMA_CACHE", "VLLM_CACHE_ROOT", "JAX_COMPILATION_CACHE_DIR"),
    *("NUMBA_CACHE_DIR", "CCACHE_DIR", "PIP_CACHE_DIR", "UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
)
_UNDER_THE_USERS = ("huggingface", "torch", "vllm", "flashinfer", "llama.cpp", "pytest-llmperf")


def with_own_places() -> dict[str, Path]:
    """The caches that lie outside the user's cache folder by default, by the variable that moves each."""
    home, temporary, user = Path.home(), Path(tempfile.gettempdir()), "user"
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    defaults = {
        "TRITON_CACHE_DIR": home / ".triton/cache",
        "CUDA_CACHE_PATH": home / ".nv/ComputeCache",
        "CUPY_CACHE_DIR": home / ".cupy/kernel_cache",
        "TORCHINDUCTOR_CACHE_DIR": temporary / f"torchinductor_{user}",
        "TIKTOKEN_CACHE_DIR": temporary / "data-gym-cache",
    }
    return {name: Path(os.environ.get(name) or default).expanduser().resolve() for name, default in defaults.items()}


def of_the_user() -> list[Path]:
    """The user's general cache folders, in which any program may keep anything."""
    return [each.resolve() for each in (user_cache.folder("").parent, Path.home() / ".cache")]


def named() -> list[Path]:
    """The caches that the user's environment variables name."""
    return [Path(os.environ[name]).expanduser().resolve() for name in _VARIABLES if os.environ.get(name)]


def by_content() -> list[Path]:
    """The caches in which a name always stands for the same content, so that the old and new side can share them."""
    usual = [(folder / name).resolve() for folder in of_the_user() for name in _UNDER_THE_USERS]
    return [*named(), *usual, *with_own_places().values()]


def every() -> list[Path]:
    return list(dict.fromkeys([*of_the_user(), *by_content()]))
