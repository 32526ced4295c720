"""The one loop: a crew for the tests that want the same workers, until no test wants any."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.judge.decide import Table
from pytest_llmperf.records.measurement import Key
from pytest_llmperf.records.units import counted
from pytest_llmperf.runner.attempt import Attempt, TestEnded, Word
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.bench import Bench
from pytest_llmperf.runner.case import Case
from pytest_llmperf.runner.crew import ClashError, Crew
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.judging import Judging
from pytest_llmperf.runner.messages import Job, Notice, Suite
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.policies import Seat
from pytest_llmperf.runner.progress import Forecast, Progress
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.worker_process import WorkerProcess
from pytest_llmperf.runner.workers import Assignment, Member, Say, Workers

Ending = Generator[TestEnded | None]
"""It yields `None` whenever it must wait for a worker."""


@dataclass
class Loop:
    plan: Plan
    baselines: Baselines
    side: Side
    job: Job
    """What the jobs of all workers have in common."""
    say: Say
    old: Side | None = None
    """An old side that the user has named, in place of the baselines."""
    word: Word | None = None
    host: Host = field(default_factory=Host)
    early: WorkerProcess | None = None
    """A worker that has started already, for the first crew."""
    earlier: Mapping[Key, Table] = field(default_factory=dict)
    """Measurements from an earlier run, to which this loop adds workers."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes that a worker of each test took. Loops may share it."""
    on_crew: Callable[[], None] = lambda: None

    def run(self, tests: Sequence[str]) -> Generator[TestEnded]:
        """Yields each test as soon as its verdict is final. Closing this stops every worker."""
        with Workers() as workers:
            yield from workers.drive(self.steps(workers, tests))

    def steps(self, workers: Workers, tests: Sequence[str], *, first_crew_only: bool = False) -> Ending:
        """With `first_crew_only`, a test that needs more than its first workers is dropped, and yields nothing."""
        judging = Judging(self.plan, self.baselines, self.host, self.side, self.old, builds=not first_crew_only)
        early, self.early = self.early, None
        bench = Bench(workers, self.host, self.say, self.side, early)
        cases, forecast, attempts = [self._open(judging, test_id) for test_id in tests], Forecast(), 0

        def next_crew(case: Case) -> tuple[object, ...]:
            return case.seats(self.plan, bench.cores), case.old, case.done[case.old, "new"], case.done[None, "new"] > 0

        def report(title: str | None) -> None:
            left_s = forecast.left_s({case.id: case.workers_left(self.plan, bench.cores) for case in cases})
            self.say(Progress(title, attempts, len(cases), left_s and left_s / len(cases)))

        while cases:
            first = min(cases, key=lambda case: case.crews)
            chosen = [case for case in cases if next_crew(case) == next_crew(first)]
            seats = first.seats(self.plan, bench.cores)
            title = self._title(first, seats, bench.cores, len(chosen))
            self.on_crew()
            report(title)
            since_s, done_before = time.monotonic(), {case.id: case.done[None, "new"] for case in chosen}
            for event in self._run_crew(bench, judging, seats, chosen):
                if event is None:
                    yield None
                    continue
                case, ended = event
                attempts, case.crews = attempts + 1, case.crews + 1
                forecast.add(case.id, time.monotonic() - since_s, case.done[None, "new"] - done_before[case.id])
                since_s = time.monotonic()
                self.sizes[case.id] = max(case.need.values(), default=self.sizes.get(case.id, 0))
                if ended or (first_crew_only and not case.is_short(self.plan, bench.cores)):
                    cases.remove(case)
                    yield from filter(None, [ended])
                if cases:
                    report(title)
        bench.dismiss(bench.spares)

    def _open(self, judging: Judging, test_id: str) -> Case:
        case = judging.open_case(test_id)
        case.recorded_bytes = self.sizes.get(test_id) or case.recorded_bytes
        case.tables = {key: table for key, table in self.earlier.items() if key[0] == test_id}
        case.done[None, "new"] = min(
            (len(each.alone.processes) for each in case.tables.values() if each.alone), default=0
        )
        return case

    def _run_crew(
        self, bench: Bench, judging: Judging, seats: Sequence[Seat], cases: Sequence[Case]
    ) -> Generator[tuple[Case, TestEnded | None] | None]:
        """Yields each test when the crew is done with it, together with its end if that is final."""
        old, done = cases[0].old, cases[0].done
        job = replace(
            self.job,
            tests=tuple(case.id for case in cases),
            number=done[old, seats[0]] + 1,
            is_paired=old is not None,
            # A test whose assertions held in a lone worker is not held to them again in pairs.
            check_limits=self.job.check_limits and seats[0] == "new" and not (old and done[None, "new"]),
        )
        crew = Crew(bench, [old if old and seat == "old" else self.side for seat in seats], job)
        to_count: list[tuple[Member, Case]] = []
        for case in cases:
            attempt = Attempt(crew, case, judging, self.word)
            try:
                ended = yield from attempt.run()
            except ClashError:
                self.say(Notice(f"{case.id}: its workers may disturb each other, so it runs again with one at a time"))
                case.room, case.is_exclusive, ended = 1, True, None
                bench.shared.update(*(each.holds for each in crew.present))
                crew.dismiss(crew.present)
            to_count += [(member, case) for member in attempt.counting_later]
            if ended or not any(member.side is self.side for member in attempt.counting_later):
                yield case, ended
        # Tracing GPU kernels leaves every later launch slower, so work on a GPU is counted after all timing.
        for member, case in sorted(to_count, key=lambda each: each[0].side is self.side):
            attempt = Attempt(Crew.of(member, bench), case, judging, self.word, to_count=True)
            ended = None if member.is_over else (yield from attempt.run())
            if member.side is self.side:
                yield case, ended
        while not all(each.is_over for each in crew.present):
            yield None

    def _title(self, case: Case, seats: Sequence[Seat], cores: int, tests: int) -> str | None:
        done, most = case.done[case.old, seats[0]], case.size(self.plan, cores, case.old)[1]
        count = seats.count(seats[0])
        which = f"workers {done + 1} to {done + count}" if count > 1 else f"worker {done + 1}"
        if case.old:
            sides = "both sides" if self.old else "running the baseline's code too"
            return f"{sides}: {which} of at most {most} a side, for {counted(tests, 'test')}"
        if self.plan.records:
            return f"{which} of {most}" if most > 1 else None
        return f"{which} of at most {most}, for {counted(tests, 'test')} with no clear verdict yet" if done else None


def survey(sides: Sequence[Side], job: Job, host: Host | None = None) -> list[Suite | None]:
    """What pytest finds on each side. Where it does not get that far, the side's log says why."""
    with Workers() as workers:
        members = [Assignment(workers, host or Host(), side, job, lambda _: None) for side in sides]
        while not all(each.is_over for each in members):
            workers.listen()
    for member in members:
        if member.suite is None:
            member.side.log.failed[""] = str(member.cause)
    return [each.suite for each in members]
