"""Timing a loaded model that embeds, reranks or transcribes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_llmperf.backends.protocol import Server, TaskEngine
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import probe
from pytest_llmperf.measure.answers import predictions, values
from pytest_llmperf.measure.subject import PROFILED_TOKENS, ReadAnswer, Seen
from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.measurement import Kind, Setup
from pytest_llmperf.records.our_text import PASSAGES
from pytest_llmperf.records.samples import Memory, Trial, Unit
from pytest_llmperf.records.workload import Workload

__tracebackhide__ = True


class TaskSubject:
    unit: Unit = "tokens"
    seen = Seen()
    server: Server | None = None
    warmup_tokens = 0
    keeps_its_answers = True
    cached_tokens: int | None = None

    def __init__(self, name: str, engine: TaskEngine, workload: Workload) -> None:
        self.name, self._engine, self._workload = name, engine, workload
        self._inputs = inputs = engine.inputs(workload)
        self.kind: Kind = "stream" if inputs.streams else "call"
        self.prompt_tokens, self.batch_size = inputs.prompt_tokens, inputs.rows
        self.items = None if workload.audio_s else inputs.rows
        self.audio_s = workload.audio_s and workload.audio_s * workload.batch_size
        self.profiled_tokens: int | None = min(workload.new_tokens, PROFILED_TOKENS) if inputs.streams else 1

    def prepare(self) -> None:
        self._engine.reset()

    def generate(self) -> Sequence[float]:
        times, wanted = list[float](), self._workload.new_tokens
        start = probe.now()
        self._run(wanted, lambda: times.append(probe.now() - start))
        if self._inputs.streams and len(times) < wanted:
            raise InvalidMeasurementError(
                "short_output", f"The model stopped after {len(times)} of {wanted} tokens. Lower new_tokens."
            )
        return times

    def output(self) -> None:
        """There is no digest, since the input is made up or the output is not tokens."""

    def take_answer(self) -> ReadAnswer:
        """Its answers to our own inputs are compared instead."""
        return lambda: None

    def predict(self) -> Answers | None:
        if self._workload.task == "transcribe":
            logits = getattr(self._engine, "logits", None)
            return predictions.of_logits(logits(predictions.STEPS)) if logits else None
        one = replace(self._workload, prompt=None, prompt_tokens=None, batch_size=1)
        try:
            inputs = [self._engine.inputs(replace(one, prompt=text)) for text in PASSAGES]
        except InputError:  # It has no tokenizer, or no room for them.
            inputs = [self._engine.inputs(replace(one, prompt_tokens=(predictions.STEPS,)))]
        found = values.of([each.run(1, lambda _ids: None) for each in inputs])
        return Answers(source="text" if inputs[1:] else "ids", numbers=found.numbers)

    def at_new_lengths(self) -> None:
        """Only decoding of text is timed at new lengths."""

    def run_profiled(self, on_token: Callable[[], None]) -> None:
        self._run(self.profiled_tokens or 1, on_token)

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        return self._engine.peak_memory(generate)

    def describe(self) -> Setup:
        return self._engine.describe()

    def require_real_work(self, first_call: Trial, trials: Sequence[Trial]) -> None:
        """These engines have no cache."""

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        return ()

    def close(self) -> None:
        """The engine belongs to the pool."""

    def _run(self, new_tokens: int, on_token: Callable[[], None]) -> None:
        self._inputs.run(new_tokens, lambda _ids: on_token())
        if not self._inputs.streams:
            devices.synchronize()
            on_token()
