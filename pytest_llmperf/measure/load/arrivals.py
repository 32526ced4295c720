"""When requests are sent. A request's clock starts when it was due, so a stalled server cannot hide its queue."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import accumulate, count
from statistics import median

from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.backends.protocol import SEED
from pytest_llmperf.machine import probe
from pytest_llmperf.measure.load.plan import LoadPlan
from pytest_llmperf.records.limits import MAX_REQUESTS

Send = Callable[[int | None, float], Awaitable[Failure | None]]
"""From a request's number and when it was due. One with no number only brings the load up, or keeps it up."""
_RECENT = 15
# A server that asks everyone to wait so long after its last answer has no more to give, as when a quota is used up.
_PATIENCE_S = 60.0


async def run(send: Send, plan: LoadPlan, prompts: int, alone_s: float) -> float:
    """Returns the seconds that the numbered requests stand for. `alone_s` is how long an answer took before."""
    if plan.level.users:
        return await _by_users(send, plan, plan.level.users, prompts, alone_s)
    return await _at_a_rate(send, plan, plan.level.rate or 1, prompts)


async def wave(send: Send, users: int) -> None:
    await _all(send(None, probe.now()) for _ in range(users))


async def _by_users(send: Send, plan: LoadPlan, users: int, prompts: int, alone_s: float) -> float:
    """The time is all that the users spent on those requests, over their number. So the run's edges do not count.

    A failure can come at once. A user who was refused, or keeps failing, waits, or else would send most requests.
    """
    fewest, end_s = plan.fewest(prompts), probe.now() + plan.budget_s
    sent = unanswered = waiting = 0
    busy_s, over = 0.0, asyncio.Event()
    answers_s, answered_at_s = deque([alone_s], _RECENT), probe.now()

    def wants_another() -> bool:
        has_time = not plan.requests and sent < MAX_REQUESTS and (probe.now() < end_s or sent % prompts > 0)
        if sent >= fewest and not has_time:
            over.set()
        return not over.is_set()

    async def wait(asked_s: float, due_s: float) -> None:
        nonlocal waiting
        waiting += 1
        if waiting == users and asked_s and probe.now() + asked_s > answered_at_s + _PATIENCE_S:
            over.set()
        if wants_another():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(over.wait(), max(asked_s, due_s + median(answers_s) - probe.now()))
        waiting -= 1

    async def user() -> None:
        nonlocal sent, unanswered, busy_s, answered_at_s
        # No wait follows this one. It does not count, so a user could sit out the run with no failure to show.
        failure = await send(None, probe.now())
        while wants_another():
            number, due_s, failed_before = sent, probe.now(), failure is not None
            sent, unanswered = sent + 1, unanswered + 1
            await asyncio.sleep(0)  # A callable that never waits would else keep the loop to itself.
            failure = await send(number, due_s)
            unanswered -= 1
            if failure is None:
                answered_at_s = probe.now()
                answers_s.append(answered_at_s - due_s)
            elif failure.is_refusal or failed_before:
                await wait(failure.wait_s, due_s)
            busy_s += probe.now() - due_s
        if unanswered and failure is None:
            await send(None, probe.now())

    await _all(user() for _ in range(users))
    return busy_s / users


async def _at_a_rate(send: Send, plan: LoadPlan, rate: float, prompts: int) -> float:
    """The time is that of their arrivals, stretched by as much as the answers fell behind."""
    requests = plan.fewest(prompts)
    ramp = plan.ramp(requests)
    draw = random.Random(SEED).random
    times = list(accumulate(-math.log1p(-draw()) for _ in range(ramp + requests)))
    start_s, nominal_s, quickest_s = probe.now(), (ramp + requests) / rate, math.inf
    open_: set[asyncio.Task[None]] = set()

    async def timed(number: int, due_s: float) -> None:
        nonlocal quickest_s
        await send(number if number >= 0 else None, due_s)
        quickest_s = min(quickest_s, probe.now() - due_s)
        open_.discard(asyncio.current_task())  # One that has raised stays, and is seen below.

    try:
        for number, time in zip(count(-ramp), times):
            due_s = start_s + nominal_s * time / times[-1]
            await asyncio.sleep(max(0.0, due_s - probe.now()))
            open_.add(asyncio.create_task(timed(number, min(due_s, probe.now()))))
        await asyncio.gather(*open_)
    finally:
        for task in open_:
            task.cancel()
    return requests / rate * max(1.0, (probe.now() - start_s - quickest_s) / nominal_s)


async def _all(work: Iterable[Awaitable[object]]) -> None:
    tasks = list(map(asyncio.ensure_future, work))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
