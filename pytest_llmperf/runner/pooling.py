"""Adds a crew's measurements to the tables of its test, and has them judged and their work counted."""

from typing import cast

from msgspec.structs import replace

from pytest_llmperf.judge.decide import Decided, Table
from pytest_llmperf.records.answers import DRIFT
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.runner.case import Case, joined
from pytest_llmperf.runner.crew import ClashError, Crew
from pytest_llmperf.runner.judging import Judging
from pytest_llmperf.runner.messages import Counted, Measured, Pooled
from pytest_llmperf.runner.workers import Member, Steps


class Pooling:
    def __init__(self, crew: Crew, case: Case, judging: Judging) -> None:
        self.decided: dict[Key, Decided] = {}
        self.takes_times = True
        self._crew, self._case, self._judging = crew, case, judging

    def pool_next(self) -> Steps[None]:
        """Each worker gets back the measurement of its whole side, which is what its test sees."""
        crew, case, judging = self._crew, self._case, self._judging
        said = {each: cast(Measured, each.question) for each in crew.present if each.is_at(Measured)}
        key = next(iter(said.values())).measurement.key
        waiting = {member: self._add(member, each) for member, each in said.items() if each.measurement.key == key}
        self._decide(key)
        counts_later = False
        for leader in filter(waiting.__contains__, map(crew.leader, (case.old, judging.new))):
            assert leader is not None
            decided = self.decided.get(key)
            # On a GPU, work is counted after all tests. The verdict must then wait for the old side's.
            if counts_later or judging.wants_count(leader.side, case.tables[key], decided, is_whole=self._is_whole):
                is_bad = decided and decided.outcome.verdict in ("regressed", "inconclusive")
                with_trace = bool(is_bad and leader.side is judging.new and not judging.plan.records)
                order = replace(self._pooled(leader, waiting[leader]), count=True, with_trace=with_trace)
                if isinstance(counted := (yield from leader.ask(order)), Counted):
                    judging.keep_work(leader.side, counted)
                    self._decide(key)
                else:
                    del waiting[leader]
                    counts_later = not isinstance(counted, Measured) or not counted.measurement.problem
        for member, own in waiting.items():
            member.reply = self._pooled(member, own)

    @property
    def _is_whole(self) -> bool:
        return self._case.done[None, "new"] >= self._case.size(self._judging.plan, 0, None)[0]

    def _add(self, member: Member, said: Measured) -> Measurement:
        case, key, now = self._case, said.measurement.key, self._as_kept(said.measurement, member)
        table = case.tables.get(key, Table(said.tolerances))
        if self._crew.is_crowded and any(each.out_of_memory_at is not None for each in now.processes):
            raise ClashError
        member.side.log.measured |= {key} if now.processes else set()
        has_times, is_taken = now.processes and self.takes_times, self._judging.takes(key, case.old, table)
        if member.side is case.old:
            if has_times and case.has_old_memory and table.old is None:
                now = _with_memory_of(self._judging.own_baseline(now), now)
            old = joined(table.old, now) if has_times and is_taken else table.old
            table = table if old and old.problem else replace(table, old=old)
        elif now.problem:
            table = Table(said.tolerances, alone=now)
        elif has_times and is_taken:
            new = joined(table.new, now) if table.new else _with_memory_of(table.alone, now)
            table = replace(table, tolerances=said.tolerances, new=new)
        elif has_times and not (case.old and table.alone):
            table = replace(table, tolerances=said.tolerances, alone=joined(table.alone, now))
        case.tables[key] = table
        return now

    def _decide(self, key: Key) -> None:
        case, judging, table = self._case, self._judging, self._case.tables[key]
        if table.latest and self._crew.leader(judging.new):
            if judging.takes(key, case.old, table):
                table = replace(
                    table, lost_old=len(table.old.processes if table.old else ()) < case.done[case.old, "old"]
                )
            case.tables[key], self.decided[key] = judging.decide(table, case.old, is_whole=self._is_whole)

    def _pooled(self, member: Member, own: Measurement) -> Pooled:
        case, table, decided = self._case, self._case.tables[own.key], self.decided.get(own.key)
        if member.side is case.old:
            return Pooled(own if own.problem else table.old or own)
        may_repeat = case.has_more(self._judging.plan, self._crew.bench.cores, case.old)
        pooled = Pooled(table.latest or own, may_repeat=may_repeat)
        if decided is None:
            return pooled
        drift = decided.outcome.metrics.get(DRIFT)
        return replace(pooled, machine_state=decided.outcome.machine_state, answer_drift=drift and drift.value)

    def _as_kept(self, measurement: Measurement, member: Member) -> Measurement:
        """Without the figures that siblings have disturbed, and without turn numbers that pair nothing."""
        keeps_turns = member.took_turns or member.side is not self._case.old
        processes = (
            replace(
                each,
                load_s=each.load_s if member.loaded_alone else None,
                first_call_s=each.first_call_s if member.called_alone else None,
                trials=each.trials if keeps_turns else tuple(replace(trial, turn=None) for trial in each.trials),
            )
            for each in measurement.processes
        )
        source = measurement.source and member.side.with_history(measurement.source)
        return replace(measurement, processes=tuple(processes), source=source, exclusive=self._case.is_exclusive)


def _with_memory_of(earlier: Measurement | None, now: Measurement) -> Measurement:
    """Memory repeats, so a side that has been counted on this machine is not counted again."""
    if not (earlier and earlier.processes):
        return now
    first = earlier.processes[0]
    process = replace(now.processes[0], memory=first.memory, kept_bytes=first.kept_bytes, kept_calls=first.kept_calls)
    return replace(now, processes=(process,))
