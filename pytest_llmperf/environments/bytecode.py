"""Bytecode in our own cache, for workers that would otherwise compile torch at each start."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PREFIX = "PYTHONPYCACHEPREFIX"


def kept_in(folder: Path) -> dict[str, str]:
    """Variables for a worker."""
    return {PREFIX: str(folder), "PYTHONDONTWRITEBYTECODE": ""}


def keep_for_children(folder: Path) -> None:
    """In both sides of a pair. Else one that may write no bytecode would compile on the clock, and the other not."""
    os.environ[PREFIX] = os.environ.get(PREFIX) or str(folder)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def is_never_kept() -> bool:
    """As in an image that uv has filled, and that is read-only or sets PYTHONDONTWRITEBYTECODE."""
    with suppress(ValueError):  # A stand-in for torch is imported.
        if (torch := find_spec("torch")) and torch.origin and torch.cached and not sys.pycache_prefix:
            may_write = not sys.dont_write_bytecode and os.access(Path(torch.origin).parent, os.W_OK)
            return not (may_write or Path(torch.cached).exists())
    return False
