"""One test, and all that its crews have shown so far."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.judge.decide import Table
from pytest_llmperf.judge.estimate import LEAST_GATE
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.answers import in_common
from pytest_llmperf.records.measurement import Key, Measurement, Problem
from pytest_llmperf.records.metrics import METRICS, resolve_tolerances
from pytest_llmperf.runner import policies
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.policies import Seat
from pytest_llmperf.runner.sides import Side

OTHER_PLACE = "The packages or the hardware have changed since the earlier process. Run `pytest --llmperf` again."
_SPEEDS = {name for name, metric in METRICS.items() if metric.is_timing}


@dataclass(eq=False)
class Case:
    id: str
    old: Side | None = None
    """The old side of its next crew."""
    tables: dict[Key, Table] = field(default_factory=dict)
    done: Counter[tuple[Side | None, Seat]] = field(default_factory=Counter)
    """How many workers have run it, by the old side that they were set against."""
    room: int | None = None
    """How many workers can be alive at once, if that is known to be few."""
    need: dict[str, int] = field(default_factory=dict)
    """The bytes that one worker has been seen to take, on the host and on each GPU."""
    recorded_bytes: int | None = None
    """The peak memory of its baselines."""
    has_old_memory: bool = False
    """The old side's peak memory is known from this machine's baselines."""
    was_exclusive: bool = False
    """A baseline says that its workers disturb each other."""
    is_exclusive: bool = False
    """Its workers disturb each other. The baseline stores this, but not a lack of memory, which each run checks."""
    is_long: bool = False
    """It is a sweep or a run under load."""
    barren: set[Side] = field(default_factory=set)
    """The old sides that have run it and measured nothing."""
    crews: int = 0

    def size(self, plan: Plan, cores: int, old: Side | None) -> tuple[int, int]:
        if old is None:
            return policies.crew_size(plan, cores, in_turns=False)
        asked = [each.tolerances for each in self.tables.values()] or [resolve_tolerances(*plan.settings.tolerances)]
        gates = (gate for each in asked for gate in plan.gates(each).items())
        is_fine = any(name in _SPEEDS and tolerance < LEAST_GATE for name, tolerance in gates)
        return policies.crew_size(plan, cores, in_turns=True, is_long=self.is_long, is_fine=is_fine)

    def seats(self, plan: Plan, cores: int) -> tuple[Seat, ...]:
        old = self.old
        if old in self.barren:
            return ("new",)
        old_done = self.done[old, "old"] if old else None
        return policies.hire(self.size(plan, cores, old), self.done[old, "new"], old_done, self.room)

    def is_short(self, plan: Plan, cores: int) -> bool:
        """Whether it has had too few workers for any verdict."""
        old, new_done = self.old, self.done[self.old, "new"]
        first, most = self.size(plan, cores, old)
        return (
            new_done < first if old is None else old not in self.barren and self.done[old, "old"] < min(new_done, most)
        )

    def workers_left(self, plan: Plan, cores: int) -> int | None:
        """`None` once the number depends on what the next workers show."""
        left = self.size(plan, cores, None)[0] - self.done[None, "new"]
        return left if left > 0 and self.old is None else None

    def has_more(self, plan: Plan, cores: int, old: Side | None) -> bool:
        """Whether it may have another worker, against that old side."""
        return old not in self.barren and self.done[old, "new"] < self.size(plan, cores, old)[1]


def joined(earlier: Measurement | None, now: Measurement) -> Measurement:
    """One measurement with the processes of both, or with a problem if they did different work."""
    if earlier is None or now.problem:
        return now
    if earlier.problem:
        return earlier
    if problem := _other_work(earlier, now):
        return replace(now, problem=problem, processes=())
    return replace(
        now,
        variant=earlier.variant if earlier.variant and not earlier.variant.in_turns else now.variant,
        setup=now.setup or earlier.setup,
        answers=in_common(earlier.answers, now.answers),
        work=earlier.work or now.work,
        trace=earlier.trace,
        notes=earlier.notes,
        processes=(*earlier.processes, *now.processes),
    )


def _other_work(earlier: Measurement, now: Measurement) -> Problem | None:
    if found := declaration.differences(earlier.declared, now.declared):
        return Problem(
            "unstable_workload",
            f"The workload differs from one process to the next: {'; '.join(found)}. "
            "Make the test use the same workload every time.",
        )
    if (earlier.environment, earlier.machine) != (now.environment, now.machine):
        return Problem("environment_changed", OTHER_PLACE)
    return None
