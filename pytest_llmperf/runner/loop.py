"""The one loop: rounds of fresh processes, each for the tests that want another."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from dataclasses import replace as replace_field

from msgspec.structs import replace

from pytest_llmperf.records.measurement import Key
from pytest_llmperf.records.metrics import Tolerances
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.assignments import Assignment, Say, Workers
from pytest_llmperf.runner.goals import Recording
from pytest_llmperf.runner.hosts.host import Host, HostLostError
from pytest_llmperf.runner.messages import Job, Notice, Proceed, Suite
from pytest_llmperf.runner.partner import Partner
from pytest_llmperf.runner.progress import Progress
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.steering import Steering, TestEnded, Word
from pytest_llmperf.runner.worker_process import WorkerProcess


@dataclass(frozen=True)
class Share:
    """Of a round's tests, for one of several workers that run at the same time."""

    tests: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""


Split = Callable[[tuple[str, ...], int], Sequence[Share]]
"""From a round's tests and its number."""


@dataclass
class Loop:
    goal: Recording
    side: Side
    job: Job
    """What the jobs of all workers have in common."""
    say: Say
    word: Word | None = None
    early: WorkerProcess | None = None
    """Started already, for the first round."""
    on_round: Callable[[], None] = lambda: None
    known_gates: Sequence[Tolerances] = ()
    """Of these tests, from an earlier loop. Until it is known that none gates `load_s`, the sides load one by one."""

    def run(
        self,
        tests: Sequence[str],
        earlier: Mapping[Key, Series] | None = None,
        *,
        split: Split | None = None,
        stands: Callable[[TestEnded], bool] = lambda _: True,
    ) -> Generator[TestEnded]:
        """Yields each test that stands, as soon as that is final. Closing this stops every worker."""
        series, apart = dict(earlier or {}), set[str]()
        done = {test_id: len(each.latest.processes) for (test_id, _), each in series.items()}
        waiting = {test_id: done.get(test_id, 0) + 1 for test_id in tests}
        olds: dict[str, Side | None] = dict.fromkeys(tests, self.goal.old)
        pairs = Counter[tuple[str, Side | None]]()
        started_s, taken = time.monotonic(), 0

        def progress(text: str | None) -> Progress:
            """It counts processes of single tests."""
            left = sum(max(1, self.goal.likely_processes + 1 - number) for number in waiting.values())
            return Progress(text, taken, left, (time.monotonic() - started_s) / taken if taken else None)

        while waiting:
            rounds = {each: (number, olds[each], each in apart) for each, number in waiting.items()}
            number, old, is_apart = first = min(rounds.values(), key=lambda each: each[0])
            chosen = tuple(each for each in rounds if rounds[each] == first)
            text = self.goal.progress(number, chosen, pairs[chosen[0], old] + 1 if old else None)
            self.on_round()
            self.say(progress(text))
            shares = split(chosen, number) if split else [Share(chosen)]
            for ended, clashed in self._round(shares, number, series, old, is_apart):
                test_id = ended.finished.id
                if clashed:
                    self.say(Notice(f"{test_id}: the sides cannot run together, so whole processes alternate"))
                    apart.add(test_id)
                elif ended.again and stands(ended):
                    series |= ended.series
                    waiting[test_id], olds[test_id] = number + 1, ended.old
                    pairs[test_id, old] += 1
                else:
                    del waiting[test_id]
                    yield from filter(stands, [ended])
                taken += 1
                if waiting:
                    self.say(progress(text))

    def _round(
        self, shares: Sequence[Share], number: int, series: Mapping[Key, Series], old: Side | None, is_apart: bool
    ) -> Iterator[tuple[TestEnded, bool]]:
        """Each test, and whether its sides clashed."""
        is_apart = old is not None and (is_apart or not (old.listens and self.side.listens))
        job = replace(self.job, number=number, has_partner=old is not None and not is_apart, is_paired=bool(old))
        # A test that has kept its limits alone is not held to them again beside another side.
        if old and self.goal.old is None:
            job = replace(job, check_limits=False)
        has_memory = {key for key, each in series.items() if (each.new if old else each.alone)}
        steered: dict[Assignment, Steering] = {}
        with _telling_what_ran(steered), Workers(self.say, self.goal.host) as workers:
            partner = None
            if old:
                theirs = replace(job, tests=shares[0].tests, check_limits=False)
                known = [each.tolerances for (test_id, _), each in series.items() if test_id in theirs.tests]
                known += map(dict, self.known_gates)
                partner = Partner(
                    Assignment(workers, old.environment, theirs, prefix="old side: "),
                    Steering(_OldSide(self.goal), old, {}, has_memory=has_memory),
                    overlaps=job.has_partner and bool(known) and not any("load_s" in each for each in known),
                )
                if is_apart:
                    partner.run_ahead()
            steered |= {
                self._assign(workers, job, share): Steering(
                    self.goal, self.side, series, number=number, word=self.word, partner=partner, has_memory=has_memory
                )
                for share in shares
            }
            while steered:
                assignment = workers.wait(steered)
                if assignment.question is None:
                    del steered[assignment]
                    continue
                steering = steered[assignment]
                assignment.answer(steering.answer(assignment.question))
                while steering.ended:
                    ended = steering.ended.pop()
                    yield ended, bool(partner and partner.has_clashed(ended.finished.id, new_side_broke=ended.broke))
            if partner:
                partner.run_out()

    def _assign(self, workers: Workers, job: Job, share: Share) -> Assignment:
        own = self.side.environment
        environment = replace_field(own, variables={**own.variables, **share.variables})
        early, self.early = (None, self.early) if share.variables else (self.early, None)
        return Assignment(workers, environment, replace(job, tests=share.tests), prefix=share.prefix, early=early)


@contextmanager
def _telling_what_ran(assignments: Collection[Assignment]) -> Iterator[None]:
    try:
        yield
    except HostLostError as lost:
        lost.running = [each.running for each in assignments if each.running]
        raise


def survey(sides: Sequence[Side], job: Job, host: Host | None = None) -> list[Suite | None]:
    """What pytest finds on each side. Where it does not get that far, the side's log says why."""
    suites: list[Suite | None] = [None] * len(sides)
    with Workers(lambda _: None, host or Host()) as workers:
        assignments = [Assignment(workers, side.environment, job) for side in sides]
        for place, (side, assignment) in enumerate(zip(sides, assignments, strict=True)):
            while said := assignment.next_question():
                assignment.answer(Proceed())
                if isinstance(said, Suite):
                    side.log.note(said)
                    suites[place], side.listens = said, said.listens
            if assignment.failure:
                side.log.failed[""] = assignment.failure
    return suites


class _OldSide(Recording):
    def __init__(self, goal: Recording) -> None:
        super().__init__(goal.settings)
        self.only_metric = goal.only_metric

    def wants_count(self, outcome: Outcome) -> bool:
        return self.only_metric is None

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        return False
