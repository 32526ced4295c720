"""How one request of many is sent and timed: to a server, or to a callable."""

import asyncio
import marshal
import tempfile
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import cycle
from typing import Any, TypeVar

from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.backends.protocol import Request, Server
from pytest_llmperf.machine import probe
from pytest_llmperf.measure import callable_subject, chunks
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.items import ItemClock
from pytest_llmperf.measure.load.arrivals import Send
from pytest_llmperf.measure.load.log import RequestLog
from pytest_llmperf.records.errors import InvalidMeasurementError
from pytest_llmperf.records.limits import MAX_USERS

_TIMED_OUT = Failure("timed out")
_SATURATED = 0.85
# What it takes us, at the most, to hand a request to a callable and to note an item.
_OUR_REQUEST_S, _OUR_ITEM_S = 2e-4, 2e-5
_T = TypeVar("_T")


@asynccontextmanager
async def to_server(
    server: Server, requests: Sequence[Request], timeout_s: float | None, log: RequestLog
) -> AsyncIterator[Send]:
    """Answers are only put aside, and read once the run is over. That leaves the CPU to the clock and the server."""
    others, count = cycle(range(len(requests))), 0

    async def send(number: int | None, due_s: float) -> Failure | None:
        nonlocal count
        prompt, times, parts = next(others) if number is None else number % len(requests), [], []

        def on_part(part: bytes) -> None:
            times.append(probe.now() - due_s)
            parts.append(part)

        failure = await _within(post(requests[prompt], on_part), timeout_s)
        if failure is None and parts and b"error" in parts[0]:  # A refusal can be an event, and its user must know now.
            try:
                _token_times(server, requests[prompt], times, parts)
            except InvalidMeasurementError as problem:
                failure = Failure(problem.reason)
        error = failure and failure.reason
        marshal.dump(
            (number, prompt, due_s, probe.now() - due_s, error, zlib.compress(marshal.dumps((times, parts)), 1)), aside
        )
        count += 1
        return failure

    with tempfile.TemporaryFile() as aside:
        async with server.many_at_once() as post:
            start_s, cpu_s = probe.now(), time.thread_time()
            yield send
            log.is_client_bound = time.thread_time() - cpu_s > _SATURATED * (probe.now() - start_s)
        log.end_of_run()
        aside.seek(0)
        for _ in range(count):
            number, prompt, due_s, end_s, error, packed = marshal.load(aside)
            times: Sequence[float] = ()
            try:
                times = () if error else _token_times(server, requests[prompt], *marshal.loads(zlib.decompress(packed)))
            except InvalidMeasurementError as problem:
                error = problem.reason
            log.note(number, prompt, due_s, times or [end_s], error=error)


def _token_times(server: Server, request: Request, arrivals: list[float], parts: list[bytes]) -> list[float]:
    times, now = list[float](), 0.0

    def replayed() -> Iterator[bytes]:
        nonlocal now
        for arrival, part in zip(arrivals, parts, strict=True):
            now = arrival
            yield part

    reply = server.read(request, replayed(), lambda: times.append(now))
    return chunks.token_times(times, reply)[0]


@asynccontextmanager
async def to_callable(
    subjects: Sequence[CallableSubject], warmed: CallableSubject, timeout_s: float | None, log: RequestLog
) -> AsyncIterator[Send]:
    """An async one runs on our loop, and any other in a thread for each open request.

    The `warmed` subject has run alone, so it knows whether an answer is to be a stream or a finished value.
    """
    others, our_cpu_s = cycle(range(len(subjects))), 0.0
    threads = ThreadPoolExecutor(MAX_USERS, "llmperf-user")

    def in_a_thread(subject: CallableSubject, clock: ItemClock) -> Sequence[float]:
        callable_subject.drain(subject.start(), clock)
        return warmed.times_of(clock)

    async def call(subject: CallableSubject, clock: ItemClock) -> Sequence[float]:
        if not warmed.is_async:
            return await asyncio.get_running_loop().run_in_executor(threads, in_a_thread, subject, clock)
        await callable_subject.drain_async(subject.start(), clock)
        return warmed.times_of(clock)

    async def send(number: int | None, due_s: float) -> Failure | None:
        nonlocal our_cpu_s
        prompt = next(others) if number is None else number % len(subjects)
        subject = subjects[prompt]
        clock = ItemClock(subject.name, due_s=due_s, shares_a_loop=warmed.is_async)
        try:
            times = await _within(call(subject, clock), timeout_s)
        except Exception as error:
            times = _failure(error)
        if isinstance(times, Failure):
            log.note(number, prompt, due_s, [probe.now() - due_s], error=times.reason)
        else:
            log.note(number, prompt, due_s, times, is_one_call=warmed.kind == "call")
        our_cpu_s += _OUR_REQUEST_S + _OUR_ITEM_S * (0 if isinstance(times, Failure) else len(times))
        return times if isinstance(times, Failure) else None

    start_s, cpu_s = probe.now(), time.process_time()
    try:
        yield send
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    log.is_client_bound = _SATURATED * (probe.now() - start_s) < time.process_time() - cpu_s < our_cpu_s
    log.end_of_run()


async def _within(work: Awaitable[_T], seconds: float | None) -> _T | Failure:
    try:
        return await asyncio.wait_for(work, seconds)
    except asyncio.TimeoutError:
        return _TIMED_OUT


def _failure(error: Exception) -> Failure:
    """Never its text, which may hold a prompt."""
    for holder in (getattr(error, "response", None), error):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                headers: Any = getattr(holder, "headers", None)
                return Failure(f"HTTP {status}", str(headers.get("Retry-After", "")) if hasattr(headers, "get") else "")
    return Failure(error.reason if isinstance(error, InvalidMeasurementError) else type(error).__name__)
