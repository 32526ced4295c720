"""What was concluded about a measurement."""

from collections.abc import Iterable
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from pytest_llmperf.records.limits import LARGEST_NUMBER, MAX_NEW_TOKENS, MAX_PROCESSES, MAX_PROMPTS
from pytest_llmperf.records.measurement import Finding, Key, Measurement
from pytest_llmperf.records.samples import Count, Exchange, PromptTokens, Record
from pytest_llmperf.records.work import Stacks

Verdict = Literal["unaffected", "pass", "improved", "new", "inconclusive", "stale", "regressed", "invalid"]
BEST_TO_WORST: tuple[Verdict, ...] = get_args(Verdict)

Size = Annotated[float, Meta(ge=0, le=LARGEST_NUMBER)]
Share = Annotated[float, Meta(ge=-1, le=LARGEST_NUMBER)]
Tolerance = Annotated[float, Meta(ge=0, le=1e4)]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=BEST_TO_WORST.index, default="pass")


class MetricVerdict(Struct, frozen=True, kw_only=True):
    """One metric beside its baseline. Changes are shares of cost, so +0.1 is 10% worse for a rate too."""

    value: Size | None
    baseline: Size | None = None
    verdict: Verdict | None = None
    """`None` where the metric is not gated, or one side lacks it."""
    reason: str | None = None
    change: Share | None = None
    interval: tuple[Share, Share] | None = None
    tolerance: Tolerance | None = None
    detectable: Size | None = None
    """The smallest slowdown that this run could have shown."""
    position: Count | None = None
    """For `token_gap_s`: the token, counted from 1, that was waited for."""


class SlowerParts(Struct, frozen=True):
    """Some of a measurement's parts, where they decide a metric. The figures are theirs alone."""

    places: tuple[Count, ...]
    """In a file, always those in `Measurement.prompts`."""
    value: Size
    baseline: Size


class Judgement(Record, frozen=True, kw_only=True):
    """The rule's answer."""

    verdict: Verdict
    reason: str
    message: str
    metrics: dict[str, MetricVerdict]
    machine_state: str | None = None
    """A sentence on the machine's health and speed, against the baseline's."""
    needs_more: bool = False
    """Inconclusive so far, and another process or pair could settle it."""
    worse: tuple[int, int] | None = None
    """In a sweep, the first and the last depth of the range that regressed."""
    slower_prompts: dict[str, SlowerParts] = {}
    is_late: bool = False
    """The late calls of each process decided."""


class PackageChange(Struct, frozen=True):
    """`None` is a package that is not installed on that side."""

    package: str
    old: str | None
    new: str | None


class SpeedLimit(Struct, frozen=True, kw_only=True):
    """The decode speed at which reading memory would be the only cost."""

    tokens_per_second: Size
    reached: Size
    """The share of it that was measured."""
    read_bytes: int
    bandwidth_bytes_per_s: Size
    gpu_busy: Size | None
    bound: Literal["host", "memory", "compute"] | None = None


class Figure(Struct, frozen=True):
    """A median beside the baseline's. `None` is a side that lacks it."""

    value: Size | None
    baseline: Size | None = None


class CurveFit(Struct, frozen=True):
    """The time of a token, as a straight line over depth."""

    base_s: float
    per_1000_s: float


class Cliff(Struct, frozen=True):
    """From this depth on, a token takes so many times as long as the shallower points foretell."""

    depth: PromptTokens
    factor: float


class CurveShape(Record, frozen=True, kw_only=True):
    """A sweep."""

    points: tuple[tuple[PromptTokens, Size | None, Size | None], ...]
    """A depth, the tokens a second there, and the baseline's."""
    fit: CurveFit | None = None
    baseline_fit: CurveFit | None = None
    cliff: Cliff | None = None
    worse: tuple[PromptTokens, PromptTokens] | None = None
    """The first and the last depth of the range that regressed."""
    out_of_memory_at: PromptTokens | None = None


class Ratio(Struct, frozen=True):
    """One side's cost over another's: above 1 is slower, for a rate too."""

    value: Size
    interval: tuple[Size, Size]


class Reference(Record, frozen=True, kw_only=True):
    """As much of the baseline as it takes to draw a run against it."""

    processes: dict[str, Annotated[tuple[Size, ...], Meta(max_length=MAX_PROCESSES)]]
    """For each gated metric, the figure of each process that knows it."""
    waits_us: Annotated[tuple[Count, ...], Meta(max_length=MAX_NEW_TOKENS)] = ()
    """The median wait for each token."""
    spread_us: Annotated[tuple[Count, ...], Meta(max_length=101)] = ()
    """Under load, the latency at evenly spaced percentiles."""
    prompts: dict[str, Annotated[tuple[Size | None, ...], Meta(max_length=MAX_PROMPTS)]] = {}
    """For each gated metric of a trial, the figure of each prompt."""
    exchanges: Annotated[tuple[Exchange, ...], Meta(max_length=MAX_PROMPTS)] = ()
    stacks: Annotated[Stacks, Meta(max_length=1000)] = ()
    carried: tuple[str, ...] = ()
    """The metrics whose change includes a loss that earlier updates let through."""


class Paired(Struct, frozen=True):
    """The old side ran too, in turns with the new one."""

    pairs: Count
    against: str
    """What the old side was, such as a SPEC or a file."""


class ChangedFunction(Struct, frozen=True):
    file: str
    name: str
    line: Count
    """The first of its lines that has changed."""


class CodeChange(Struct, frozen=True):
    old_commit: str | None
    new_commit: str | None
    files: tuple[str, ...] | None
    """Those that differ in what the test uses, the likeliest first. `None` where a side has no digests."""
    function: ChangedFunction | None = None
    """One that has changed, and that a cause names."""


class Outcome(Struct, frozen=True, kw_only=True):
    """A judged measurement: one entry of a run file."""

    id: str
    name: str | None
    verdict: Verdict
    reason: str
    message: str
    causes: tuple[str, ...] = ()
    metrics: dict[str, MetricVerdict]
    stages: dict[str, Figure] = {}
    """Seconds in each part that a pipeline marked."""
    curve: CurveShape | None = None
    slower_prompts: dict[str, SlowerParts] = {}
    """By metric."""
    ratios: dict[str, Ratio] = {}
    """In a `compare()`, by metric, against its first side."""
    drift_from_first: Size | None = None
    """In a `compare()`, the drift of its answers from the first side's."""
    answers: tuple[str, ...] = ()
    """Sentences on how they compare with the old side's."""
    answers_changed: bool = False
    paired: Paired | None = None
    """Where pairs gave the verdict."""
    reference: Reference | None = None
    machine_state: str | None = None
    changed: tuple[PackageChange, ...] | None = None
    """`None` where a side has no package list."""
    code: CodeChange | None = None
    findings: tuple[Finding, ...] = ()
    speed_limit: SpeedLimit | None = None
    notes: tuple[str, ...] = ()
    needs_more: bool = field(default=False, name="suspect")
    tolerances: dict[str, Tolerance]
    measurement: Measurement

    @property
    def is_quiet(self) -> bool:
        """Whether it leaves nothing to look at or to do."""
        return self.verdict in ("pass", "unaffected")

    @property
    def key(self) -> Key:
        return self.id, self.name
