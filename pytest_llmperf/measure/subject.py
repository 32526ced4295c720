"""What the trial loop needs from the thing that it times."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pytest_llmperf.backends.protocol import Reply, Server
from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.measurement import Kind, Setup
from pytest_llmperf.records.samples import Memory, Trial, Unit

PROFILED_TOKENS = 4
"""How many tokens a model generates while its work is counted."""


ReadAnswer = Callable[[], Answers | None]


class Seen(NamedTuple):
    """What a generation showed beside the times of its tokens. `Trial` and `Process` say what each is."""

    end_s: float | None = None
    reasoning: int | None = None
    chunks: int | None = None
    characters: int | None = None
    counted_so_since: int = 1
    in_chunks: bool = False
    """The times are those of chunks, whose tokens are unknown."""


class Heard(NamedTuple):
    """The reply in an exchange, without its reasoning, and what it says of its prompt."""

    text: str
    prompt_tokens: int | None = None
    reused_tokens: int | None = None

    @classmethod
    def of(cls, reply: Reply) -> "Heard":
        text = "".join(piece.text for piece in reply.pieces if piece and not piece.is_reasoning)
        return cls(text, reply.prompt_tokens, reply.cached_tokens)


class Subject(Protocol):
    """A loaded model with its workload, or a callable."""

    name: str
    server: Server | None
    kind: Kind
    items: int | None
    audio_s: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    batch_size: int
    warmup_tokens: int
    unit: Unit
    """Known after the first generation, like the kind and the counts of tokens."""
    seen: Seen
    """What the last generation showed."""
    keeps_its_answers: bool
    """Whether changed answers fail a test that does not give `same_answers=`."""
    profiled_tokens: int | None
    """How many tokens `run_profiled()` generates, if it can be made shorter than a trial."""

    def prepare(self) -> None:
        """Off the clock: return with every device in use idle."""

    def generate(self) -> Sequence[float]:
        """Start the clock, and give the time at which each token was known on the host."""

    def output(self) -> str | None:
        """A digest of the last generation, if it should be the same every time."""

    def take_answer(self) -> ReadAnswer:
        """Hands over the last generation's answer. A subject that kept it would seem to use more memory."""

    @property
    def predict(self) -> Callable[[], Answers | None] | None:
        """A function that gets the subject's predictions for an input of our own, if it can take one."""

    def at_new_lengths(self) -> "Subject | None":
        """A subject with similar work at sequence lengths that this process has not met, if there can be one."""

    def run_profiled(self, on_token: Callable[[], None]) -> None:
        """One generation for the profilers."""

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None: ...

    def describe(self) -> Setup | None: ...

    def require_real_work(self, first_call: Trial, trials: Sequence[Trial]) -> None:
        """Raises if a cache answered the trials."""

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        """Doubts about these times that are no reason to refuse them."""

    def close(self) -> None: ...
