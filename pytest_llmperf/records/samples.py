"""What one process observed. Raw values only: every metric is derived from them."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from statistics import median
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pytest_llmperf.records.limits import (
    MAX_BATCH_SIZE,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    MAX_PROMPTS,
    MAX_STAGES,
    MAX_TRIALS,
    MAX_WAIT_US,
)

Microseconds = Annotated[int, Meta(ge=0, le=MAX_WAIT_US)]
Seconds = Annotated[float, Meta(ge=0, le=2**31)]
PromptTokens = Annotated[int, Meta(ge=0, le=MAX_PROMPT_TOKENS)]
Amount = Annotated[float, Meta(ge=0, le=2**31)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Unit = Literal["tokens", "items", "chunks"]
VARIED_OUTPUT = "varies"
COUNTING = 3
"""The version of the rules for what counts as a token. Raise it whenever a release counts some output differently."""


class Record(Struct, frozen=True, omit_defaults=True):
    """Frozen, checked when it is read from a file, and written without its defaults."""


class LoadSummary(Record, frozen=True, kw_only=True):
    """Requests that overlapped: those of a whole run, or of a slice of it. Times are of those that did not fail."""

    requests: Annotated[int, Meta(ge=1, le=2**62)]
    seconds: Annotated[float, Meta(ge=1e-9, le=2**31)]
    failed: Annotated[dict[str, Count], Meta(max_length=MAX_STAGES)] = {}
    """By reason."""
    tokens: Count | None = None
    good: Count | None = None
    """How many met the `slo`."""
    ttft_s: Seconds | None = None
    ttft_p95_s: Seconds | None = None
    latency_s: Seconds | None = None
    latency_p95_s: Seconds | None = None
    tokens_per_second: Amount | None = None
    token_gap_p95_s: Seconds | None = None
    """Of each request's longest wait between two tokens."""
    spread_us: Annotated[tuple[Microseconds, ...], Meta(max_length=101)] = ()
    """Of a whole run, the latency at evenly spaced percentiles from 0 to 100."""

    def __post_init__(self) -> None:
        if self.answered < 0:
            raise ValueError("more requests failed than were sent")

    @property
    def answered(self) -> int:
        return self.requests - sum(self.failed.values())

    @property
    def requests_per_second(self) -> float:
        return self.answered / self.seconds

    @property
    def output_tokens_per_second(self) -> float | None:
        return None if self.tokens is None else self.tokens / self.seconds

    @property
    def goodput_per_second(self) -> float | None:
        return None if self.good is None else self.good / self.seconds


class Exchange(Record, frozen=True):
    """One message of a conversation with its reply, as medians. A figure that is unknown is `None`."""

    ttft_s: Seconds | None = None
    tokens_per_second: Amount | None = None
    prompt_tokens: Count | None = None
    reused_tokens: Count | None = None
    """How many of those came from a cache."""


class Trial(Record, frozen=True, kw_only=True):
    """One warm generation. A call that returns a finished value has one wait, which is all of its time."""

    start_us: Count | None = None
    """When it began, counted from the start of the measurement's first call in its process."""
    turn: Count | None = None
    """The trials of one turn of a pair, or of the variants of a `compare()`, ran next to each other."""
    prompt: Count | None = None
    """Which of the measurement's prompts it answered, counted from 0."""
    prompt_tokens: Count | None = None
    """Of that prompt."""
    reused_tokens: Count | None = None
    """In a conversation, how many of those came from a cache."""
    depth: PromptTokens | None = None
    """In a sweep, the tokens of context that it started from. Its first wait then includes filling the cache."""
    met_before: Count = 0
    """In a sweep, how many of its sequence lengths the process had met already."""
    probe_us: Microseconds | None = None
    """The host probe, timed beside this trial."""
    cpu_us: Count | None = None
    """CPU time used by the process, by all that it started, and by a server on this machine that can be seen."""
    queued_us: Count | None = None
    """Time that their threads were ready to run and waited for a core."""
    inferred_us: Count | None = None
    """The part of that which may also be sleep: the most that threads which ended within the trial can have waited.

    `None` where nothing is known of how much the counters cover.
    """
    millijoules: Count | None = None
    """Used by the GPUs, if no other program was on them."""
    stages_us: Annotated[dict[str, Count], Meta(max_length=MAX_STAGES)] = {}
    """The time in each part that a pipeline marked."""
    reasoning: Count | None = None
    """How many of its tokens came before the answer began. `None` where that cannot be seen, as in token ids."""
    chunks: Count | None = None
    """How many held the tokens, if a server sent them."""
    characters: Count | None = None
    """Of all of its text, where what is counted is not tokens."""
    tail_us: Microseconds | None = None
    """For a callable, from the last token until its iterator ended."""
    under_load: LoadSummary | None = None
    """The trial is then a slice of a run, and its one wait is that of a usual request."""
    waits_us: Annotated[tuple[Microseconds, ...], Meta(min_length=1, max_length=MAX_NEW_TOKENS)]
    """The wait for each token (each step, in a batch), starting with the first."""

    @property
    def whole_us(self) -> int:
        return sum(self.waits_us) + (self.tail_us or 0)

    @property
    def queued_share(self) -> float:
        """Always below 1, although several threads can wait for longer in sum than the trial lasts."""
        return min((self.queued_us or 0) / max(self.whole_us, 1), 0.99)

    @property
    def seconds(self) -> float:
        return self.whole_us / 1e6

    @property
    def token_times_s(self) -> tuple[float, ...]:
        return tuple(time_us / 1e6 for time_us in accumulate(self.waits_us))


Trials = Annotated[tuple[Trial, ...], Meta(max_length=MAX_TRIALS)]


def by_prompt(trials: Iterable[Trial]) -> dict[int | None, list[Trial]]:
    groups: dict[int | None, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.prompt, []).append(trial)
    return groups


def to_waits_us(token_times_s: Iterable[float]) -> tuple[int, ...]:
    """Times are rounded before they are subtracted, so that rounding does not add up over a long output."""
    times_us = [0, *(round(time_s * 1e6) for time_s in token_times_s)]
    return tuple(later - earlier for earlier, later in pairwise(times_us))


IN_A_SERVER = "resident in the server"


class Memory(Record, frozen=True):
    """The model's weights plus the most that a generation adds."""

    peak_bytes: Count
    source: str
    """How it was counted, and on what kind of device. Unlike sources are never compared."""


class Health(Record, frozen=True):
    """The state of the machine while a process measured. `None` is unknown."""

    cores: Count | None = None
    """Usable ones, by affinity and quota."""
    threads: Count | None = None
    """That the engine computes with."""
    other_cores: Amount | None = None
    """Of the cores that we may run on, how many other programs kept busy."""
    stolen_cores: Amount | None = None
    """Likewise, how many the hypervisor gave to other guests."""
    cpu_pressure: Amount | None = None
    """The share of the time in which some task waited for a core."""
    quota_stall: Amount | None = None
    """The share of scheduler periods in which the CPU quota ran out."""
    swapping: bool | None = None
    tracer: str | None = None
    """A debugger, profiler or coverage tool that was active."""
    gpu_users: Count | None = None
    """Other programs on the GPUs in use."""
    gpu_throttle: tuple[str, ...] | None = None
    """Why the GPU lowered its clock."""
    power_limit_w: Count | None = None


class Process(Record, frozen=True, kw_only=True):
    """The trials of one measurement in one process. They share its noise, so this is the unit of sampling."""

    prompt_tokens: Count | None = None
    """As the engine saw them, summed over a batch, without padding. Of several prompts, the median."""
    cached_tokens: Count | None = None
    """Of those, how many the engine took from its cache. `None` if none was asked for or taken."""
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)] = 1
    unit: Unit = "tokens"
    items: Count | None = None
    """How many texts, or other things, one call works through."""
    audio_s: Seconds | None = None
    """The speech in one trial, summed over a batch."""
    counting: Count = 1
    """The version of `COUNTING` that read its output."""
    counted_so_since: Count = 1
    """The earliest version that would have read it the same way."""
    load_s: Seconds | None = None
    load_peak: Memory | None = None
    """The most host memory that loading added."""
    import_s: Seconds | None = None
    """Since the last test. The first one gets the imports of the collection too."""
    tests_before: Count = 0
    """How many this process had run."""
    first_call_s: Seconds | None = None
    idle_cores: Amount | None = None
    """What a server that we started uses while it has no request."""
    warmups: Count = 0
    dropped: Count = 0
    """How many trials an earlier release set aside, because the machine was busy."""
    out_of_memory_at: PromptTokens | None = None
    """The depth at which a sweep had to stop."""
    memory: Memory | None = None
    """It hardly varies, so only the first process of a run counts it."""
    kept_bytes: Count | None = None
    """The memory that each call leaks. It too is counted only once."""
    kept_calls: Count = 0
    """How many more calls were made, to see whether growth levels off."""
    health: Health | None = None
    output: str | None = None
    """A digest of the greedy token ids, or `VARIED_OUTPUT`."""
    under_load: LoadSummary | None = None
    """Of the whole run."""
    exchanges: Annotated[tuple[Exchange, ...], Meta(max_length=MAX_PROMPTS)] = ()
    """Of conversations under load, whose trials are slices."""
    signs: Annotated[dict[str, Amount], Meta(max_length=MAX_STAGES)] = {}
    """What a server reported, and what a run under load showed beside its figures. Only causes use them."""
    first_calls: Trials = ()
    """Of several prompts, the first call on each but the one that warmed up. Its one wait is all of its time."""
    unseen: Trials = ()
    """Short trials at sequence lengths that the process had not met."""
    seen_again: Trials = ()
    """The repeat that followed each of those."""
    trials: Annotated[Trials, Meta(min_length=1)]
    dropped_trials: Trials = ()
    """The trials that `dropped` counts. No figure uses them, but files of earlier releases hold them."""


def probe_ms(processes: Iterable[Process]) -> float | None:
    """The median time of the host probe."""
    probes = [trial.probe_us for process in processes for trial in process.trials if trial.probe_us]
    return median(probes) / 1e3 if probes else None
