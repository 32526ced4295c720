"""The old side of a pair. It moves only when the new side's steering asks, so the two never measure at once."""

from collections.abc import Callable

from msgspec.structs import replace

from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.records.samples import Process
from pytest_llmperf.runner.assignments import Assignment
from pytest_llmperf.runner.messages import Counted, Finished, Go, Question, Ready, Started, Stop, Timed
from pytest_llmperf.runner.steering import Steering


class Partner:
    """What it measures that the new side does not ask for at that moment, it measures alone."""

    def __init__(self, assignment: Assignment, steering: Steering, *, overlaps: bool) -> None:
        """If it `overlaps`, it sets a test up while the new side does. That halves the wait, and spoils `load_s`."""
        self.overlaps, self.side = overlaps, steering.side
        self._assignment, self._steering = assignment, steering
        self._test = ""
        self._over: set[str] = set()
        self._clashed: set[str] = set()
        self._took_turns: set[Key] = set()
        self._in_turns = self._apart = False

    def run_ahead(self) -> None:
        """For sides that cannot be alive together: whole processes alternate."""
        self._apart = True
        self.run_out()

    def run_out(self) -> None:
        while question := self._assignment.next_question():
            self._answer(question)

    def start(self, started: Started) -> None:
        self._test = started.id
        if started.to_count:
            self.run_out()
        elif (own := self._advance(lambda said: isinstance(said, Started) and said.id == started.id)) and self.overlaps:
            self._answer(own)

    def warm_up(self, keys: tuple[Key, ...]) -> None:
        self._advance(lambda said: isinstance(said, Ready) and tuple(blank.key for blank in said.blanks) == keys)

    def meets(self, ready: Ready) -> bool:
        """Whether it waits to take turns with these."""
        own = self._assignment.question
        self._in_turns = self._test not in self._over and isinstance(own, Ready)
        if self._in_turns and isinstance(own, Ready):
            self._took_turns |= {blank.key for blank in own.blanks}
            self._clashed |= {self._test} if _disturb_each_other(own, ready) else set()
        return self._in_turns

    def turn(self, go: Go) -> Process | None:
        if not (self._in_turns and isinstance(self._assignment.question, Ready | Timed)):
            return None
        self._assignment.answer(go)
        said = self._assignment.next_question()
        return said.process if isinstance(said, Timed) else None

    def measurement(self, key: Key) -> Measurement | None:
        self._advance(lambda said: key in self._steering.series and not isinstance(said, Counted))
        if not (series := self._steering.series.get(key)):
            return None
        return replace(series.latest, processes=tuple(self._as_paired(key, each) for each in series.latest.processes))

    def finish(self, test_id: str) -> bool:
        """Returns whether the sides clashed."""
        self._advance(lambda _: False)
        return self.has_clashed(test_id)

    def has_clashed(self, test_id: str, *, new_side_broke: bool = False) -> bool:
        """Whatever fails beside the other side may be due to that, such as a port that is taken or a full GPU."""
        return not self._apart and (new_side_broke or test_id in self._clashed)

    def _advance(self, is_wanted: Callable[[Question], bool]) -> Question | None:
        """To that question, but not past the end of the new side's test."""
        while self._test not in self._over and (question := self._assignment.next_question()):
            if is_wanted(question):
                return question
            self._answer(question)
        return None

    def _answer(self, question: Question) -> None:
        self._in_turns &= isinstance(question, Ready | Timed)
        self._assignment.answer(Stop() if self._in_turns else self._steering.answer(question))
        if isinstance(question, Finished):
            self._over.add(question.id)
        self._clashed |= {ended.finished.id for ended in self._steering.ended if ended.broke}
        self._steering.ended.clear()

    def _as_paired(self, key: Key, process: Process) -> Process:
        """The sides of a `compare()` take turns among themselves too, and those are no turns of the pair."""
        trials = process.trials if key in self._took_turns else tuple(replace(t, turn=None) for t in process.trials)
        return replace(process, trials=trials, load_s=None if self.overlaps else process.load_s)


def _disturb_each_other(one: Ready, other: Ready) -> bool:
    """Without an error: a server that finds its port taken may end unseen, and an engine may offload."""
    shares = [[blank.setup.gpu_share if blank.setup else None for blank in each.blanks] for each in (one, other)]
    offloaded = shares[0] != shares[1] or any(share and share < 1 for share in shares[0])
    share_a_port = len(one.ports) != len(other.ports) or bool(set(one.ports) & set(other.ports))
    share_a_file = bool(set(one.files) & set(other.files))
    return offloaded or share_a_port or share_a_file or one.restless or other.restless
