"""Timing a loaded model."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

from pytest_llmperf.backends.protocol import SEED, Engine, Request
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.samples import Memory, Trial, Unit
from pytest_llmperf.records.workload import Workload

__tracebackhide__ = True

_UNSEEN_TOKENS = 9
_REHEARSED_TOKENS = 4


class ModelSubject:
    unit: Unit = "tokens"

    def __init__(self, name: str, engine: Engine, workload: Workload, met: LengthsMet | None = None) -> None:
        self.name = name
        self.batch_size = workload.batch_size
        self.warmup_tokens = engine.warmup_tokens
        self.rehearsed_tokens: int | None = min(workload.new_tokens, _REHEARSED_TOKENS)
        self._engine = engine
        self._workload = workload
        self._met = met or LengthsMet()
        self._steps: list[Sequence[int]] = []
        self._lengths = lengths = workload.prompt_tokens or [len(row) for row in self._tokenize()]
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
        self._met.note(self.batch_size, max(lengths), workload.new_tokens)

    def prepare(self) -> None:
        self._engine.reset()

    def generate(self) -> Sequence[float]:
        wanted, steps = self._workload.new_tokens, self._steps
        times: list[float] = []

        def on_step(ids: Sequence[int]) -> None:
            times.append(perf_counter() - start)
            steps.append(ids)

        steps.clear()
        start = perf_counter()
        self._engine.generate(self._request(wanted), on_step)
        if len(times) < wanted:
            raise InvalidMeasurementError(
                "short_output",
                f"The model stopped after {len(times)} of {wanted} tokens. Look for a limit such as "
                "max_time or stop_strings in its generation config, or lower new_tokens.",
            )
        return times

    def output(self) -> str | None:
        if Request((), 0, self._workload.generate).sampler()[0] is not None:
            return None
        return hashlib.sha256(str([[int(id_) for id_ in step] for step in self._steps]).encode()).hexdigest()[:12]

    def at_unseen_lengths(self) -> "ModelSubject | None":
        tokens, longest = min(self._workload.new_tokens, _UNSEEN_TOKENS), max(self._lengths)
        length = self._met.fresh_prompt(self.batch_size, longest, tokens, self._engine.context)
        if length is None or tokens < 2:
            return None
        lengths = tuple(max(each + length - longest, 1) for each in self._lengths)
        workload = replace(self._workload, prompt=None, messages=None, prompt_tokens=lengths, new_tokens=tokens)
        return ModelSubject(self.name, self._engine, workload, self._met)

    def rehearse(self, on_token: Callable[[], None]) -> None:
        self._engine.generate(self._request(self.rehearsed_tokens or 1), lambda _ids: on_token())

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        return self._engine.peak_memory(generate)

    def describe(self) -> Setup:
        return self._engine.describe()

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        return ()

    def close(self) -> None:
        """The engine belongs to the pool."""

    def _request(self, new_tokens: int) -> Request:
        return Request(self._ids or self._tokenize(), new_tokens, self._workload.generate)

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
