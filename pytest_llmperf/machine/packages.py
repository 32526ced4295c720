"""The installed packages, and how two lists of them differ."""

import json
import platform
import sys
from functools import cache
from pathlib import Path

from pytest_llmperf.machine.distribution import Distribution, installed_in
from pytest_llmperf.machine.source import digest_of
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.verdicts import PackageChange

# A report has room for one or two names, so those that generate tokens come before their helpers.
_LIKELIEST = (
    *("transformers", "autoawq", "autoawq-kernels", "auto-gptq", "gptqmodel", "llama-cpp-python", "exllamav2"),
    *("exllamav3", "torch", "bitsandbytes", "flash-attn", "triton", "accelerate", "optimum", "peft", "python"),
    "tokenizers",
)


@cache
def distributions() -> dict[str, Distribution]:
    return installed_in(map(Path, sys.path))


@cache
def installed() -> Packages:
    """The version of each installed package, and of Python itself."""
    versions = {name: each.version for name, each in distributions().items()}
    return dict(sorted((versions | {"python": platform.python_version()}).items()))


def digest(packages: Packages) -> str:
    return digest_of(json.dumps(packages, sort_keys=True).encode())


def changes(old: Packages, new: Packages) -> tuple[PackageChange, ...]:
    """The likeliest suspects first, then versions that moved, then packages that came or went."""

    def suspicion(name: str) -> tuple[int, bool, str]:
        return (
            _LIKELIEST.index(name) if name in _LIKELIEST else len(_LIKELIEST),
            name not in old or name not in new,
            name,
        )

    names = sorted((name for name in old.keys() | new.keys() if old.get(name) != new.get(name)), key=suspicion)
    return tuple(PackageChange(name, old.get(name), new.get(name)) for name in names)
