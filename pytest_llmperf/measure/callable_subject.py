"""Timing a callable, sync or async, that returns an iterator of tokens or a finished value."""

import inspect
import sys
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

from pytest_llmperf.backends.protocol import Server
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.measure import event_loop, returned
from pytest_llmperf.measure.answers import values
from pytest_llmperf.measure.items import ItemClock
from pytest_llmperf.measure.subject import ReadAnswer, Seen
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.formulas import decode_waits_us
from pytest_llmperf.records.limits import MAX_ITEMS, whole_number
from pytest_llmperf.records.measurement import Kind, Setup
from pytest_llmperf.records.samples import Memory, Trial, Unit
from pytest_llmperf.records.workload import Messages, Workload

__tracebackhide__ = True

CALLABLE_KEYWORDS = ("prompts", "conversation", "prompt_tokens", "new_tokens", "batch_size", "items", "audio_s")
MAYBE_A_CACHE = "If a cache answers the repeats, clear it in setup=."
# Below this, a first call that is ten times slower is just Python warming up.
_SLOW_FIRST_CALL_US = 10_000
# No model answers within 1 ms. A small one on a GPU can finish a call sooner, but not within 0.1 ms.
_INSTANT_US, _INSTANT_ON_A_GPU_US = 1_000, 100
_ADVICE = {
    "cached_tokens": "Warm the function's cache in setup=.",
    **dict.fromkeys(("prompt", "messages"), "Give prompts=[...], and the callable gets each prompt as its argument."),
}


class CallableSubject:
    """The callable brings its own work. Its keywords only describe that."""

    kind: Kind = "stream"
    warmup_tokens = 0
    keeps_its_answers = False
    predict = None
    seen = Seen()
    server: Server | None = None
    cached_tokens: int | None = None
    profiled_tokens: int | None = None

    def __init__(
        self, function: Callable[..., Any], keywords: Mapping[str, Any], prompt: str | Messages | None = None
    ) -> None:
        for name in keywords.keys() - CALLABLE_KEYWORDS:
            advice = _ADVICE.get(name, "Pass it on inside the callable.")
            raise InputError(f"{name}= has no effect on a callable. {advice}")
        workload = Workload.from_keywords(keywords)
        self.name = name_of(function)
        self.unit: Unit = "items"
        self.batch_size = workload.batch_size
        self.prompt_tokens = sum(workload.prompt_tokens or ()) if "prompt_tokens" in keywords else None
        self.items = whole_number("items", keywords["items"], most=MAX_ITEMS) if "items" in keywords else None
        self.audio_s = workload.audio_s and workload.audio_s * workload.batch_size
        self._function, self._prompt = function, prompt
        self._least_tokens = workload.new_tokens if "new_tokens" in keywords and not workload.natural else 1
        self.is_async = self._has_run = self._in_threads = False
        self._weights: dict[str, int] = {}
        self._output: object = None

    def prepare(self) -> None:
        devices.synchronize()

    def start(self, chat: Messages | None = None) -> Any:
        """A pipeline may add its answer to the chat that it is given, so it gets a copy."""
        if (prompt := chat or self._prompt) is None:
            return self._function()
        return self._function(prompt if isinstance(prompt, str) else list(map(dict, prompt)))

    def generate(self) -> Sequence[float]:
        times = self.times_of(clock := self._call(ItemClock(self.name)))
        self._output = clock.output
        return times

    def times_of(self, clock: ItemClock) -> Sequence[float]:
        """The token times of a call that has ended. Raises if they would mislead."""
        times, self.seen = clock.stop()
        kind: Kind = "call" if clock.is_one_call else "stream"
        if self._has_run and kind != self.kind:
            raise InvalidMeasurementError(
                "unstable_workload",
                f"{self.name} returns a stream on some calls and a finished value on others. Check whether some calls "
                "return an error.",
            )
        self.kind, self._has_run = kind, True
        self.unit = "tokens" if clock.are_token_ids else "items"
        if kind == "stream" and self.items:
            raise InputError(f"items= is for a finished value, and {self.name} returns a stream. Leave out items=.")
        if kind == "stream" and clock.count < self._least_tokens:
            raise InvalidMeasurementError(
                "short_output" if times else "no_output",
                f"{self.name} gave {clock.count} {self.unit}, and at least {self._least_tokens} must come. Check that "
                'every call returns a new, complete stream. If the answer may end early, give new_tokens="natural".',
            )
        return times

    def output(self) -> None:
        """A callable may sample, so its output need not be the same every time."""

    def take_answer(self) -> ReadAnswer:
        """A stream without text or token ids gives nothing to compare."""
        output, self._output = self._output, None
        return lambda: values.of(output) if self.kind == "call" or output else None

    def at_new_lengths(self) -> None:
        """A callable chooses its own lengths."""

    def run_profiled(self, on_token: Callable[[], None]) -> None:
        self._call(ItemClock(self.name, on_token))

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """Known only for torch modules, which are found by watching one more call."""
        if "torch" not in sys.modules:
            return None
        from pytest_llmperf.backends.pytorch import memory

        modules, self._in_threads = memory.modules_run_by(generate)
        self._weights = memory.weight_bytes(modules)
        return memory.peak_of(modules, generate, in_threads=self._in_threads)

    def describe(self) -> Setup | None:
        return Setup("callable", weight_bytes=self._weights, in_threads=self._in_threads) if self._weights else None

    def require_real_work(self, first_call: Trial, trials: Sequence[Trial]) -> None:
        """Suspects a cache if the first call was slow, and the later ones are instant or bring all tokens at once."""
        cold_us, warm_us = first_call.whole_us - (first_call.queued_us or 0), median(each.whole_us for each in trials)
        has_lost_pace = sum(decode_waits_us(first_call)) > 10 * warm_us and not any(map(decode_waits_us, trials))
        instant_us = _INSTANT_ON_A_GPU_US if self.kind == "call" and devices.cuda_in_use() else _INSTANT_US
        if cold_us > _SLOW_FIRST_CALL_US and (warm_us < instant_us or has_lost_pace):
            raise InvalidMeasurementError(
                "cache_hit",
                f"{self.name} took {first_call.seconds * 1e3:.0f} ms on the first call and {warm_us / 1e3:.1f} ms "
                "after it, so a cache answers the repeats. Clear the cache in setup=. To time cache hits, warm the "
                "cache there instead.",
            )

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        cold_us, warm_us = first_call.waits_us[0], median(trial.waits_us[0] for trial in trials)
        if cold_us < max(10 * warm_us, _SLOW_FIRST_CALL_US):
            return ()
        return (
            f"{'It' if self.kind == 'call' else 'The first token'} took {cold_us / 1e3:.0f} ms on the first call and "
            f"{warm_us / 1e3:.1f} ms after it. {MAYBE_A_CACHE}",
        )

    def close(self) -> None:
        """What the callable holds is the user's."""

    def _call(self, clock: ItemClock) -> ItemClock:
        value = self.start()
        self.is_async = isinstance(value, AsyncIterable) or inspect.isawaitable(value)
        if self.is_async:
            event_loop.run(drain_async(value, clock))
        else:
            drain(value, clock)
        return clock


def drain(value: Any, clock: ItemClock) -> None:
    if not returned.is_stream(value):
        clock.end_call(value)
        returned.require_finished(value, clock.subject)
        return
    tick, items = clock.tick, iter(value)
    for item in items:
        tick(item, items)


async def drain_async(value: Any, clock: ItemClock) -> None:
    if not isinstance(value, AsyncIterable):
        value = await value
    if not isinstance(value, AsyncIterable):
        drain(value, clock)
        return
    async for item in value:
        await clock.tick_async(item, value)


def takes(function: Callable[..., Any], arguments: int) -> bool | None:
    """Whether `function` can be called with that many arguments, or `None` if it has no signature."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*[None] * arguments)
    except TypeError:
        return False
    return True


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return f"the callable {getattr(function, '__qualname__', type(function).__name__).replace('.<locals>', '')}"
