"""One trial, with what the machine did meanwhile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.machine import probe
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.records.samples import Trial, to_waits_us

__tracebackhide__ = True

_UNSEEN_PAIRS = 2


@dataclass(frozen=True)
class TrialPlan:
    deadline: Deadline
    warmup: int | None = None
    setup: Callable[[], object] | None = None
    stages: Stages = field(default_factory=Stages)


@contextmanager
def prepared(subject: Subject, plan: TrialPlan) -> Iterator[None]:
    """Around each generation."""
    with plan.deadline.guard(subject.name):
        if plan.setup:
            plan.setup()
        subject.prepare()
        yield


def run_trial(subject: Subject, plan: TrialPlan, *, whole_machine: bool = False) -> Trial:
    counters = probe.machine_counters if whole_machine else probe.cpu_counters
    with prepared(subject, plan):
        before = counters()
        plan.stages.begin()
        times = subject.generate()
        stages_us = plan.stages.end()
        cpu_us, queued_us = map(_growth, before, counters())
    seen = subject.seen
    return Trial(
        probe_us=probe.host_probe_us(),
        cpu_us=cpu_us,
        queued_us=queued_us,
        stages_us=stages_us,
        reasoning=seen.reasoning,
        chunks=seen.chunks,
        characters=seen.characters,
        tail_us=None if seen.end_s is None else max(0, round(seen.end_s * 1e6) - round(times[-1] * 1e6)),
        waits_us=to_waits_us(times),
    )


def served_trial(subject: Subject, plan: TrialPlan) -> Trial:
    """This process only waits for a server on this machine, whose speed depends on the host all the same.

    The machine's counters stand in for the server's. They include its neighbours, so they give it one core at most.
    """
    trial = run_trial(subject, plan, whole_machine=True)
    unqueued_us = max(0, trial.whole_us - (trial.queued_us or 0))
    return replace(trial, cpu_us=trial.cpu_us and min(trial.cpu_us, unqueued_us))


def _growth(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else max(0, after - before)


def unseen_pairs(subject: Subject, plan: TrialPlan) -> tuple[tuple[Trial, ...], tuple[Trial, ...]]:
    """Short trials at lengths that the process has not met, and the repeat of each."""
    trials = []
    for _ in range(_UNSEEN_PAIRS):
        if variant := subject.at_unseen_lengths():
            trials += [Trial(waits_us=run_trial(variant, plan).waits_us) for _ in range(2)]
    return tuple(trials[0::2]), tuple(trials[1::2])
