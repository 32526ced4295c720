"""One crew's attempt at one test: its measurements, its verdict, and what it needs next."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from msgspec import structs

from pytest_llmperf.judge.counts import NEW_LENGTHS
from pytest_llmperf.judge.outcomes import with_ratios
from pytest_llmperf.records.answers import DRIFT
from pytest_llmperf.records.measurement import Measurement, Packages
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner import turns
from pytest_llmperf.runner.case import Case
from pytest_llmperf.runner.crew import ClashError, Crew
from pytest_llmperf.runner.judging import Judging
from pytest_llmperf.runner.messages import BodyEnded, Decision, Finished, FirstCall, Measured, Proceed, Ready, Started
from pytest_llmperf.runner.policies import Seat
from pytest_llmperf.runner.pooling import Pooling
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import Member, Steps, answer_all

Word = Callable[[Sequence[Outcome], Sequence[Outcome]], Decision]
"""Writes a test's reports, from its outcomes and those of them that fail it."""


@dataclass(frozen=True)
class TestEnded:
    finished: Finished
    outcomes: Sequence[Outcome] = ()
    packages: Packages = field(default_factory=dict)
    before: Sequence[Measurement] = ()
    """The old side's measurements."""
    fails: bool = False
    """A verdict fails the test."""
    is_whole: bool = False
    """Its body ran to its end."""


class Attempt:
    def __init__(self, crew: Crew, case: Case, judging: Judging, word: Word | None, *, to_count: bool = False) -> None:
        """`to_count` is for a worker that runs the test once more, only to have its work counted."""
        self.counting_later: list[Member] = []
        self._crew, self._case, self._judging, self._word, self._to_count = crew, case, judging, word, to_count
        self._tables_before, self._done_before = dict(case.tables), case.done.copy()
        self._pooling = Pooling(crew, case, judging)
        self._ended: TestEnded | None = None
        self._is_final, self._next_old = False, case.old

    def run(self) -> Steps[TestEnded | None]:
        """`None` if the test needs another crew. After a `ClashError`, nothing that was measured is kept."""
        crew, case = self._crew, self._case
        crew.begin(case, self._first_call)
        try:
            while True:
                yield from crew.gather()
                yield from self._hear_why_old_skips()
                if not self._to_count:
                    case.done = self._done_before + Counter((case.old, self._seat(each)) for each in crew.present)
                if any(each.is_at(Measured) for each in crew.present):
                    yield from self._pooling.pool_next()
                elif any(each.is_at(Ready) for each in crew.present):
                    yield from turns.time_next(crew, case, self._judging)
                elif (yield from self._end_bodies()):
                    return self._finish()
        except ClashError:
            case.tables, case.done = self._tables_before, self._done_before
            raise

    def _first_call(self, member: Member) -> FirstCall:
        """Memory and predictions are taken once a side. New lengths are tried once a crew, and twice in a recording."""
        plan, old = self._judging.plan, self._case.old
        place = [each for each in self._crew.present if each.side is member.side].index(member)
        place_in_all = place + self._done_before[old, self._seat(member)]
        names = plan.only or METRICS
        has_memory = place_in_all or (
            self._case.has_old_memory if member.side is old else self._done_before[None, "new"]
        )
        return FirstCall(
            count_memory=not has_memory and any(METRICS[name].unit == "bytes" for name in names),
            at_new_lengths=(place_in_all < 2 if plan.records and not old else place == 0) and NEW_LENGTHS in names,
            predict=place_in_all == 0 and DRIFT in names,
        )

    def _hear_why_old_skips(self) -> Steps[None]:
        """Logs the old side's reason for a skip now, since the new side's verdict quotes it."""
        old = self._crew.leader(self._case.old)
        if old and isinstance(old.question, BodyEnded) and old.question.skipped:
            yield from old.ask(Decision(again=True))
        if old and isinstance(old.question, Finished) and old.question.skipped:
            old.side.log.note(old.question)

    def _end_bodies(self) -> Steps[bool]:
        """Returns `False` if a plugin runs the test again."""
        crew, case, leader = self._crew, self._case, self._crew.leader(self._judging.new)
        if case.old and crew.leader(case.old) and not any(key[0] == case.id for key in case.old.log.measured):
            case.barren.add(case.old)
        yield from answer_all(
            [each for each in crew.present if each.is_at(BodyEnded)],
            lambda each: self._conclude(cast(BodyEnded, each.question)) if each is leader else Decision(again=True),
        )
        # A verdict may fail the leader. Any other failure may be a sibling's doing.
        others = [each for each in crew.present if not (each is leader and self._ended and self._ended.fails)]
        if crew.is_crowded and not all(_is_sound(each, leader) for each in others):
            case.barren.discard(cast(Side, case.old))
            raise ClashError
        if not any(each.is_at(Started) for each in crew.present):
            return True
        # A plugin runs the test again, but only in this worker. With siblings, the times that were taken are kept.
        self._pooling, self._ended = Pooling(crew, case, self._judging), None
        self._pooling.takes_times = not crew.is_crowded
        case.tables = case.tables if crew.is_crowded else dict(self._tables_before)
        return False

    def _conclude(self, body: BodyEnded) -> Decision:
        judging, case = self._judging, self._case
        outcomes, has_verdict = (
            [each.outcome for each in self._pooling.decided.values()],
            not (body.raised or body.count_later),
        )
        again = has_verdict and (body.undecided or self._wants_another_crew())
        self._is_final = has_verdict and not again
        outcomes = with_ratios([*outcomes, *(judging.missing(case.id, outcomes) if self._is_final else ())])
        failing = list(filter(judging.fails, outcomes)) if self._is_final else []
        before = [table.old for key, table in case.tables.items() if table.old and key in self._pooling.decided]
        self._ended = TestEnded(Finished(case.id, passed=True), outcomes, {}, before, bool(failing), not body.raised)
        decision = self._word(outcomes, failing) if self._word else Decision()
        return structs.replace(decision, again=again, inconclusive=decision.inconclusive if self._is_final else None)

    def _wants_another_crew(self) -> bool:
        judging, case, cores = self._judging, self._case, self._crew.bench.cores
        decided = list(self._pooling.decided.values())
        if not decided or any(each.outcome.verdict == "invalid" for each in decided):
            return not decided and self._is_old_unheard
        if case.is_short(judging.plan, cores):
            return True
        for each in judging.still_open(decided):
            for wish in each.wants:
                self._next_old = judging.old_side(each.outcome.key) if wish == "old code" else None
                # A loop that may not build an old side leaves the test open, for one that may.
                if (wish == "old code" and not self._next_old) or case.has_more(judging.plan, cores, self._next_old):
                    return True
        return False

    def _finish(self) -> TestEnded | None:
        crew, new = self._crew, self._judging.new
        ends = {member: cast(Finished, member.question) for member in crew.present}
        finished = ends.get(cast(Member, crew.leader(new)))
        for member, its in ends.items():
            member.side.traces += filter(None, [its.trace])
            if its.count_later:
                self.counting_later.append(member)
            elif member is crew.leader(member.side):
                member.side.log.note(its)
            member.answer(Proceed())
        crew.dismiss([member for member, its in ends.items() if its.leaves])
        self._case.old = self._next_old
        if finished is None or finished.count_later or (finished.skipped and self._is_old_unheard):
            return None
        if finished.passed and self._ended and not self._is_final:
            return None
        outcomes = with_ratios([each.outcome for each in self._pooling.decided.values()])
        ended = replace(self._ended or TestEnded(finished, outcomes), finished=finished, packages=new.log.packages)
        return replace(ended, outcomes=()) if finished.lost else ended

    @property
    def _is_old_unheard(self) -> bool:
        """A named old side has yet to run the test, and may measure what the new side does not."""
        named = self._judging.named
        return named is not None and not self._case.done[named, "old"]

    def _seat(self, member: Member) -> Seat:
        return "new" if member.side is self._judging.new else "old"


def _is_sound(member: Member, leader: Member | None) -> bool:
    """A worker of the new side may skip the test only if its leader does."""
    finished, led = member.question, leader and leader.question
    if not isinstance(finished, Finished):
        return False
    must_pass = leader and member.side is leader.side and isinstance(led, Finished) and led.passed
    return finished.passed or ((finished.skipped or finished.absent) and not must_pass)
