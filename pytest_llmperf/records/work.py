"""The count of a generation's work. Time jitters, and the work behind it hardly does."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from pytest_llmperf.records.samples import Record

Phase = Literal["prefill", "decode"]
"""All up to the first token; and one later token, on average."""
PHASES: tuple[Phase, ...] = ("prefill", "decode")

Quantity = Annotated[float, Meta(ge=0, le=1e18)]
Row = tuple[Quantity, Quantity, Quantity, Quantity]
"""Calls and amount in prefill, then the same for a decoded token. An amount is microseconds, or bytes."""
Table = dict[str, Row]
Stacks = tuple[tuple[Annotated[int, Meta(ge=0, le=1000)], str, Quantity, Quantity], ...]
"""A call tree, callers first. A row has a depth, a function, and its own microseconds in prefill and in a token."""
MATH_FALLBACK = "math fallback"
UNLISTED = "(largest unlisted)"
"""The row that bounds whatever was cut from a table. A table without it is complete."""


class Totals(Record, frozen=True):
    """Of one phase. `None` is what the engine, or the profiler, does not tell."""

    python_calls: Quantity | None = None
    python_us: Quantity | None = None
    """With the native code that Python called or waited for."""
    operators: Quantity | None = None
    operator_us: Quantity | None = None
    allocated_bytes: Quantity | None = None
    flops: Quantity | None = None
    """In matrix products, convolutions and attention."""
    moved_bytes: Quantity | None = None
    """What the operators that compute were given."""
    kernels: Quantity | None = None
    gpu_us: Quantity | None = None
    syncs: Quantity | None = None
    copies: Quantity | None = None
    """Between host and device."""


class Work(Record, frozen=True, kw_only=True):
    prefill: Totals = Totals()
    decode: Totals = Totals()
    decoded_tokens: int = 0
    """How many the figures of decoding are the average of. Older files do not say."""
    varies: bool = False
    """The counts differed from one pass to the next, as with threads, so they settle nothing."""
    in_threads: bool = False
    """The operators of all threads were counted, and not only the calling one's."""
    attention: str | None = None
    """The kernel that torch chose for scaled dot-product attention."""
    bandwidth_bytes_per_s: Quantity | None = None
    """Of the memory that holds the weights, as measured."""
    modules: Table = {}
    functions: Table = {}
    """Each with what it spent in torch, numpy and the standard library, so the rows add up to the whole."""
    operators: Table = {}
    kernels: Table = {}
    allocations: Table = {}
    stacks: Annotated[Stacks, Meta(max_length=1000)] = ()
    details: dict[str, str] = {}
    """For a function: who calls it, and where its time goes. A baseline does without."""
    notes: tuple[str, ...] = ()

    def totals(self, phase: Phase) -> Totals:
        return self.prefill if phase == "prefill" else self.decode


def are_comparable(old: Work, new: Work) -> bool:
    """Whether a difference of their counts means anything."""
    return not (old.varies or new.varies) and old.in_threads == new.in_threads


def cost(row: Row, phase: Phase) -> tuple[float, float]:
    """Calls and amount."""
    return (row[0], row[1]) if phase == "prefill" else (row[2], row[3])


def with_callees(own: Mapping[tuple[str, ...], Any]) -> dict[tuple[str, ...], Any]:
    """Each call path's time with that of its callees, from its own time. The empty path gets the total."""
    whole: dict[tuple[str, ...], Any] = defaultdict(float)
    for path, time in own.items():
        for length in range(len(path) + 1):
            whole[path[:length]] += time
    return whole
