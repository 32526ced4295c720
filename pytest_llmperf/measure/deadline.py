"""The time-out of one trial."""

import faulthandler
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pytest_llmperf.measure import event_loop
from pytest_llmperf.records.errors import TrialTimeoutError

__tracebackhide__ = True

# Time to clean up after a time-out, before it is raised again.
_RINGS_AGAIN_S = 1.0
_BLOCKED_LOOP = (
    "The test's own event loop was blocked during the trial. If the callable waits for a task on that loop, make the "
    "callable async and use asyncio's own loop, or run the task in another thread. "
)


class _Overdue(BaseException):
    """Passes through a pipeline that catches every `Exception` and tries again."""


@dataclass(frozen=True)
class Deadline:
    seconds: float | None
    disposable_process: bool = False
    """A signal cannot interrupt a hung kernel, so a worker ends itself, with a stack dump, a little later."""

    @contextmanager
    def guard(self, subject: str) -> Iterator[None]:
        if self.seconds is None:
            yield
            return
        if self.disposable_process and sys.__stderr__:
            grace_s = min(max(self.seconds, 3), 30)
            faulthandler.dump_traceback_later(self.seconds + grace_s, exit=True, file=sys.__stderr__)
        try:
            with _alarm(self.seconds, subject):
                yield
        finally:
            if self.disposable_process:
                faulthandler.cancel_dump_traceback_later()


@contextmanager
def _alarm(seconds: float, subject: str) -> Iterator[None]:
    """A process has one alarm, and pytest-timeout may hold it. The earlier of the two time-outs applies."""
    can_ring = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    other_s = signal.getitimer(signal.ITIMER_REAL)[0] if can_ring else 0
    if not can_ring or 0 < other_s <= seconds:
        yield
        return

    message, test = "", event_loop.holder()

    def ring(_signal: int, _frame: object) -> None:
        nonlocal message
        if message:
            raise _Overdue
        cause = _BLOCKED_LOOP if test and event_loop.holder() is test else ""
        message = (
            f"A trial of {subject} timed out after {seconds:g} s. {cause}If it needs longer, raise --llmperf-timeout."
        )
        raise TrialTimeoutError(message)

    start = time.monotonic()
    other_handler = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, _RINGS_AGAIN_S)
        yield
    except _Overdue as error:
        raise TrialTimeoutError(message).with_traceback(error.__traceback__) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, other_handler or signal.SIG_DFL)
        if other_s:
            signal.setitimer(signal.ITIMER_REAL, max(other_s - (time.monotonic() - start), 1e-3))
    if message:  # The pipeline caught the error and ended early, so its times are not those of a whole trial.
        raise TrialTimeoutError(message)
