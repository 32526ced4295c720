"""Names for files and folders: readable, valid on every file system, and never shared by two keys."""

import hashlib
import re

from pytest_llmperf.records.measurement import Key, Machine


def machine_folder(machine: Machine) -> str:
    if machine.name:
        return machine.name
    parts = [_slug(machine.cpu), f"{machine.cores}-cores"]
    if machine.gpu:
        count = f"{machine.gpu_count}x " if machine.gpu_count > 1 else ""
        parts.insert(0, _slug(f"{count}{machine.gpu} {machine.gpu_memory_gib}gib"))
    return "_".join(parts)


def file_name(key: Key) -> str:
    test_id, name = key
    suffix = "" if name is None else f".{_slug(name)[:30]}-{_digest(name)}"
    return f"{stem_of_test(test_id)}{suffix}.json"


def stem_of_test(test_id: str) -> str:
    """What the files of all of a test's measurements start with, up to the first dot."""
    path, _, rest = test_id.partition("::")
    module = path.rpartition("/")[2].removesuffix(".py")
    return f"{_slug(f'{module} {rest}')[:80]}-{_digest(test_id)}"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")


def _digest(text: str) -> str:
    """A slug loses case, punctuation and length. The digest keeps such ids apart."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
