"""What one `llmperf ab` or `llmperf bisect` runs with."""

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.comparison import Comparison, comparable_tests
from pytest_llmperf.runner.hosts.host import Host, Worker
from pytest_llmperf.runner.loop import Loop, survey
from pytest_llmperf.runner.messages import Job, Suite
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.progress import Progress, Tell
from pytest_llmperf.runner.settings import Settings, Tolerance
from pytest_llmperf.runner.sides import Side, SideLog
from pytest_llmperf.runner.workers import Workers, only_progress, together


class _SharedHost(Host):
    """Where two workers compute at once, threads that spin as they wait take the other's cores."""

    def start(self, environment: Environment, job: Job) -> Worker:
        return super().start(environment.with_variables({"OMP_WAIT_POLICY": "PASSIVE"}), job)


class Session:
    settings: Settings
    """As the first side of the latest survey read them, with its paths mapped back to the working tree."""

    def __init__(
        self,
        builder: SpecBuilder,
        pytest_args: Sequence[str],
        processes: int | None,
        tolerance: Tolerance | None,
        progress: Tell,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        """`given` overrules fields of the settings."""
        self._given = given or {}
        self.builder, self.processes, self.tolerance, self.progress = builder, processes, tolerance, progress
        # A broken limit would end its test, and hide the measurements that follow.
        self.job = Job(tuple(pytest_args), check_limits=False)
        self._times_s: list[float] = []
        self._sizes: dict[str, int] = {}

    def plan(self, **fields: Any) -> Plan:
        return Plan(fields.pop("settings", self.settings), tolerance=self.tolerance, **fields)

    @property
    def step_s(self) -> float | None:
        """How long the recent crews of workers took."""
        return median(self._times_s[-5:]) if self._times_s else None

    def survey(self, *sides: Side, collect: bool = True) -> list[Suite | None]:
        suites = survey(sides, replace(self.job, survey=collect))
        if suites[0]:
            self._adopt(suites[0], sides[0].environment.checkout)
        return suites

    def begin_with(self, todays: Suite) -> None:
        """Takes the build command from today's settings, since an old commit may not have `llmperf_build`."""
        self._adopt(todays, None)
        self.builder.how_to_build = Build(self.settings.build, Path(self.settings.root))

    def _adopt(self, suite: Suite, checkout: Checkout | None) -> None:
        settings = suite.settings
        if checkout:
            back = Checkout(checkout.folder, checkout.root).place_of
            settings = replace(
                settings, root=str(back(Path(settings.root))), baselines=str(back(Path(settings.baselines)))
            )
        self.settings = replace(settings, processes=self.processes or settings.processes, **self._given)
        self.job = replace(self.job, seed=suite.seed)

    def tests_of(self, side: Side) -> tuple[str, ...]:
        (suite,) = self.survey(side)
        return suite.tests if suite else ()

    def compare(self, old: Side, new: Side) -> Comparison:
        """Runs every test of the new side on both sides."""
        ours, theirs = self.survey(new, old)
        if not (tests := comparable_tests(new, ours, old, theirs)):
            return Comparison(old=old.log, new=new.log)
        return self.run(self.plan(), new, tests, old=old)

    def run(
        self, plan: Plan, side: Side, tests: Sequence[str], title: str | None = None, *, old: Side | None = None
    ) -> Comparison:
        """A step of a search prints its `title` and no time left, since each result decides how many steps follow."""
        return self.run_together(plan, [side], tests, title, old=old)[0]

    def run_together(
        self, plan: Plan, sides: Sequence[Side], tests: Sequence[str], title: str | None, *, old: Side | None = None
    ) -> list[Comparison]:
        """Several sides disturb each other's times, so give several only for counting work or comparing answers."""
        starts_s: list[float] = []

        def on_crew() -> None:
            starts_s.append(time.monotonic())
            self._times_s += [starts_s[-1] - starts_s[-2]] if starts_s[1:] else []
            if title and len(starts_s) == 1:
                self.progress(title)

        def say(said: object) -> None:
            if isinstance(said, Progress) and not title:
                self.progress(said)

        def steps(side: Side) -> Generator[tuple[Side, TestEnded] | None]:
            loop = Loop(plan, Baselines(plan.settings), side, self.job, say, old, host=host, sizes=self._sizes)
            loop.on_crew = on_crew if side is sides[0] else loop.on_crew
            yield from ((side, ended) if ended else None for ended in loop.steps(workers, tests))

        kind = _SharedHost if sides[1:] else Host
        with closing(kind(only_progress(self.progress))) as host, Workers() as workers:
            ends = list(workers.drive(together([steps(side) for side in sides])))
        self._times_s += [time.monotonic() - starts_s[-1]] if any(ended.outcomes for _, ended in ends) else []
        return [
            Comparison.of((ended for its, ended in ends if its is side), tests, old.log if old else SideLog(), side.log)
            for side in sides
        ]
