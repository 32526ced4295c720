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

Send = Callable[[int | None, float], Awaitable[Failure | None]]
"""Takes an arrival's number and the time it was due. One without a number only adds load, and is not counted."""
_RECENT, _IN_A_ROW = 15, 3
# The run ends if the server asks every user to wait this long past its last answer, as when a quota is used up.
_PATIENCE_S = 60.0


async def run(send: Send, plan: LoadPlan, prompts: int, alone_s: float) -> float:
    """Returns the seconds that the numbered requests stand for. `alone_s` is how long an answer took before."""
    if plan.level.users:
        return await _Users(send, plan, plan.level.users, prompts, alone_s).run()
    return await _at_a_rate(send, plan, plan.arrivals_per_second or 1, prompts)


async def wave(send: Send, users: int) -> None:
    await _all(send(None, probe.now()) for _ in range(users))


class _Users:
    """A user who was refused, or keeps failing, waits. Failures can be instant, and would otherwise fill the run."""

    def __init__(self, send: Send, plan: LoadPlan, users: int, prompts: int, alone_s: float) -> None:
        self._send, self._plan, self._users, self._prompts = send, plan, users, prompts
        self._fewest, self._end_s = plan.fewest(prompts), probe.now() + plan.budget_s
        self._sent = self._unanswered = self._waiting = 0
        self._busy_s, self._over = 0.0, asyncio.Event()
        self._answers_s, self._answered_at_s = deque([alone_s], _RECENT), probe.now()

    async def run(self) -> float:
        """The mean time that a user spent on counted requests. The ramps at both ends of the run are left out."""
        await _all(self._user() for _ in range(self._users))
        return self._busy_s / self._users

    async def _user(self) -> None:
        # A failure of this first, uncounted request causes no wait, or a user could sit out the run with none recorded.
        failures, must_wait = int(await self._send(None, probe.now()) is not None), False
        while self._wants_another():
            number, due_s = self._sent, probe.now()
            self._sent, self._unanswered = number + 1, self._unanswered + 1
            await asyncio.sleep(0)  # A callable that never waits would else keep the loop to itself.
            failure = await self._send(number, due_s)
            self._unanswered -= 1
            failures = 0 if failure is None else failures + 1
            must_wait = failure is not None and (failure.is_refusal or failures >= _IN_A_ROW)
            if failure is None:
                self._answered_at_s = probe.now()
                self._answers_s.append(self._answered_at_s - due_s)
            elif must_wait:
                await self._wait(failure.wait_s, due_s)
            self._busy_s += probe.now() - due_s
        if self._unanswered and not must_wait:
            await self._send(None, probe.now())

    def _wants_another(self) -> bool:
        sent, is_early = self._sent, probe.now() < self._end_s
        has_time = not self._plan.requests and sent < self._plan.most and (is_early or sent % self._prompts > 0)
        if sent >= self._fewest and not has_time:
            self._over.set()
        return not self._over.is_set()

    async def _wait(self, asked_s: float, due_s: float) -> None:
        self._waiting += 1
        if self._waiting == self._users and asked_s and probe.now() + asked_s > self._answered_at_s + _PATIENCE_S:
            self._over.set()
        if self._wants_another():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._over.wait(), max(asked_s, due_s + median(self._answers_s) - probe.now()))
        self._waiting -= 1


async def _at_a_rate(send: Send, plan: LoadPlan, rate: float, prompts: int) -> float:
    """Sends Poisson arrivals. Returns the time that they span, stretched by as much as the answers fell behind."""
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
