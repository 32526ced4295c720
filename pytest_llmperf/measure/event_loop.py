"""Running async pipelines from a synchronous `measure()`."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

__tracebackhide__ = True

_CLEANUP_S = 1.0


class EventLoop:
    """One loop for all trials, since a client's connections belong to the loop that opened them.

    An async test's own loop is busy running the test, so there ours runs in a thread.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = None
        if _inside_a_loop():
            self._thread = threading.Thread(target=self._loop.run_forever, name="llmperf-async", daemon=True)
            self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        if self._thread:
            asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        else:
            self._loop.run_until_complete(coroutine)

    def close(self) -> None:
        if self._thread:
            asyncio.run_coroutine_threadsafe(_wind_down(), self._loop).add_done_callback(
                lambda _: self._loop.call_soon_threadsafe(self._loop.stop)
            )
            self._thread.join(timeout=5)
        else:
            self._loop.run_until_complete(_wind_down())
        if not self._loop.is_running():
            self._loop.close()


async def _wind_down() -> None:
    """After a time-out, the trial's task is still pending. No deadline guards this, and a clean-up can hang too."""
    pending = asyncio.all_tasks() - {asyncio.current_task()}
    for task in pending:
        task.cancel()
    if pending:
        await asyncio.wait(pending, timeout=_CLEANUP_S)
    await asyncio.wait([asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens())], timeout=_CLEANUP_S)


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
