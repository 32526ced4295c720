"""What a backend provides. It computes no metric and reads no clock."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import psutil

from pytest_llmperf.backends.chat_chunks import Piece
from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.machine.process_trees import ServerFiles
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec, Task
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages, Workload

SEED = 0
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Request:
    """One generation."""

    prompts: Sequence[Sequence[int]]
    """Token ids, one row for each sequence of the batch. Rows may differ in length."""
    new_tokens: int
    """To be generated in full, past any end of text."""
    sampling: Mapping[str, Any]
    """The user's `generate=`. Empty means greedy; otherwise sample from `SEED`, unless it names a `seed`."""
    cached_tokens: int | None = None
    """So many leading tokens are in the cache that the last request left, and need no computing. With any number,
    even 0, leave this request's cache for the next. An engine that cannot do so computes everything."""
    may_stop: bool = False
    """End at the model's own end of text, so that `new_tokens` is only the most."""
    chat: Messages | None = None
    """For a server: messages to send unchanged. The length of the prompt is then only their number of words."""
    pixels: Any = None
    """What the engine's `process()` gave beside the token ids."""

    def sampler(self) -> tuple[int | None, dict[str, Any]]:
        """The seed, or `None` for greedy decoding, and the rest of `sampling`."""
        arguments = dict(self.sampling)
        seed = arguments.pop("seed", SEED)
        sampled = arguments.pop("do_sample", any(name in arguments for name in _SAMPLING))
        if sampled and arguments.get("temperature") != 0:
            return seed, arguments
        return None, {name: value for name, value in arguments.items() if name not in _SAMPLING}

    def only_prompt(self, backend: str) -> Sequence[int]:
        """For a backend that takes no batch."""
        if len(self.prompts) > 1:
            raise InputError(
                f"The {backend} backend generates one sequence at a time, and this workload has {len(self.prompts)}. "
                "Leave out batch_size=, and give prompt_tokens= one length."
            )
        return self.prompts[0]


@dataclass(frozen=True)
class Reply:
    """What an engine knows only once it has generated. `None` is unknown."""

    cached_tokens: int | None = None
    """How many tokens of the prompt came from the engine's cache."""
    prompt_tokens: int | None = None
    """The real length of the prompt, if a server tokenized it."""
    in_chunks: bool = False
    """A step may have held any number of tokens. The engine has then checked that the output is complete."""
    new_tokens: int | None = None
    """The number of generated tokens, reasoning included."""
    pieces: Sequence[Piece | None] = ()
    """What each of those steps held. `None` is one that turned out to hold no token."""
    reasoning_tokens: int = 0
    """How many of `new_tokens` were reasoning, whether or not the steps held it."""
    counted_so_since: int = 1
    """The earliest edition of `COUNTING` that would have given the same `new_tokens`."""


class Engine(Protocol):
    """A loaded model. One that keeps anything from one measurement for the next also has `forget()`.

    One whose answers can be compared has `force(request, tokens)`. It decodes those tokens after the request's one
    prompt, with its cache, and returns the logits before each.

    One that can hold a conversation has `detokenize(ids)`, which leaves out special tokens. One that takes images has
    `process(chats)`, which gives their token ids and the `pixels` of a request, and `around_encoder(mark)`.
    """

    @property
    def model(self) -> Any:
        """The engine's own object."""

    @property
    def tokenizer(self) -> Any:
        """The engine's own tokenizer."""

    @property
    def context(self) -> int | None:
        """The most tokens that one sequence can hold, or `None` if there is no known limit."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def warmup_tokens(self) -> int:
        """Tokens still to generate before the engine is in its steady mode. Usually 0."""

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        """Messages go through the chat template."""

    def reset(self) -> None:
        """Off the clock: forget the last generation, and wait until every device in use is idle."""

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply | None:
        """Use the public generation path. Call `on_step` with each row's new id as soon as the host knows it.

        An engine that is told no ids calls it with none.
        Raise `InvalidMeasurementError` if the times would mislead, such as after a cache hit.
        """

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """The weights plus the most that `generate()` adds. It is called off the clock, if at all."""

    def describe(self) -> Setup: ...

    def close(self) -> None:
        """Release the memory."""


@dataclass(frozen=True)
class Inputs:
    """The inputs of one trial of a `TaskEngine`."""

    run: Callable[[int, Callable[[Sequence[int]], None]], object]
    """Runs the model from raw input to result. If it `streams`, it makes that many tokens and reports each step."""
    rows: int
    prompt_tokens: int | None = None
    streams: bool = False


class TaskEngine(Protocol):
    """A loaded model that takes no `Request`. The other members are as in `Engine`.

    One for speech whose answers can be compared has `logits(steps)`, for made-up audio.
    """

    task: Task
    model: Any

    @property
    def tokenizer(self) -> Any: ...

    def inputs(self, workload: Workload) -> Inputs: ...

    def reset(self) -> None: ...

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None: ...

    def describe(self) -> Setup: ...

    def close(self) -> None: ...


Send = Callable[[Request, Callable[[bytes], None]], Awaitable[Failure | None]]
"""Sends a request, and hands over each part of the answer unparsed. Returns `None` unless the request failed."""


@runtime_checkable
class Server(Protocol):
    """What an engine has beyond `Engine` if another process does its work."""

    @property
    def tag(self) -> str:
        """Random words that start each prompt, so that no cache has seen it. `reset()` draws new ones."""

    def many_at_once(self) -> AbstractAsyncContextManager[Send]: ...

    def read(self, request: Request, parts: Iterable[bytes], on_step: Callable[[], None]) -> Reply:
        """Parses an answer from `many_at_once()`. It calls `on_step` for each chunk before it takes the next part."""

    def ask(self, prompt: str, new_tokens: int) -> tuple[str, Sequence[Sequence[tuple[str, float]]]]:
        """The greedy answer and, if the server gives them, the likeliest tokens and log-probabilities of each step."""

    def begin_report(self) -> None: ...

    def end_report(self) -> dict[str, float]:
        """What the server has reported about its own work since `begin_report()`."""

    def sparing_its_cache(self, generate: Callable[[], object]) -> AbstractContextManager[None]:
        """Keeps generations from growing the server's prompt cache. It calls `generate` to see if there is one."""

    def processes(self) -> list[psutil.Process]:
        """The server's processes, as far as they are visible on this machine."""

    def loaded(self) -> ServerFiles | None: ...

    def require_alive(self) -> None: ...


def task_of(engine: Engine | TaskEngine) -> Task:
    return getattr(engine, "task", "generate")


class Backend(Protocol):
    """A module or an object. Importing it imports the engine."""

    def load(self, spec: ModelSpec) -> Engine | TaskEngine:
        """Raise `InvalidMeasurementError` if the GPU was asked for and this build of the engine cannot use it."""

    def wrap(self, model: Any, tokenizer: Any) -> Engine | TaskEngine:
        """Leave the user's object as it is, also on `close()`."""


def not_a_model(model: object) -> InputError:
    """The error for an object that `wrap()` cannot time."""
    return InputError(
        f"wrap() takes the model object of one of the backends, not a {type(model).__name__}. To time anything else, "
        "give measure() a function, such as lambda: model(inputs)."
    )
