"""Answering one worker: how many trials it takes, when it counts its work, and what becomes of each test."""

import random
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_llmperf.judge import counts, estimate
from pytest_llmperf.judge.outcomes import with_ratios
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Packages
from pytest_llmperf.records.metrics import METRICS, gates
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner import pacing
from pytest_llmperf.runner.goals import Next, Recording
from pytest_llmperf.runner.messages import (
    BodyEnded,
    Counted,
    Decision,
    Finished,
    Go,
    Loaded,
    Measured,
    Order,
    Pooled,
    Proceed,
    Question,
    Ready,
    Started,
    Stop,
    Suite,
    Timed,
    WarmUp,
)
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.last_runs import LastRuns

if TYPE_CHECKING:
    from pytest_llmperf.runner.partner import Partner

Word = Callable[[Sequence[Outcome], Sequence[Outcome]], Decision]
"""From a test's outcomes, and those of them that fail it, to the text of its reports."""
_Turns = Generator[Go, Process | None]


@dataclass(frozen=True)
class TestEnded:
    """A test in one process."""

    finished: Finished
    series: Mapping[Key, Series]
    outcomes: Sequence[Outcome]
    packages: Packages
    again: bool
    old: Side | None
    """The side that its next process is paired with."""
    broke: bool
    """It failed, and not for a verdict."""


class Steering:
    def __init__(
        self,
        goal: Recording,
        side: Side,
        earlier: Mapping[Key, Series],
        *,
        number: int = 1,
        word: Word | None = None,
        partner: "Partner | None" = None,
        has_memory: Collection[Key] = (),
    ) -> None:
        """`earlier` is from the processes before this one, which is the tests' `number`th.

        For the measurements in `has_memory`, one of those has counted the peak memory.
        """
        self.ended: list[TestEnded] = []
        self.series: dict[Key, Series] = {}
        self._goal, self.side, self._earlier = goal, side, earlier
        self._number, self._word, self._partner, self._has_memory = number, word, partner, has_memory
        self._outcomes: dict[str, dict[Key, Outcome]] = {}
        self._dropped: dict[Key, Collection[int]] = {}
        self._test, self._next, self._failing = "", Next(()), False

    def answer(self, question: Question) -> Order:
        match question:
            case Suite():
                self.side.account.note(question)
                self._goal.note(question)
            case Started():
                self._start(question)
            case Loaded():
                return self._warm_up(question.keys)
            case Ready():
                self._turns = self._take_turns(question)
                return self._next_turn(None)
            case Timed():
                return self._next_turn(question.process)
            case Measured():
                return self._pool(question)
            case Counted():
                return self._add_work(question)
            case BodyEnded():
                return self._decide(question)
            case Finished():
                self._end(question)
        return Proceed()

    def _start(self, started: Started) -> None:
        self._test, self._next, self._failing = started.id, Next(()), False
        if self._partner:
            self._partner.start(started)

    def _warm_up(self, keys: tuple[Key, ...]) -> WarmUp:
        if self._partner:
            self._partner.warm_up(keys)
        only = self._goal.only_metric
        wants_memory = only is None or METRICS[only].unit == "bytes"
        return WarmUp(
            count_memory=wants_memory and any(key not in self._has_memory for key in keys),
            at_unseen_lengths=only in (None, counts.NEW_LENGTHS),
            until_steady=self._goal.trials is None,
        )

    def _next_turn(self, timed: Process | None) -> Go | Stop:
        try:
            return self._turns.send(timed)
        except StopIteration:
            return Stop()

    def _take_turns(self, ready: Ready) -> _Turns:
        partner = self._partner if self._partner and self._partner.meets(ready) else None
        if partner or len(ready.blanks) > 1 or ready.blanks[0].ends_by_itself or ready.blanks[0].prompts:
            return self._in_turns(ready, partner)
        return self._alone(ready)

    def _alone(self, ready: Ready) -> _Turns:
        (blank,), goal = ready.blanks, self._goal
        last: Process | None = None
        # Memory is counted only after the trials.
        of_times = {name: each for name, each in ready.tolerances.items() if name != "peak_memory_bytes"}

        def judged(trials: Sequence[Trial]) -> Outcome:
            assert last is not None
            so_far = replace(blank, processes=(replace(last, trials=tuple(trials)),))
            series = self._earlier.get(blank.key, Series(of_times)).plus(so_far)
            return goal.judge(series, self.side.account.packages)

        looks = goal.looks and not self._partner
        schedule = pacing.alone(
            count=ready.trials or goal.trials,
            budget_s=goal.settings.budget_s,
            is_clear=(lambda trials: not judged(trials).suspect) if looks else None,
            may_end_early=(lambda trials: goal.may_end_early(judged(trials))) if looks and blank.source else None,
        )
        try:
            look = next(schedule)
            while last := (yield Go(with_health=look)):
                look = schedule.send(last.trials[0])
        except StopIteration as end:
            self._dropped[blank.key] = end.value

    def _in_turns(self, ready: Ready, partner: "Partner | None") -> _Turns:
        """In random order within each turn, so that neither a drift nor what ran just before favours a side."""
        sides: dict[tuple[Partner | None, int], list[Trial]] = {
            (whose, place): [] for whose in {None, partner} for place in range(len(ready.blanks))
        }
        going, last = list(sides), dict[tuple["Partner | None", int], Process]()
        for turn in count():
            if partner and partner.has_clashed(self._test):
                return
            for whose, place in random.sample(going, len(going)):
                go = Go(place, turn if len(sides) > 1 else None)
                if timed := whose.turn(go) if whose else (yield go):
                    sides[whose, place] += timed.trials
                    last[whose, place] = replace(timed, trials=tuple(sides[whose, place]))
                else:
                    going.remove((whose, place))
            if ready.blanks[0].ends_by_itself:
                wanted = bool(going)
            else:
                noisy = None if partner is None or len(going) < len(sides) else self._is_noisy(ready, partner, last)
                budget_s = self._goal.settings.budget_s
                wanted = pacing.wants_another_turn(
                    [*sides.values()],
                    count=ready.trials or self._goal.trials,
                    budget_s=budget_s,
                    noisy=noisy,
                    prompts=len(ready.blanks[0].prompts),
                )
            if not wanted:
                return

    def _is_noisy(
        self, ready: Ready, partner: "Partner", so_far: Mapping[tuple["Partner | None", int], Process]
    ) -> bool:
        return any(
            len(so_far[None, place].trials) < 6
            or (
                len(so_far[None, place].trials) < 40
                and estimate.wants_more_turns(
                    replace(blank, processes=(so_far[partner, place],)),
                    replace(blank, processes=(so_far[None, place],)),
                    gates(blank, ready.tolerances),
                )
            )
            for place, blank in enumerate(ready.blanks)
            if self._goal.takes(blank.key, partner.side)
        )

    def _pool(self, measured: Measured) -> Pooled:
        new, key = measured.measurement, measured.measurement.key
        old = self._partner.measurement(key) if self._partner else None
        if new.processes or new.problem:
            dropped, side_by_side = self._dropped.pop(key, ()), bool(self._partner and self._partner.overlaps)
            new = replace(new, processes=tuple(_as_kept(each, dropped, side_by_side) for each in new.processes))
            new = replace(new, source=new.source and self.side.with_history(new.source))
            series = self._earlier.get(key, Series(measured.tolerances))
            if self._partner and self._goal.takes(key, self._partner.side):
                series = series.plus_pair(new, old)
            elif new.problem or not (self._partner and series.alone):
                series = series.plus(new)
        else:
            series = self.series[key]
        if key in self.side.work:
            work, trace = self.side.work[key]
            series = series.with_latest(replace(series.latest, work=work, trace=trace))
        if series.old and old:
            series = replace(series, old=replace(series.old, work=old.work))
        outcome = self._judge(series)
        latest = series.latest
        return Pooled(
            latest,
            outcome.machine_state,
            count=latest.is_countable and self._goal.wants_count(outcome),
            may_repeat=self._number < self._goal.most_processes,
            with_trace=self._goal.looks and outcome.verdict in ("regressed", "inconclusive"),
        )

    def _add_work(self, counted: Counted) -> Pooled:
        series, work, trace = self.series[counted.key], counted.work, None
        try:
            trace = counted.trace and LastRuns(Path(self._goal.settings.root)).save_trace(counted.key, counted.trace)
        except InputError:
            work = replace(work, notes=(*work.notes, "No trace was saved: the project's folder cannot be written."))
        self.side.work[counted.key] = work, trace
        outcome = self._judge(series.with_latest(replace(series.latest, work=work, trace=trace)))
        may_repeat = self._number < self._goal.most_processes
        return Pooled(self.series[counted.key].latest, outcome.machine_state, may_repeat=may_repeat)

    def _judge(self, series: Series) -> Outcome:
        key = series.latest.key
        self.series[key] = series
        self.side.account.measured |= {key} if series.latest.processes else set()
        outcome = self._outcomes.setdefault(self._test, {})[key] = self._goal.judge(series, self.side.account.packages)
        return outcome

    def _decide(self, body: BodyEnded) -> Decision:
        outcomes = list(self._outcomes.get(self._test, {}).values())
        clashed = self._partner is not None and self._partner.finish(self._test)
        has_verdict = not (body.raised or body.count_later)
        if clashed or body.undecided:
            self._next = Next(outcomes, again=has_verdict, old=self._goal.old)
        elif has_verdict and outcomes and all(outcome.verdict != "invalid" for outcome in outcomes):
            self._next = self._goal.decide(outcomes, self._number)
            self._outcomes[self._test] = {outcome.key: outcome for outcome in self._next.outcomes}
        outcomes = with_ratios(self._next.outcomes or outcomes)
        is_final = has_verdict and not self._next.again
        if is_final and not clashed and (missing := self._goal.missing(self._test, outcomes)):
            outcomes += missing
            self._outcomes.setdefault(self._test, {}).update({each.key: each for each in missing})
        failing = list(filter(self._goal.fails, outcomes)) if is_final else []
        self._failing = bool(failing)
        decision = self._word(outcomes, failing) if self._word else Decision()
        return replace(decision, again=self._next.again, inconclusive=decision.inconclusive if is_final else None)

    def _end(self, finished: Finished) -> None:
        if finished.count_later:
            return
        self.side.account.note(finished)
        outcomes = self._outcomes.pop(finished.id, {})
        self.ended.append(
            TestEnded(
                finished,
                series={key: self.series[key] for key in outcomes if key in self.series},
                outcomes=[] if finished.lost else with_ratios(list(outcomes.values())),
                packages=self.side.account.packages,
                again=finished.passed and self._next.again,
                old=self._next.old,
                broke=not (finished.passed or finished.skipped or finished.absent or self._failing),
            )
        )


def _as_kept(process: Process, dropped: Collection[int], loaded_side_by_side: bool) -> Process:
    return replace(
        process,
        load_s=None if loaded_side_by_side else process.load_s,
        dropped=len(dropped),
        trials=tuple(trial for place, trial in enumerate(process.trials) if place not in dropped),
        dropped_trials=tuple([process.trials[place] for place in sorted(dropped)]),
    )
