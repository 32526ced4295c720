"""What the load testers have in common: one run at one level of load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.records import load, privacy
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.measurement import Level, Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import LoadSummary, Process
from pytest_llmperf.records.units import counted
from pytest_llmperf.store.other_tools import deployments
from pytest_llmperf.store.other_tools.results import OTHER, ImportedResult, model_name

FAILED = "failed"
"""In place of an error's own words, which may quote a prompt or an address."""
_FIGURES = ("ttft_s", "tokens_per_second", "latency_s", "ttft_p95_s", "latency_p95_s")
# As for our own tokens: those that come closer together than this came at once.
_LEAST_TOKEN_MS = 0.05


@dataclass(frozen=True, kw_only=True)
class LoadRun:
    tool: str
    model: str
    described: Mapping[str, object] = field(default_factory=dict)
    """Labels, and what else tells one deployment from another."""
    other: Mapping[str, object] = field(default_factory=dict)
    """What shapes the requests, and is too much to name."""
    address: object = None
    level: Level
    asked: Sequence[str] = ()
    """What else shapes the load, in our own words."""
    answered: int
    failed: Mapping[str, int]
    requests_per_second: float
    prompt_tokens: float | None
    """Of all that were answered, like `tokens`."""
    tokens: float | None
    figures: Mapping[str, float | None]
    """From the tool's summary, by our names and in our units."""
    requests: Sequence[SentRequest] = ()
    notes: Sequence[str] = ()
    is_repeatable: bool = True

    def result(self) -> ImportedResult:
        process = self._process()
        whole = process.under_load
        is_streamed = not self.answered or getattr(whole, "ttft_s", None) is not None
        name = ", ".join([str(self.level), *self.asked, *([] if is_streamed else ["no first token"])])
        lacking = [METRICS[each].title for each in _FIGURES if self.answered and getattr(whole, each) is None]
        notes = (f"The file cannot show: {', '.join([*lacking, 'the state of the machine'])}.", *self.notes)
        if self.level.rate and self.level.users:
            notes += ("A request's clock started when it was sent, so its wait for a free user is not counted.",)
        measurement = Measurement(
            id=self.tool, name=name, kind="load", level=self.level, notes=notes, processes=(process,)
        )
        described = deployments.settings(self.described)
        # Two models' paths can end alike, and a label can be called "model".
        other = privacy.digest([self.model, described, deployments.settings(self.other)])
        settings = {"model": "", **described} | {"model": model_name(self.model), OTHER: other}
        address = privacy.digest(self.address) if self.address else None
        return ImportedResult(measurement, settings, address=address, is_repeatable=self.is_repeatable)

    def _process(self) -> Process:
        """The summary gives the figures. The requests, if all are there, add what it lacks, and how steady it was."""
        failed = {reason: count for reason, count in self.failed.items() if count}
        failed = failed if failed or self.answered else {FAILED: 1}
        requests = self.answered + sum(failed.values())
        # The duration in a file is not always the one that the tool divided by.
        seconds = min(max(self.answered / (self.requests_per_second or 1e-9), 1e-6), 2**31)
        whole, slices = LoadSummary(requests=requests, seconds=seconds), list[LoadSummary]()
        if len(self.requests) == requests:
            in_order = sorted(self.requests, key=lambda each: each.start_s)
            run = load.process_of(in_order, seconds, users=None if self.level.rate else self.level.users)
            whole, slices = run.under_load or whole, [each.under_load for each in run.trials if each.under_load]
        known = {name: figure for name, figure in self.figures.items() if figure}
        # A figure that no slice has would look the same in each, and so far steadier than it is.
        if any(getattr(whole, name) is None for name in known):
            slices = []
        whole = replace(whole, seconds=seconds, failed=failed, tokens=round(self.tokens or 0) or None, **known)
        prompt_tokens = round((self.prompt_tokens or 0) / max(self.answered, 1)) or None
        return replace(load.process_from(whole, slices), prompt_tokens=prompt_tokens)


def seconds_of(milliseconds: float | None) -> float | None:
    """The tools write 0 for what they did not see."""
    return milliseconds / 1e3 if milliseconds else None


def speed_of(token_ms: float | None) -> float | None:
    return 1e3 / token_ms if token_ms and token_ms > _LEAST_TOKEN_MS else None


def counted_requests(count: int | None) -> list[str]:
    return [counted(count, "request")] if count else []
