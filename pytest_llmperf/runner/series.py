"""One measurement over the processes so far."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict, replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.measurement import Measurement, Problem
from pytest_llmperf.records.metrics import Tolerances
from pytest_llmperf.records.samples import Record
from pytest_llmperf.records.verdicts import Outcome, Paired
from pytest_llmperf.store.baseline_file import Baseline

OTHER_PLACE = "The packages or the hardware have changed since the earlier process. Run `pytest --llmperf` again."


class Series(Record, frozen=True):
    tolerances: dict[str, float]
    alone: Measurement | None = None
    """The processes that had no old side."""
    new: Measurement | None = None
    """Those that had one."""
    old: Measurement | None = None
    """The old side's, in the same order."""
    lost_old: bool = False
    """The old side gave no times for the last process."""

    @property
    def latest(self) -> Measurement:
        latest = self.new or self.alone
        assert latest is not None
        return latest

    def with_latest(self, measurement: Measurement) -> "Series":
        return replace(self, new=measurement) if self.new else replace(self, alone=measurement)

    def plus(self, new: Measurement) -> "Series":
        return (
            replace(self, alone=_joined(self.alone, new), new=None, old=None) if new.problem or not self.new else self
        )

    def plus_pair(self, new: Measurement, old: Measurement | None) -> "Series":
        old = _joined(self.old, old) if old and old.processes else None
        if new.problem or old is None or old.problem:
            return replace(self.plus(new), lost_old=True)
        return replace(self, new=_joined(self.new, new), old=old)


def judge_pairs(
    series: Series, tolerances: Tolerances, against: str, *, carried: Mapping[str, float] | None = None, **packages: Any
) -> Outcome:
    """`carried` is the loss of the baseline that the old side stands for."""
    old = series.old and Baseline(**asdict(series.old), carried=dict(carried or {}))
    outcome = judge(series.latest, old, tolerances, paired=True, **packages)
    return replace(outcome, paired=Paired(len(old.processes), against)) if old and outcome.reference else outcome


def _joined(earlier: Measurement | None, now: Measurement) -> Measurement:
    if earlier is None or now.problem:
        return now
    if problem := _other_work(earlier, now):
        return replace(now, problem=problem, processes=())
    return replace(
        now,
        entrant=earlier.entrant if earlier.entrant and not earlier.entrant.in_turns else now.entrant,
        setup=now.setup or earlier.setup,
        work=earlier.work or now.work,
        trace=earlier.trace,
        notes=now.notes or earlier.notes,
        processes=(*earlier.processes, *now.processes),
    )


def _other_work(earlier: Measurement, now: Measurement) -> Problem | None:
    if found := declaration.differences(earlier.declared, now.declared):
        return Problem(
            "unstable_workload",
            f"The work is not what the earlier process measured: {'; '.join(found)}. "
            "Make the test declare the same work every time.",
        )
    if (earlier.environment, earlier.machine) != (now.environment, now.machine):
        return Problem("environment_changed", OTHER_PLACE)
    return None
