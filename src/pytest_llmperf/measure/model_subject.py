"""Timing a loaded model."""

import random
from collections.abc import Callable, Sequence
from time import perf_counter

from pytest_llmperf.backends.protocol import SEED, Engine, Request
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.samples import Memory, Trial, Unit
from pytest_llmperf.records.workload import Workload

__tracebackhide__ = True


class ModelSubject:
    unit: Unit = "tokens"

    def __init__(self, name: str, engine: Engine, workload: Workload) -> None:
        self.name = name
        self.batch_size = workload.batch_size
        self.warmup_tokens = engine.warmup_tokens
        self._engine = engine
        self._workload = workload
        lengths = workload.prompt_tokens or [len(row) for row in self._tokenize()]
        self.prompt_tokens: int | None = sum(lengths)
        if not min(lengths):
            raise InputError("The tokenizer made no tokens of this text. Check tokenizer=, or give prompt_tokens=.")
        needed = max(lengths) + workload.new_tokens
        if engine.context is not None and needed > engine.context:
            raise InputError(
                f"{max(lengths):,} prompt tokens and {workload.new_tokens:,} new ones do not fit the context of "
                f"{engine.context:,}. Shorten the workload, or load the model with context={needed}."
            )
        self._ids = varied_prompts(lengths, engine.vocabulary_size) if workload.prompt_tokens else None

    def prepare(self) -> None:
        self._engine.reset()

    def generate(self) -> Sequence[float]:
        workload = self._workload
        times: list[float] = []
        start = perf_counter()
        request = Request(self._ids or self._tokenize(), workload.new_tokens, workload.generate)
        self._engine.generate(request, lambda _ids: times.append(perf_counter() - start))
        if len(times) < workload.new_tokens:
            raise InvalidMeasurementError(
                "short_output",
                f"The model stopped after {len(times)} of {workload.new_tokens} tokens. Look for a limit such as "
                "max_time or stop_strings in its generation config, or lower new_tokens.",
            )
        return times

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        return self._engine.peak_memory(generate)

    def describe(self) -> Setup:
        return self._engine.describe()

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        return ()

    def close(self) -> None:
        """The engine belongs to the pool."""

    def _tokenize(self) -> list[Sequence[int]]:
        text = self._workload.text
        assert text is not None
        return [self._engine.tokenize(text) for _ in range(self.batch_size)]


def varied_prompts(lengths: Sequence[int], vocabulary_size: int) -> list[list[int]]:
    """The same ids in every process. One repeated token would flatter a mixture of experts, or speculation.

    They avoid both ends of the vocabulary, where the special tokens lie.
    """
    draw = random.Random(SEED).random  # The one method whose sequence Python keeps from release to release.
    return [[int(vocabulary_size * (0.15 + 0.65 * draw())) for _ in range(length)] for length in lengths]
