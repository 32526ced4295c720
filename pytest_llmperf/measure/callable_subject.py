"""Timing a callable that returns an iterator, or an async iterator, of tokens."""

import inspect
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from statistics import median
from typing import Any

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.measure.event_loop import EventLoop
from pytest_llmperf.measure.items import ItemClock
from pytest_llmperf.measure.subject import Seen
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.metrics import decode_waits_us
from pytest_llmperf.records.samples import Memory, Trial, Unit
from pytest_llmperf.records.workload import Workload

__tracebackhide__ = True

DESCRIBING_KEYWORDS = ("prompt_tokens", "new_tokens", "batch_size")
# Below this, a first call that is ten times slower is just Python warming up.
_SLOW_FIRST_CALL_US = 10_000
# No model answers within this.
_INSTANT_US = 1_000


class CallableSubject:
    """The callable brings its own work. Its keywords only describe that."""

    warmup_tokens = 0
    seen = Seen()
    cached_tokens: int | None = None
    profiled_tokens: int | None = None

    def __init__(self, function: Callable[[], Any], keywords: Mapping[str, Any]) -> None:
        for name in keywords.keys() - DESCRIBING_KEYWORDS:
            advice = "Warm its cache in setup=." if name == "cached_tokens" else "Pass it on inside the callable."
            raise InputError(f"{name}= has no effect on a callable. {advice}")
        workload = Workload.from_keywords(keywords)
        self.name = _name(function)
        self.unit: Unit = "items"
        self.batch_size = workload.batch_size
        self.prompt_tokens = sum(workload.prompt_tokens or ()) if "prompt_tokens" in keywords else None
        self._least_tokens = workload.new_tokens if "new_tokens" in keywords else 1
        self._function = function
        self._loop: EventLoop | None = None
        self._weights: dict[str, int] = {}

    def prepare(self) -> None:
        devices.synchronize()

    def generate(self) -> Sequence[float]:
        clock = ItemClock(self.name)
        self._call(clock)
        times, self.seen = clock.stop()
        self.unit = "tokens" if clock.are_token_ids else "items"
        if clock.count < self._least_tokens:
            raise InvalidMeasurementError(
                "short_output" if times else "no_output",
                f"{self.name} gave {clock.count} {self.unit}, and at least {self._least_tokens} must come. "
                "Check that it makes a new, complete stream on every call.",
            )
        return times

    def output(self) -> None:
        """Whether a callable samples is unknown."""

    def at_unseen_lengths(self) -> None:
        """A callable chooses its own lengths."""

    def run_profiled(self, on_token: Callable[[], None]) -> None:
        self._call(ItemClock(self.name, on_token))

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """Known only for torch modules, which are found by watching one more call."""
        if "torch" not in sys.modules:
            return None
        from pytest_llmperf.backends.pytorch import memory

        modules, in_this_thread = memory.modules_run_by(generate)
        self._weights = memory.weight_bytes(modules)
        # The count on a CPU sees only the calling thread's tensors.
        if set(self._weights) == {"cpu"} and not in_this_thread:
            return None
        return memory.peak(self._weights, generate)

    def describe(self) -> Setup | None:
        return Setup("callable", weight_bytes=self._weights) if self._weights else None

    def require_real_work(self, first_call: Trial, trials: Sequence[Trial]) -> None:
        """The first call took its time, and the others none; or it had a pace, and they come at once and far sooner."""
        cold_us, warm_us = first_call.whole_us - (first_call.queued_us or 0), median(each.whole_us for each in trials)
        has_lost_pace = sum(decode_waits_us(first_call)) > 10 * warm_us and not any(map(decode_waits_us, trials))
        if cold_us > _SLOW_FIRST_CALL_US and (warm_us < _INSTANT_US or has_lost_pace):
            raise InvalidMeasurementError(
                "cache_hit",
                f"{self.name} took {first_call.seconds * 1e3:.0f} ms on the first call and {warm_us / 1e3:.1f} ms "
                "after it, so a cache answers the repeats. Clear it in setup=, or warm it there if it is to be timed.",
            )

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        cold_us, warm_us = first_call.waits_us[0], median(trial.waits_us[0] for trial in trials)
        if cold_us < max(10 * warm_us, _SLOW_FIRST_CALL_US):
            return ()
        return (
            f"The first token took {cold_us / 1e3:.0f} ms on the first call and {warm_us / 1e3:.1f} ms after it. "
            "If a cache answers the repeats, clear it in setup=.",
        )

    def close(self) -> None:
        if self._loop:
            self._loop.close()

    def _call(self, clock: ItemClock) -> None:
        stream = self._function()
        if isinstance(stream, AsyncIterable) or inspect.isawaitable(stream):
            self._loop = self._loop or EventLoop()
            self._loop.run(self._drain_async(stream, clock))
        else:
            self._drain(stream, clock)

    def _drain(self, stream: Any, clock: ItemClock) -> None:
        if isinstance(stream, Sized) or not isinstance(stream, Iterable):
            raise InputError(
                f"{self.name} returned a {type(stream).__name__}, which cannot say when each token came. "
                "Return an iterator that yields tokens as they are made."
            )
        tick, items = clock.tick, iter(stream)
        for item in items:
            tick(item, items)

    async def _drain_async(self, stream: Any, clock: ItemClock) -> None:
        if not isinstance(stream, AsyncIterable):
            stream = await stream
        if not isinstance(stream, AsyncIterable):
            self._drain(stream, clock)
            return
        async for item in stream:
            clock.tick(item, stream)


def _name(function: Callable[[], Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return f"the callable {getattr(function, '__qualname__', type(function).__name__).replace('.<locals>', '')}"
