"""The files and the sockets that this process opens, as Python's audit events tell them."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from typing import Any

from pytest_llmperf.machine.distribution import SITE_NAMES

read: set[str] = set()
written: set[str] = set()
connections = 0
_EVENTS = frozenset(("open", "os.rename", "socket.connect", "subprocess.Popen"))


@cache
def start() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this for every audited event, `id()` among them, and an error here would be the caller's."""
    if event in _EVENTS:
        with suppress(TypeError, ValueError, OSError, IndexError):
            _note(event, arguments)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    global connections
    if event == "socket.connect":
        connections += 1
    elif event == "subprocess.Popen":  # A script that a test runs is its code too.
        scripts = (word for word in map(os.fsdecode, arguments[1]) if word.endswith((".py", ".sh")))
        read.update(_absolute(os.path.join(arguments[2] or "", each)) for each in scripts)  # noqa: PTH118
    elif event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        written.add(_absolute(arguments[0 if event == "open" else 1]))
    elif SITE_NAMES[0] not in (path := _absolute(arguments[0])):
        # A module that has bytecode is loaded without its source being opened.
        read.add(source_from_cache(path) if path.endswith(".pyc") else path)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100
