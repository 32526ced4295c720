"""Timing the workers of a crew, one trial at a time."""

import random
import time
from collections.abc import Sequence
from itertools import count
from typing import cast

from msgspec.structs import replace

from pytest_llmperf.judge.decide import Table
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.runner import policies
from pytest_llmperf.runner.case import Case
from pytest_llmperf.runner.crew import ClashError, Crew
from pytest_llmperf.runner.judging import Judging
from pytest_llmperf.runner.messages import Go, Ready, Stop, Timed, Warm, WarmUp
from pytest_llmperf.runner.policies import Pace
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import Member, Steps, answer_all


def time_next(crew: Crew, case: Case, judging: Judging) -> Steps[None]:
    """Times the next measurement.

    Two sides take turns. Workers of a single side run one after another, each as if it were alone. If the sides have
    reached different measurements, the old side goes first.
    """
    ready = [each for each in crew.present if each.is_at(Ready)]
    first = next((each for each in ready if each.side is case.old), ready[0])
    alike = [each for each in ready if _keys(each) == _keys(first)]
    new, old = ([each for each in alike if each.side is side] for side in (judging.new, case.old))
    in_turns, steady_s = len(new) == len(old), dict[Side, float | None]()
    # The warm-up of a set of prompts times the first call on each, so such workers warm up one at a time.
    has_prompts = any(each.prompts and not each.conversations for each in cast(Ready, first.question).measurements)
    for pairs in [list(zip(new, old, strict=True))] if in_turns else [[(each,)] for each in alike]:
        members = [each for pair in pairs for each in pair]
        turns = _Turns(pairs, case, judging)
        for member in members:
            member.took_turns = in_turns
        for group in [[each] for each in members] if has_prompts else crew.side_by_side(members):
            yield from answer_all(group, lambda each: WarmUp(judging.plan.trials is None, steady_s.get(each.side)))
            steady_s.update((each.side, each.question.steady_s) for each in group if isinstance(each.question, Warm))
        workers = len(pairs) if in_turns else case.size(judging.plan, crew.bench.cores, case.old)[0]
        if not (yield from turns.take(workers)) and crew.is_crowded:
            raise ClashError
        # What a leader does after its trials is timed too, so leaders stop apart. The others need a core only briefly.
        leaders, others = members[:2], members[2:]
        has_cores = len(crew.side_by_side(members)) == 1
        for group in [leaders[:1] + others, leaders[1:]] if has_cores else [others, leaders[:1], leaders[1:]]:
            yield from answer_all([each for each in group if each.is_at(Timed)], lambda _: Stop())


class _Turns:
    """The turns of one worker, or of pairs of workers. In a `compare()`, each worker has several measurements."""

    def __init__(self, pairs: Sequence[Sequence[Member]], case: Case, judging: Judging) -> None:
        self._pairs, self._case, self._judging = pairs, case, judging
        self._ready, self._in_turns = cast(Ready, pairs[0][0].question), len(pairs[0]) > 1
        places = range(len(self._ready.measurements))
        self._trials: dict[tuple[Member, int], list[Trial]] = {
            (member, place): [] for pair in pairs for member in pair for place in places
        }
        self._latest: dict[tuple[Member, int], Process] = {}

    def take(self, workers: int) -> Steps[bool]:
        """Returns whether every worker finished. A side's time budget is shared among `workers`."""
        going = [[each for each in self._trials if each[0] in pair] for pair in self._pairs]
        pace, rng, elapsed_s, timed_s = self._pace(workers), random.Random(), 0.0, 0.0
        for turn in count():
            with_health = not self._in_turns and policies.is_check_due(pace, turn + 1)
            for member, place in policies.order_of_turn(going, rng):
                go = Go(place, turn if len(self._trials) > 1 else None, with_health, then_rest=self._in_turns)
                started_s = time.monotonic()
                if not (member.is_at(Warm, Timed) and isinstance(said := (yield from member.ask(go)), Timed)):
                    return False
                if said.process is None:
                    going = [[each for each in group if each != (member, place)] for group in going]
                else:
                    self._latest[member, place] = said.process
                    self._trials[member, place] += said.process.trials
                    elapsed_s += time.monotonic() - started_s
                    timed_s += said.process.trials[-1].seconds
            if self._ready.measurements[0].ends_by_itself:
                if not any(going):
                    break
            elif policies.enough(pace, turn + 1, max(elapsed_s, timed_s) / len(self._trials), self._is_settled):
                break
        return True

    def _pace(self, workers: int) -> Pace:
        first, *others = self._ready.measurements
        has_slow_calls = any(each.key in self._judging.with_slow_calls for each in self._ready.measurements)
        return policies.pace(
            self._judging.plan,
            workers=workers,
            in_turns=self._in_turns,
            asks_judge=not (self._case.old or others),
            trials=self._ready.trials,
            prompts=len(first.prompts),
            slow_calls="seen" if has_slow_calls else "unlikely" if self._ready.is_model else "possible",
        )

    def _is_settled(self, is_early: bool) -> bool:
        old, new = self._case.old, self._judging.new
        for place, each in enumerate(self._ready.measurements):
            table = self._case.tables.get(each.key, Table(self._ready.tolerances))
            if not self._in_turns:
                table = Table(table.tolerances, alone=self._so_far(place, new, table.alone))
            elif self._judging.takes(each.key, old, table):
                table = replace(table, new=self._so_far(place, new, table.new), old=self._so_far(place, old, table.old))
            else:
                continue
            if self._judging.wants_more_trials(table, is_early=is_early):
                return False
        return True

    def _so_far(self, place: int, side: Side | None, earlier: Measurement | None) -> Measurement:
        taken = (each for each in self._trials if each[0].side is side and each[1] == place)
        processes = (replace(self._latest[each], trials=tuple(self._trials[each])) for each in taken)
        return replace(self._ready.measurements[place], processes=(*(earlier.processes if earlier else ()), *processes))


def _keys(member: Member) -> list[Key]:
    return [each.key for each in cast(Ready, member.question).measurements]
