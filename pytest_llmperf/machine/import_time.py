"""The time that the main thread spends on imports, without its wait for a core."""

import sys
import threading
from collections.abc import Callable
from importlib import _bootstrap
from typing import Any

from pytest_llmperf.machine import cpu_use, probe

__tracebackhide__ = True

# Python calls this for each module that is not loaded yet. No public hook sees where an import ends.
_load: Callable[..., Any] = vars(_bootstrap)["_find_and_load"]
_spent_s = 0.0


def start() -> None:
    vars(_bootstrap)["_find_and_load"] = _timed


def stop() -> None:
    vars(_bootstrap)["_find_and_load"] = _load


def spent_s() -> float:
    """A running total."""
    return _spent_s


def _timed(name: str, *arguments: Any) -> Any:
    """Unhooks itself during nested imports, so that it adds only one frame to a traceback."""
    global _spent_s
    if name in sys.modules or threading.current_thread() is not threading.main_thread():
        return _load(name, *arguments)
    stop()
    start_s = probe.now() - cpu_use.thread_queued_s()
    try:
        return _load(name, *arguments)
    finally:
        _spent_s += max(probe.now() - cpu_use.thread_queued_s() - start_s, 0.0)
        start()
