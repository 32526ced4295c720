"""What a backend provides. It computes no metric and reads no clock."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

SEED = 0


@dataclass(frozen=True)
class Request:
    """One generation."""

    prompts: Sequence[Sequence[int]]
    """Token ids, one row for each sequence of the batch. Rows may differ in length."""
    new_tokens: int
    """To be generated in full, past any end of text."""
    sampling: Mapping[str, Any]
    """The user's `generate=`. Empty means greedy; otherwise sample from `SEED`, unless it names a `seed`."""


class Engine(Protocol):
    """A loaded model."""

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
        """Tokens to generate before the engine is in its steady mode. Usually 0."""

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        """Messages go through the chat template."""

    def reset(self) -> None:
        """Off the clock: forget the last generation, and wait until every device in use is idle."""

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> None:
        """Use the public generation path. Call `on_step` with each row's new id as soon as the host knows it.

        Raise `InvalidMeasurementError` if the times would mislead, such as after a cache hit.
        """

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """The weights plus the most that `generate()` adds. It is called off the clock, if at all."""

    def describe(self) -> Setup: ...

    def close(self) -> None:
        """Release the memory."""


class Backend(Protocol):
    """A module or an object. Importing it imports the engine."""

    def load(self, spec: ModelSpec) -> Engine:
        """Raise `InvalidMeasurementError` if the GPU was asked for and this build of the engine cannot use it."""

    def wrap(self, model: Any, tokenizer: Any) -> Engine:
        """Leave the user's object as it is, also on `close()`."""
