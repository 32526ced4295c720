"""Workers that are alive together. The first of each side shows what a test needs, and others follow if they fit."""

from collections.abc import Callable, Sequence
from typing import cast

from msgspec.structs import replace

from pytest_llmperf.machine.memory import HOST
from pytest_llmperf.runner import policies
from pytest_llmperf.runner.bench import Bench
from pytest_llmperf.runner.case import Case
from pytest_llmperf.runner.messages import (
    BodyEnded,
    Finished,
    FirstCall,
    Job,
    Loaded,
    Measured,
    Proceed,
    Ready,
    Started,
)
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import Member, Steps, answer_all

_STOPS = Ready, Measured, BodyEnded, Finished
# These metrics are right only in a worker that starts alone.
_OF_A_START = {"load_s", "first_call_s"}


class ClashError(Exception):
    """Workers may have disturbed each other, so what they gave is no result."""


class Crew:
    def __init__(self, bench: Bench, seats: Sequence[Side], job: Job) -> None:
        """Its first seats are those of the leaders, one for each side. `job.tests` are run in that order."""
        self.members: dict[int, Member] = {}
        """By seat. A seat is filled once it is known that there is room."""
        self.bench, self._seats, self._job = bench, seats, job
        self._leaders = len(set(seats))
        self._free_at_first = bench.host.free_memory() if seats[1:] else {}

    @classmethod
    def of(cls, member: Member, bench: Bench) -> "Crew":
        """One worker that is already at work."""
        crew = cls(bench, [member.side], Job(()))
        crew.members[0] = member
        return crew

    @property
    def present(self) -> list[Member]:
        return [member for _, member in sorted(self.members.items())]

    @property
    def is_crowded(self) -> bool:
        return len(self.members) > 1

    def leader(self, side: Side | None) -> Member | None:
        return next((each for each in self.present if each.side is side), None)

    def begin(self, case: Case, first_call: Callable[[Member], FirstCall]) -> None:
        self._case, self._first_call, self._may_hire = case, first_call, True
        self._room = min(len(self._seats), case.room or len(self._seats))
        self._one_by_one = any(_OF_A_START & table.tolerances.keys() for table in case.tables.values())
        self.members = {seat: each for seat, each in self.members.items() if each.can_begin}
        for member in self.present:
            member.begin(case.id)

    def gather(self) -> Steps[None]:
        """Takes every worker that fits to its next measurement, or to the end of the test."""
        is_first = self._may_hire
        if is_first and self._case.need:
            self._fit()
        while group := self._next_group(is_first):
            for seat in group:
                if seat not in self.members:
                    self._hire(seat, beside=len(group))
            yield from self._advance([self.members[seat] for seat in group if seat in self.members])
            self._inspect([self.members[seat] for seat in group if seat in self.members])
            is_first = False
        self._may_hire = False

    def side_by_side(self, members: Sequence[Member]) -> list[Sequence[Member]]:
        """In groups that have a core for each of their threads."""
        threads = max(each.threads or self.bench.cores for each in members) if members else 1
        size = 1 if self._one_by_one else max(1, self.bench.cores // threads)
        return [members[start : start + size] for start in range(0, len(members), size)]

    def dismiss(self, members: Sequence[Member]) -> None:
        self.members = {seat: each for seat, each in self.members.items() if each not in members}
        self.bench.dismiss(members)

    def _next_group(self, is_first: bool) -> list[int]:
        seats = range(self._room) if self._may_hire else sorted(self.members)
        behind = [seat for seat in seats if not (seat in self.members and self.members[seat].is_at(*_STOPS))]
        if self._one_by_one or len(behind) < 2:
            return behind[:1]
        if behind[0] >= self._leaders or (is_first and self._case.need):
            return behind
        foretold = self._room_by_baseline() if is_first else 1
        return behind if foretold == self._room else behind[: self._leaders if foretold >= self._leaders else 1]

    def _room_by_baseline(self) -> int:
        """The room that the baseline's peak memory suggests.

        A baseline does not say where its memory lay, so every device must have that much. The host must have twice as
        much, since the new code may take more.
        """
        if self._case.recorded_bytes is None or self._case.was_exclusive or self._leaders == 1:
            return 1
        free, size = self.bench.host.free_memory(), self._case.recorded_bytes + policies.WORKER_BYTES
        return policies.room(free, dict.fromkeys(free, size) | {HOST: 2 * size}, [{}] * self._room)

    def _hire(self, seat: int, beside: int) -> None:
        job, side, leads = self._job, self._seats[seat], seat < self._leaders
        own = replace(
            job,
            tests=job.tests[job.tests.index(self._case.id) :],
            number=job.number + seat // self._leaders,
            check_limits=job.check_limits and seat == 0,
            has_siblings=len(self._seats) > 1,
            leads=leads,
        )
        self.members[seat] = self.bench.hire(side, own, fresh=self._one_by_one)
        self.members[seat].begin(self._case.id)
        if leads and beside <= self._leaders and not self._one_by_one and self._case.id == job.tests[0]:
            self.bench.keep_spares(self._seats[self._leaders : self._room], job, beside)

    def _advance(self, group: Sequence[Member]) -> Steps[None]:
        while not all(each.is_at(*_STOPS) for each in group):
            for member in group:
                member.loaded_alone &= not (group[1:] and member.is_at(Started, Loaded))
                if member.reply is not None:
                    member.answer(member.reply)
                elif isinstance(started := member.question, Started):
                    self._note_marker(started)
                    member.answer(Proceed())
            if not all(each.is_at(Loaded, *_STOPS) for each in group):
                yield
            elif loaded := [each for each in group if each.is_at(Loaded)]:
                yield from self._call_once(loaded)

    def _call_once(self, members: Sequence[Member]) -> Steps[None]:
        yield from self.bench.come_to_rest()
        for member in members:
            member.threads = member.question.threads if isinstance(member.question, Loaded) else None
        for group in self.side_by_side(members):
            for member in group:
                member.called_alone = len(group) == 1
            yield from answer_all(group, self._first_call)

    def _note_marker(self, started: Started) -> None:
        case = self._case
        case.was_exclusive &= started.exclusive is not False
        if started.exclusive or case.was_exclusive:
            self._leave_room_for_one(remember=not started.exclusive)

    def _inspect(self, arrived: Sequence[Member]) -> None:
        """Lowers the room by what these workers have shown: failures, shared ports and files, and memory."""
        ready = [each.question for each in self.present if isinstance(each.question, Ready)]
        if any(_has_failed(each, beside_ready=bool(ready)) for each in self.present) and self.is_crowded:
            raise ClashError
        self._may_hire &= all(each.is_at(Ready) for each in arrived)
        if not (ready and self._seats[1:] and any(each.is_at(Ready) for each in arrived)):
            return
        for member in arrived:
            member.holds = member.question.holds if isinstance(member.question, Ready) else ()
        held = [name for each in ready for name in each.holds]
        if len(set(held)) < len(held) or self.bench.shared & set(held) or _disturb_each_other(ready):
            self._leave_room_for_one(remember=True)
        if _OF_A_START & ready[0].tolerances.keys():
            self._one_by_one = True
            self.dismiss([each for each in self.present if not (each.loaded_alone or each.is_at(Ready))])
        if ready[0].measurements[0].ends_by_itself:
            self._case.is_long = True
            self._shrink(policies.LONG_RUNS_AT_ONCE)
        self._weigh([each for each in arrived if each.is_at(Ready)])
        self._fit()

    def _weigh(self, arrived: Sequence[Member]) -> None:
        """Notes each worker's memory. The drop in free memory counts too, which covers a GPU and a container."""
        others = [each for each in (*self.present, *self.bench.spares) if each not in arrived]
        gone = {
            place: self._free_at_first.get(place, size) - size - sum(each.held.get(place, 0) for each in others)
            for place, size in self.bench.host.free_memory().items()
        }
        for member in arrived:
            ready = cast(Ready, member.question)
            member.held = {place: max(0, size // len(arrived)) for place, size in gone.items()}
            member.held[HOST] = max(member.held[HOST], ready.host_bytes)
            on_gpu = any(each.setup and each.setup.gpu_share for each in ready.measurements)
            for place, size in member.held.items():
                grows = ready.growth_bytes if size and on_gpu != (place == HOST) else 0
                self._case.need[place] = max(self._case.need.get(place, 0), size + grows)

    def _fit(self) -> None:
        # The old side may take as much as it did when it was recorded.
        least = (self._case.recorded_bytes or 0) * (self._leaders - 1)
        need = {place: max(size, least) for place, size in self._case.need.items() if size}
        held = [self.members[seat].held if seat in self.members else {} for seat in range(self._room)]
        self._shrink(policies.room(self.bench.host.free_memory(), need, held))

    def _shrink(self, room: int) -> None:
        """Dismisses the workers beyond `room`, keeping the sides equal in number."""
        room = max(1, room - room % self._leaders)
        if room < self._room:
            self._room = self._case.room = room
            self.dismiss([each for seat, each in self.members.items() if seat >= room])

    def _leave_room_for_one(self, *, remember: bool) -> None:
        if self.is_crowded:
            raise ClashError
        self._room = self._case.room = 1
        self._case.is_exclusive |= remember


def _has_failed(member: Member, *, beside_ready: bool) -> bool:
    """Whatever fails beside siblings may be due to them, such as a port that is taken or a GPU that is full."""
    match member.question:
        case Measured(measurement=measurement):
            return bool(measurement.problem)
        case BodyEnded() as body:
            return body.raised and not body.skipped and beside_ready
        case Finished() as finished:
            return not (finished.passed or finished.skipped or finished.absent)
    return False


def _disturb_each_other(ready: Sequence[Ready]) -> bool:
    """Whether workers clash without an error, as when a server finds its port taken or an engine offloads."""
    shares = {(each.key, each.setup.gpu_share) for said in ready for each in said.measurements if each.setup}
    is_offloaded = len(dict(shares)) < len(shares) or any(share and share < 1 for _, share in shares)
    ports = {sum(name.startswith("port ") for name in each.holds) for each in ready}
    return is_offloaded or len(ports) > 1 or any(each.restless for each in ready)
