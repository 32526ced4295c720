"""One measurement over the processes so far."""

from msgspec.structs import replace

from pytest_llmperf.measure import declaration
from pytest_llmperf.records.measurement import Measurement, Problem
from pytest_llmperf.records.samples import Record


class Series(Record, frozen=True):
    tolerances: dict[str, float]
    alone: Measurement | None = None
    """The processes that had no old side."""
    new: Measurement | None = None
    """Those that had one."""
    old: Measurement | None = None
    """The old side's, in the same order."""

    @property
    def latest(self) -> Measurement:
        latest = self.new or self.alone
        assert latest is not None
        return latest

    def with_latest(self, measurement: Measurement) -> "Series":
        return replace(self, new=measurement) if self.new else replace(self, alone=measurement)

    def plus(self, new: Measurement, old: Measurement | None = None) -> "Series":
        """With one more process, or one more pair."""
        if old is None or not old.processes or not new.processes:
            if self.new and new.processes:  # The old side has failed this once.
                return self
            return Series(self.tolerances, _joined(self.alone, new))
        old = _joined(self.old, old)
        return self if old.problem else replace(self, new=_joined(self.new, new), old=old)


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
        return Problem(
            "environment_changed",
            "The packages or the hardware have changed since the earlier process. Run `pytest --llmperf` again.",
        )
    return None
