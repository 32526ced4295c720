"""Whether a step of the search is more like the fast end or the slow one.

The size of the slowdown is known, so a step is an ordinary comparison whose gate lies at a share of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_llmperf.judge import lost
from pytest_llmperf.records.answers import CHANGED, DRIFT
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.phases import phases_of
from pytest_llmperf.records.verdicts import MetricVerdict, Outcome
from pytest_llmperf.records.work import Phase
from pytest_llmperf.runner.comparison import Comparison

# Of the whole slowdown. It is under a half so that each of two equal causes counts as slow.
_THRESHOLD = 0.4
# Once no more processes are to be had, an estimate this near the threshold is no answer.
_TOO_NEAR = 0.1
_NO_GATE = 1e4
# Counts repeat, but harmless changes move them too. Only a large rise is taken for the slowdown's own.
_TELLING_RISE = 1.25
_FAST_WORK, _SLOW_WORK = 0.3, 0.6
_COUNTS = (
    "python_calls",
    "operators",
    "allocated_bytes",
    "flops",
    "moved_bytes",
    "kernels",
    "gpu_us",
    "syncs",
    "copies",
)


@dataclass(frozen=True)
class Scale:
    """From a fast measurement at 0 to a slow one at 1, by the metric that regressed most plainly."""

    outcome: Outcome
    fast: Measurement

    @classmethod
    def of(cls, comparison: Comparison, regressed: Sequence[Outcome]) -> "Scale":
        lead = max(regressed, key=lambda each: (each.reason == CHANGED, max(map(_plainness, each.metrics.values()))))
        fast = comparison.old_of(lead.key)
        assert fast is not None
        return cls(lead, fast)

    @property
    def follows_answers(self) -> bool:
        """Answers repeat exactly, so one worker can tell whether a step gives those of the good side."""
        return self.outcome.reason == CHANGED

    @property
    def metric(self) -> str:
        return max(self.outcome.metrics, key=lambda name: _plainness(self.outcome.metrics[name]))

    def place_of(self, outcome: Outcome) -> float:
        """How much of the whole slowdown a judged one amounts to. Where only the answers changed, that is all."""
        if self.follows_answers and _plainness(self.outcome.metrics[self.metric]) < 0:
            return 1.0
        part, whole = (each.metrics[self.metric].change for each in (outcome, self.outcome))
        return _logarithm(part) / _logarithm(whole) if part and whole else 0.0

    @property
    def gate(self) -> dict[str, float]:
        """The one tolerance of a step. Lost output and changed answers need none."""
        if self.follows_answers:
            return {DRIFT: 0.0}
        ends = self.outcome.metrics[self.metric]
        if self.outcome.reason == lost.REASON:
            return {self.metric: _NO_GATE}
        if METRICS[self.metric].unit == "share":
            return {self.metric: _THRESHOLD * ((ends.value or 0) - (ends.baseline or 0))}
        # Growth from no kept memory has no percentage, so the metric's floor is then the gate.
        return {self.metric: min(math.expm1(_THRESHOLD * _logarithm(ends.change or 0)), _NO_GATE)}

    @property
    def has_telling_work(self) -> bool:
        return self.is_slow_by_work(self.outcome.measurement) is not None

    @property
    def counts_side_by_side(self) -> bool:
        """Workers that took turns have shown that two fit. Of the counts, only the GPU's time suffers from that."""
        has_turns = all(trial.turn is not None for trial in self.fast.trials)
        if self.follows_answers:
            return has_turns and not (self.fast.setup and self.fast.setup.server)
        return has_turns and self.has_telling_work and max(self._rises, key=self._rises.__getitem__)[1] != "gpu_us"

    @cached_property
    def _rises(self) -> dict[tuple[Phase, str], float]:
        return {
            (phase, name): math.log(new / old)
            for phase in phases_of([self.metric])
            for name in _COUNTS
            if (old := _count(self.fast, phase, name)) and (new := _count(self.outcome.measurement, phase, name))
        }

    def is_slow_by_work(self, step: Measurement) -> bool | None:
        """By the count that rose most, if that tells the ends apart and lies near one of them."""
        rises = self._rises
        best = max(rises, key=rises.__getitem__, default=None)
        if self.outcome.reason == lost.REASON or best is None or rises[best] < math.log(_TELLING_RISE):
            return None
        old, seen = _count(self.fast, *best), _count(step, *best)
        place = math.log(seen / old) / rises[best] if old and seen else _FAST_WORK
        return None if _FAST_WORK <= place <= _SLOW_WORK else place > _SLOW_WORK

    def is_slow(self, step: Outcome, *, final: bool) -> bool | None:
        """It is enough that the interval lies on one side of the gate. `None` asks for more, unless this is `final`."""
        metric = step.metrics[self.metric]
        if step.verdict == "regressed" or (metric.verdict in ("pass", "improved") and not step.needs_more):
            return step.verdict == "regressed"
        if self.outcome.reason == lost.REASON or metric.interval is None:
            return None
        if not metric.interval[0] <= self.gate[self.metric] <= metric.interval[1]:
            return metric.interval[0] > self.gate[self.metric]
        place = self.place_of(step)
        return place > _THRESHOLD if final and abs(place - _THRESHOLD) > _TOO_NEAR else None


def _plainness(metric: MetricVerdict) -> float:
    """How far a regression stands out from what its noise could hide."""
    if metric.verdict != "regressed" or metric.reason == CHANGED:
        return -math.inf
    return _logarithm(metric.change or 0) / max(_logarithm(metric.detectable or metric.tolerance or 0), 0.01)


def _logarithm(change: float) -> float:
    return math.log(max(1 + change, 1e-9))


def _count(measurement: Measurement, phase: Phase, name: str) -> float | None:
    count: float | None = (
        getattr(measurement.work.totals(phase), name) if measurement.work and not measurement.work.varies else None
    )
    return count
