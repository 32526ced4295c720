"""Timing a loaded model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_llmperf.backends.protocol import Engine, Reply, Request, Server
from pytest_llmperf.machine import probe
from pytest_llmperf.machine.source import digest_of
from pytest_llmperf.measure import chunks
from pytest_llmperf.measure.answers import predictions, values
from pytest_llmperf.measure.lengths import LengthsMet, varied_prompts
from pytest_llmperf.measure.subject import PROFILED_TOKENS, ReadAnswer, Seen
from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.errors import InvalidMeasurementError, PromptError
from pytest_llmperf.records.measurement import Kind, Setup
from pytest_llmperf.records.samples import Memory, Trial, Unit
from pytest_llmperf.records.workload import Workload

__tracebackhide__ = True

_TOKENS_AT_NEW_LENGTHS, _OPENING_TOKENS = 9, 3
_FIRST_ANSWER_DIFFERS = (
    "The first answer differs from the later ones from its start. Look for state that a generation leaves behind."
)
_IF_IT_ENDS = ' If the answer is meant to end, as under a grammar, give new_tokens="natural".'


class ModelSubject:
    kind: Kind = "stream"
    unit: Unit = "tokens"
    items: int | None = None
    audio_s: float | None = None
    seen = Seen()

    def __init__(self, name: str, engine: Engine, workload: Workload, met: LengthsMet | None = None) -> None:
        self.name = name
        self.batch_size = workload.batch_size
        self.cached_tokens: int | None = None
        self.warmup_tokens = engine.warmup_tokens
        self.profiled_tokens: int | None = min(workload.new_tokens, PROFILED_TOKENS)
        self.server: Server | None = engine if isinstance(engine, Server) else None
        self.keeps_its_answers = self.server is None
        self._engine = engine
        self._workload = workload
        self._met = met or LengthsMet()
        self._steps: list[Sequence[int]] = []
        self._first_steps: list[list[int]] | None = None
        self._reply = Reply()
        self._left_cache = False
        self._unstreamed: int | None = None
        self._reported_lengths: Counter[int | None] = Counter()
        self._lengths = lengths = workload.prompt_tokens or [len(row) for row in self._tokenize()]
        self.prompt_tokens: int | None = sum(lengths)
        if not min(lengths):
            raise PromptError("The tokenizer made no tokens of this text. Check tokenizer=, or give prompt_tokens=.")
        if workload.cached_tokens >= min(lengths):
            raise PromptError(
                f"cached_tokens={workload.cached_tokens:,} must be only a part of the prompt, which has "
                f"{min(lengths):,} tokens. Lower cached_tokens, or lengthen the prompt."
            )
        self._workload = workload = replace(workload, new_tokens=self._fitted(max(lengths), workload.new_tokens))
        self._ids = varied_prompts(lengths, engine.vocabulary_size) if workload.prompt_tokens else None
        self._met.note(self.batch_size, max(lengths), workload.new_tokens)

    def prepare(self) -> None:
        self._engine.reset()
        if cached := self._workload.cached_tokens:
            prefixes = [row[:cached] for row in self._ids or self._tokenize()]
            no_beams = {"num_beams": 1} if "num_beams" in self._workload.generate else {}
            self._engine.generate(Request(prefixes, 1, no_beams, cached_tokens=0), lambda _ids: None)

    def generate(self) -> Sequence[float]:
        wanted, steps = self._workload.new_tokens, self._steps
        times: list[float] = []

        def on_step(ids: Sequence[int]) -> None:
            times.append(probe.now() - start)
            steps.append(ids)

        steps.clear()
        start = probe.now()
        request = self.request(wanted)
        reply = self._engine.generate(request, on_step) or Reply()
        self._left_cache = request.cached_tokens is not None
        self._reported_lengths[reply.prompt_tokens] += 1
        # The usual length counts, since the tag that starts a server's prompt now and then takes a token more.
        if self._reported_lengths[reply.prompt_tokens] == max(self._reported_lengths.values()):
            self.prompt_tokens = reply.prompt_tokens or self.prompt_tokens
            self.cached_tokens = reply.cached_tokens if request.cached_tokens else reply.cached_tokens or None
        self._reply, self._first_steps = reply, self._first_steps or self._opening()
        if reply.in_chunks:
            times, self.seen = chunks.token_times(times, reply)
            self.unit = "chunks" if self.seen.in_chunks else "tokens"
            self._unstreamed = reply.new_tokens if self.seen.in_chunks else None
            return times
        if steps and len(steps[0]) > self._workload.batch_size:  # Several sequences are returned for each prompt.
            self.batch_size, self.seen = len(steps[0]), Seen(counted_so_since=2)
        if len(times) < (1 if self._workload.natural else wanted):
            natural = "" if self._workload.natural or self.batch_size > 1 else _IF_IT_ENDS
            raise InvalidMeasurementError(
                "short_output",
                f"The model stopped after {len(times)} of {wanted} tokens.{natural} Look for a limit such as "
                "max_time or stop_strings in its generation config, or lower new_tokens.",
            )
        return times

    def output(self) -> str | None:
        if Request((), 0, self._workload.generate).sampler()[0] is not None or not any(self._steps):
            return None
        return digest_of(str([[int(id_) for id_ in step] for step in self._steps]).encode())

    def take_answer(self) -> ReadAnswer:
        """A server's prompt starts with a new tag each time, so only a loop in its answers can be told."""
        text = "".join(piece.text for piece in self._reply.pieces if piece)
        return lambda: Answers(variety=values.variety(text)) if self.server else None

    def predict(self) -> Answers | None:
        if self.server:
            return predictions.of_a_server(self.server)
        return predictions.of_a_model(self._engine, self._workload, self._met)

    def at_new_lengths(self) -> "ModelSubject | None":
        tokens, longest = min(self._workload.new_tokens, _TOKENS_AT_NEW_LENGTHS), max(self._lengths)
        length = self._met.fresh_prompt(self._workload.batch_size, longest, tokens, self._engine.context)
        if length is None or tokens < 2 or not any(self._steps):  # No server is sent work that was not asked for.
            return None
        lengths = tuple(max(each + length - longest, 1) for each in self._lengths)
        workload = replace(
            self._workload,
            prompt=None,
            messages=None,
            prompt_tokens=lengths,
            new_tokens=tokens,
            cached_tokens=0,
            natural=False,
        )
        return ModelSubject(self.name, self._engine, workload, self._met)

    def run_profiled(self, on_token: Callable[[], None]) -> None:
        self._engine.generate(self.request(self.profiled_tokens or 1), lambda _ids: on_token())

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        self._drop_cache()
        return self._engine.peak_memory(generate)

    def describe(self) -> Setup:
        return self._engine.describe()

    def require_real_work(self, first_call: Trial, trials: Sequence[Trial]) -> None:
        """An engine reports its own cache hits while it generates."""

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        asked, most = self._workload.cached_tokens, self._workload.new_tokens
        if self.output() and self._first_steps != self._opening():
            return (_FIRST_ANSWER_DIFFERS,)
        if self._workload.natural and any(len(trial.waits_us) >= most for trial in trials):
            return (f'An answer was cut off at {most:,} tokens. generate={{"max_tokens": ...}} sets that limit.',)
        if self._unstreamed:
            return (
                f"The server counts {self._unstreamed:,} tokens, far more than it streamed, as when it hides its "
                "reasoning. The speed is therefore given in chunks.",
            )
        if self.cached_tokens is None or 2 * self.cached_tokens >= asked:
            return ()
        return (f"Only {self.cached_tokens:,} of the {asked:,} cached_tokens came from the engine's cache.",)

    def close(self) -> None:
        """The engine belongs to the pool."""
        self._drop_cache()
        getattr(self._engine, "forget", lambda: None)()

    def _drop_cache(self) -> None:
        if self._left_cache and self._engine.model is not None:
            self._engine.reset()
        self._left_cache = False

    def request(self, new_tokens: int | None = None) -> Request:
        workload = self._workload
        return Request(
            self._ids or self._tokenize(),
            new_tokens or workload.new_tokens,
            workload.generate,
            workload.cached_tokens or None,
            workload.natural,
        )

    def _fitted(self, prompt_tokens: int, new_tokens: int) -> int:
        """The number of tokens to generate. A natural answer is cut to the context, and any other must fit."""
        context = self._engine.context
        if context is not None and self._workload.natural:
            new_tokens = min(new_tokens, max(context - prompt_tokens, 1))
        if context is not None and prompt_tokens + new_tokens > context:
            raise PromptError(
                f"{prompt_tokens:,} prompt tokens and {new_tokens:,} new ones do not fit the context of "
                f"{context:,}. Shorten the workload, or load the model with context={prompt_tokens + new_tokens}."
            )
        return new_tokens

    def _opening(self) -> list[list[int]]:
        """The first tokens of the first sequence. Rounding changes a token now and then, but seldom one of so few."""
        return [[int(id_) for id_ in step[:1]] for step in self._steps[:_OPENING_TOKENS]]

    def _tokenize(self) -> list[Sequence[int]]:
        text = self._workload.text
        assert text is not None
        return [self._engine.tokenize(text) for _ in range(self._workload.batch_size)]
