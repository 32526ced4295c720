"""The installed packages, and how two lists of them differ."""

import hashlib
import json
import platform
from functools import cache
from importlib import metadata

from packaging.utils import canonicalize_name

from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.verdicts import PackageChange

# A report has room for one or two names, so those that generate tokens come before their helpers.
_LIKELIEST = (
    *("transformers", "autoawq", "autoawq-kernels", "auto-gptq", "gptqmodel", "llama-cpp-python", "exllamav2"),
    *("torch", "bitsandbytes", "flash-attn", "triton", "accelerate", "optimum", "peft", "python", "tokenizers"),
)


@cache
def installed() -> Packages:
    """Python itself is listed too. Of two copies of a package, the one that an import would find counts."""
    packages = {"python": platform.python_version()}
    for distribution in metadata.distributions():
        # Only the head of the file: parsing every package's long description takes a third of a second.
        head = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition("\n\n")[0]
        fields = dict(line.partition(": ")[::2] for line in reversed(head.splitlines()))
        if "Name" in fields and "Version" in fields:
            packages.setdefault(canonicalize_name(fields["Name"].strip()), fields["Version"].strip())
    return dict(sorted(packages.items()))


def digest(packages: Packages) -> str:
    return hashlib.sha256(json.dumps(packages, sort_keys=True).encode()).hexdigest()[:12]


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
