"""Running async pipelines from a synchronous `measure()`."""

import asyncio
import atexit
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

__tracebackhide__ = True

_CLEANUP_S = 1.0
_T = TypeVar("_T")


def run(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs on a loop that lasts as long as the process, since a client's connections belong to their loop.

    In an async test that is the test's own loop, where its engine, its locks and its clients are.
    """
    loop = _running_loop()
    if isinstance(loop, asyncio.BaseEventLoop):
        return _finish(loop.create_task(coroutine), partial(_run_nested, loop))
    if loop:  # Such as uvloop's, which cannot run inside one of its tasks.
        future = asyncio.run_coroutine_threadsafe(coroutine, _loop_in_a_thread())
        try:
            return future.result()
        finally:
            future.cancel()
    return _finish(_loop().create_task(coroutine), _loop().run_until_complete)


def holder() -> object:
    """The task that has this thread's loop to itself just now, if there is one."""
    return asyncio.current_task() if _running_loop() else None


def _finish(task: asyncio.Task[_T], run_until_complete: Callable[[asyncio.Task[Any]], object]) -> _T:
    try:
        run_until_complete(task)
        return task.result()
    finally:
        if task.cancel():  # After a time-out. No deadline guards this, and a clean-up can hang too.
            run_until_complete(task.get_loop().create_task(asyncio.wait([task], timeout=_CLEANUP_S)))


def _run_nested(loop: Any, task: asyncio.Task[Any]) -> None:
    """Turns a loop from inside one of its own tasks. asyncio has no public way to do that."""
    outer, due = asyncio.current_task(), len(loop._ready)
    if outer:
        asyncio.tasks._leave_task(loop, outer)
    try:
        while not task.done():
            loop._run_once()
    finally:
        if outer:
            asyncio.tasks._enter_task(loop, outer)
        # The outer iteration of the loop has already counted its ready callbacks, and will pop that many.
        for _ in range(due - len(loop._ready)):
            loop.call_soon(lambda: None)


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


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None
