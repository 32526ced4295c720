"""Running async pipelines from a synchronous `measure()`."""

import asyncio
import atexit
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

__tracebackhide__ = True

_CLEANUP_S = 1.0
_T = TypeVar("_T")


def run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """On a loop that lasts as long as the process, since a client's connections belong to the loop that opened them.

    An async test's own loop is busy running the test, so there ours runs in a thread.
    """
    if _inside_a_loop():
        future = asyncio.run_coroutine_threadsafe(coroutine, _loop_in_a_thread())
        try:
            return future.result()
        finally:
            future.cancel()
    task = _loop().create_task(coroutine)
    try:
        return _loop().run_until_complete(task)
    finally:
        if task.cancel():  # After a time-out. No deadline guards this, and a clean-up can hang too.
            _loop().run_until_complete(asyncio.wait([task], timeout=_CLEANUP_S))


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


@cache
def _loop_in_a_thread() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="llmperf-async", daemon=True).start()
    return loop


def _inside_a_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False
