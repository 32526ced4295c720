"""How one request of many is sent and timed: to a server, or to a callable."""

import asyncio
import marshal
import tempfile
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pytest_llmperf.backends import words
from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.backends.protocol import Request, Server
from pytest_llmperf.machine import probe
from pytest_llmperf.measure import callable_subject, chunks, images
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.chat_subjects import ChatModel, heard_by
from pytest_llmperf.measure.items import ItemClock
from pytest_llmperf.measure.load.chats import Ask, Question
from pytest_llmperf.measure.load.log import RequestLog
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.subject import Heard
from pytest_llmperf.records.errors import InvalidMeasurementError
from pytest_llmperf.records.limits import MAX_USERS

_TIMED_OUT = Failure("timed out")
_SATURATED = 0.85
# What it takes us, at the most, to hand a request to a callable and to note an item.
_OUR_REQUEST_S, _OUR_ITEM_S = 2e-4, 2e-5
_T = TypeVar("_T")


@asynccontextmanager
async def to_server(
    server: Server, subjects: Sequence[ModelSubject], timeout_s: float | None, log: RequestLog
) -> AsyncIterator[Ask]:
    """Answers are only put aside, and read once the run is over. That leaves the CPU to the clock and the server."""
    plain = [None if isinstance(each, ChatModel) else each.request() for each in subjects]
    sent: list[tuple[Question, Request]] = []

    async def ask(question: Question) -> Failure | Heard:
        subject, request, due_s = subjects[question.subject], plain[question.subject], question.due_s
        if isinstance(subject, ChatModel) and question.chat:
            make = partial(subject.request_for, question.chat, question.tag, goes_on=question.goes_on)
            start_s = probe.now()
            request = await asyncio.to_thread(make) if images.of(question.chat) else make()
            due_s += probe.now() - start_s  # Making new images is not the server's time.
        assert request is not None
        times, parts, heard = list[float](), list[bytes](), Heard("")

        def on_part(part: bytes) -> None:
            times.append(probe.now() - due_s)
            parts.append(part)

        failure = await _within(post(request, on_part), timeout_s)
        end_s = probe.now() - due_s
        # A server can refuse with an event in the stream, and the simulated user must know that before its next
        # request.
        if failure is None and (question.needs_reply or (parts and b"error" in parts[0])):
            try:
                heard = _read(server, request, times, parts)[1]
            except InvalidMeasurementError as problem:
                failure = Failure(problem.reason)
        marshal.dump((end_s, failure and failure.reason, zlib.compress(marshal.dumps((times, parts)), 1)), aside)
        sent.append(
            (question._replace(due_s=due_s, chat=None), replace(request, chat=None) if request.chat else request)
        )
        return heard if failure is None else failure

    with tempfile.TemporaryFile() as aside:
        async with server.many_at_once() as post:
            start_s, cpu_s = probe.now(), time.thread_time()
            yield ask
            log.is_client_bound = time.thread_time() - cpu_s > _SATURATED * (probe.now() - start_s)
        log.end_of_run()
        aside.seek(0)
        for question, request in sent:
            end_s, error, packed = marshal.load(aside)
            times, heard = [end_s], Heard("")
            try:
                if not error:
                    times, heard = _read(server, request, *marshal.loads(zlib.decompress(packed)))
            except InvalidMeasurementError as problem:
                error = problem.reason
            log.note(question, times, heard, error=error)


def _read(server: Server, request: Request, arrivals: list[float], parts: list[bytes]) -> tuple[list[float], Heard]:
    """The time of each token, and the reply."""
    times, now = list[float](), 0.0

    def replayed() -> Iterator[bytes]:
        nonlocal now
        for arrival, part in zip(arrivals, parts, strict=True):
            now = arrival
            yield part

    reply = server.read(request, replayed(), lambda: times.append(now))
    return chunks.token_times(times, reply)[0], Heard.of(reply)


@asynccontextmanager
async def to_callable(
    subjects: Sequence[CallableSubject], warmed: CallableSubject, timeout_s: float | None, log: RequestLog
) -> AsyncIterator[Ask]:
    """An async callable runs on our loop, and any other in a thread for each open request.

    The `warmed` subject has run alone, so it knows whether an answer is to be a stream or a finished value.
    """
    our_cpu_s, threads = 0.0, ThreadPoolExecutor(MAX_USERS, "llmperf-user")

    def in_a_thread(start: Callable[[], object], clock: ItemClock) -> Sequence[float]:
        callable_subject.drain(start(), clock)
        return warmed.times_of(clock)

    async def call(start: Callable[[], object], clock: ItemClock) -> Sequence[float]:
        if not warmed.is_async:
            return await asyncio.get_running_loop().run_in_executor(threads, in_a_thread, start, clock)
        await callable_subject.drain_async(start(), clock)
        return warmed.times_of(clock)

    async def ask(question: Question) -> Failure | Heard:
        nonlocal our_cpu_s
        subject, chat = subjects[question.subject], question.chat and words.tagged(question.chat, question.tag)
        clock = ItemClock(subject.name, due_s=question.due_s, shares_a_loop=warmed.is_async)
        try:
            times = await _within(call(partial(subject.start, chat), clock), timeout_s)
        except Exception as error:
            times = _failure(error)
        our_cpu_s += _OUR_REQUEST_S + _OUR_ITEM_S * (0 if isinstance(times, Failure) else len(times))
        if isinstance(times, Failure):
            log.note(question, [probe.now() - question.due_s], Heard(""), error=times.reason)
            return times
        heard = heard_by(clock) if chat else Heard("")
        log.note(question, times, heard, is_one_call=warmed.kind == "call")
        return heard

    start_s, cpu_s = probe.now(), time.process_time()
    try:
        yield ask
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
    """Leaves out the error's text, which may hold a prompt."""
    for holder in (getattr(error, "response", None), error):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                headers: Any = getattr(holder, "headers", None)
                return Failure(f"HTTP {status}", str(headers.get("Retry-After", "")) if hasattr(headers, "get") else "")
    return Failure(error.reason if isinstance(error, InvalidMeasurementError) else type(error).__name__)
