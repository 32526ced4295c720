"""An environment, and what its workers have said of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_llmperf.environments import builds, checkouts
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.footprint import Trace
from pytest_llmperf.records.measurement import Key, Measurement, Packages, Source
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.work import Work
from pytest_llmperf.runner.messages import Finished, Suite


class SideLog(msgspec.Struct):
    """A side's packages, and why tests gave no measurement there.

    Reasons are keyed by the id of a test or of a file. The empty id stands for pytest as a whole.
    """

    packages: Packages = {}
    failed: dict[str, str] = {}
    skipped: dict[str, str] = {}
    measured: set[Key] = set()
    """The measurements that have times."""
    absent: set[str] = set()
    """The tests that only the other side has."""

    @classmethod
    def joined(cls, logs: Sequence["SideLog"]) -> "SideLog":
        """Of one side on several hosts, with the packages of the first."""
        whole = cls(logs[0].packages if logs else {})
        for log in logs:
            whole.failed |= log.failed
            whole.skipped |= log.skipped
            whole.measured |= log.measured
            whole.absent |= log.absent
        return whole

    def note(self, said: Suite | Finished) -> None:
        if isinstance(said, Suite):
            self.packages = said.packages
            self.failed |= {name: scrub(why) for name, why in said.errors.items()}
            self.skipped |= {name: scrub(why) for name, why in said.skips.items()}
        elif said.passed:
            self.failed.pop(said.id, None)
        elif not said.absent:
            (self.skipped if said.skipped else self.failed)[said.id] = scrub(str(said.why))

    def failures(self, besides: "SideLog") -> dict[str, str]:
        """Why a test failed here, or why only the other side has it or measured it."""
        missing = self.absent | {test_id for test_id, _ in besides.measured - self.measured}
        return {test_id: self.why_not(test_id) for test_id in sorted(missing)} | self.failed

    def has_failed(self, test_id: str) -> bool:
        return bool(self.failed.keys() & {test_id, test_id.partition("::")[0], ""})

    def has_not_run(self, test_id: str) -> bool:
        """Whether the test exists here, but failed or was skipped."""
        return self.has_failed(test_id) or bool(self.skipped.keys() & {test_id, test_id.partition("::")[0]})

    def why_not(self, test_id: str | None = None) -> str:
        """Why that test, or any, has no measurement."""
        names = test_id and (test_id, test_id.partition("::")[0], "")
        reasons = [why for name, why in (self.failed | self.skipped).items() if not names or name in names]
        default = "the test is not there, or measures nothing" if test_id else "pytest selects no test that measures"
        return scrub(reasons[0]) if reasons else default


@dataclass(eq=False)
class Side:
    environment: Environment
    name: str = ""
    """What a report calls it, if it is the old side."""
    log: SideLog = field(default_factory=SideLog)
    suite: Suite | None = None
    """What its first worker collected."""
    work: dict[Key, tuple[Work, str | None]] = field(default_factory=dict)
    """With the path of its trace. Work repeats, so it is counted once."""
    traces: list[Trace] = field(default_factory=list)

    @cached_property
    def commit(self) -> str | None:
        place = self.environment
        if place.is_prefix or (place.checkout and place.checkout.commit):
            return place.checkout.commit if place.checkout else None
        return checkouts.commit_of(Checkout(self._folder, self._folder), "HEAD")

    def with_work(self, measurement: Measurement | None) -> Measurement | None:
        if not (measurement and measurement.processes and measurement.key in self.work):
            return measurement
        work, trace = self.work[measurement.key]
        return replace(measurement, work=work, trace=trace)

    def with_history(self, source: Source) -> Source:
        """Adds what only git knows: the commit, and the sources of built programs."""
        return replace(source, commit=self.commit, built_from=self._built_from if source.programs else None)

    @cached_property
    def _built_from(self) -> str | None:
        with suppress(InputError):
            return builds.sources_digest_of(self.environment.checkout or checkouts.working_tree(self._folder))
        return None

    @property
    def _folder(self) -> Path:
        """Where to ask git. A remote host and a copy have this checkout's files, so it is asked here."""
        return Path.cwd() if self.environment.is_remote or self.environment.checkout else self.environment.folder
