"""What a loop gave for two sides, as `ab` and `bisect` use it."""

from collections.abc import Iterable, Sequence

from msgspec import field

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.records.samples import Record
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.sides import SideLog


class Comparison(Record, frozen=True):
    outcomes: list[Outcome] = []
    before: list[Measurement] = []
    """The old side's."""
    old: SideLog = field(default_factory=SideLog)
    new: SideLog = field(default_factory=SideLog)
    fails: bool = False
    """A verdict would fail a check."""

    @classmethod
    def of(cls, loop: Loop, tests: Sequence[str]) -> "Comparison":
        old = loop.old
        ended = sorted(loop.run(tests), key=lambda each: tests.index(each.finished.id))
        return cls(
            [outcome for each in ended for outcome in each.outcomes],
            [measurement for each in ended for measurement in each.before],
            old.log if old else SideLog(),
            loop.side.log,
            any(each.fails for each in ended),
        )

    @property
    def regressed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict == "regressed"]

    def old_of(self, key: Key) -> Measurement | None:
        return next((each for each in self.before if each.key == key), None)

    def new_of(self, key: Key) -> Measurement | None:
        """Only with times, as the old side's are."""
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


def ids_of(keys: Iterable[Key]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(test_id for test_id, _ in keys))
