"""What a loop gave for two sides, as `ab` and `bisect` use it."""

from collections.abc import Iterable, Sequence

from msgspec import field

from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.samples import Record
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.messages import Suite
from pytest_llmperf.runner.sides import Side, SideLog


class Comparison(Record, frozen=True):
    outcomes: list[Outcome] = []
    before: list[Measurement] = []
    """The old side's measurements."""
    old: SideLog = field(default_factory=SideLog)
    new: SideLog = field(default_factory=SideLog)
    fails: bool = False
    """A verdict would fail a check."""
    other_packages: dict[str, Packages] = {}
    """By digest, the new side's packages on hosts where they differ from `new.packages`."""

    @classmethod
    def of(cls, ended: Iterable[TestEnded], tests: Sequence[str], old: SideLog, new: SideLog) -> "Comparison":
        ended = sorted(ended, key=lambda each: tests.index(each.finished.id))
        return cls(
            [outcome for each in ended for outcome in each.outcomes],
            [measurement for each in ended for measurement in each.before],
            old,
            new,
            any(each.fails for each in ended),
            {digest(each.packages): each.packages for each in ended if each.outcomes and each.packages != new.packages},
        )

    @property
    def regressed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict == "regressed"]

    def old_of(self, key: Key) -> Measurement | None:
        return next((each for each in self.before if each.key == key), None)

    def new_of(self, key: Key) -> Measurement | None:
        """`None` if it has no times."""
        return next(
            (each.measurement for each in self.outcomes if each.key == key and each.measurement.processes), None
        )

    @property
    def is_incomplete(self) -> bool:
        """A test failed, or only one side ran it. One that was only added, or only removed, is no gap."""
        old, new = self.old, self.new
        only_new, only_old = ({test_id for test_id, _ in a.measured - b.measured} for a, b in ((new, old), (old, new)))
        is_renamed = only_new and (only_old or new.absent)
        has_gap = any(map(old.has_not_run, only_new)) or any(map(new.has_not_run, only_old | new.absent))
        return bool(new.failed or is_renamed or has_gap)

    def require_both(self, old_name: str, new_name: str) -> None:
        if not self.outcomes:
            raise InputError(f"Nothing was measured on the {new_name} side: {self.new.why_not()}")
        if not self.old.measured:
            raise InputError(f"Nothing was measured on the {old_name} side: {self.old.why_not()}")


def comparable_tests(
    new: Side, ours: Suite | None, old: Side | None = None, theirs: Suite | None = None
) -> tuple[str, ...]:
    """The new side's tests, from what each side collected. Without `old`, the baselines are the old side."""
    if not (ours and ours.tests):
        if old is None:
            raise InputError(f"Nothing was measured on the new side: {new.log.why_not()}")
        return ()
    if old and theirs is None:
        raise InputError(f"Nothing was measured on the old side: {old.log.why_not()}")
    new.log.absent = set(theirs.tests if theirs else ()) - set(ours.collected)
    return ours.tests


def ids_of(keys: Iterable[Key]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(test_id for test_id, _ in keys))
