"""One trial, with what the machine did meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.machine import cpu_use, probe
from pytest_llmperf.machine.energy import EnergyMeter
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.subject import ReadAnswer, Subject
from pytest_llmperf.records.samples import Trial, to_waits_us

__tracebackhide__ = True

_PAIRS_AT_NEW_LENGTHS = 2


@dataclass(frozen=True)
class TrialPlan:
    deadline: Deadline
    warmup: int | None = None
    setup: Callable[[], object] | None = None
    stages: Stages = field(default_factory=Stages)
    same_answers: bool | float | None = None


@contextmanager
def prepared(subject: Subject, plan: TrialPlan) -> Iterator[None]:
    """Wraps each generation: the time-out, the user's `setup`, and the subject's preparation."""
    with plan.deadline.guard(subject.name):
        if plan.setup:
            plan.setup()
        subject.prepare()
        yield


def run_trial(
    subject: Subject,
    plan: TrialPlan,
    server: Sequence[int] = (),
    on_answer: Callable[[ReadAnswer], None] = lambda _: None,
    meter: EnergyMeter | None = None,
) -> Trial:
    """`server` has the ids of the processes that do the work, where this one has not started them."""
    with prepared(subject, plan):
        metered, before = meter.read() if meter else None, cpu_use.read(server)
        plan.stages.begin()
        times = subject.generate()
        stages_us = plan.stages.end()
        after, millijoules = cpu_use.read(server), meter.since(metered) if meter else None
    seen = subject.seen
    trial = Trial(
        probe_us=probe.host_probe_us(),
        millijoules=millijoules,
        stages_us=stages_us,
        reasoning=seen.reasoning,
        chunks=seen.chunks,
        characters=seen.characters,
        tail_us=None if seen.end_s is None else max(0, round(seen.end_s * 1e6) - round(times[-1] * 1e6)),
        waits_us=to_waits_us(times),
    )
    on_answer(subject.take_answer())
    return replace(trial, **cpu_use.between(before, after, trial.whole_us)._asdict())


def pairs_at_new_lengths(subject: Subject, plan: TrialPlan) -> tuple[tuple[Trial, ...], tuple[Trial, ...]]:
    """Short trials at lengths that the process has not met, and the repeat of each."""
    trials = []
    for _ in range(_PAIRS_AT_NEW_LENGTHS):
        if variant := subject.at_new_lengths():
            pair = run_trial(variant, plan), run_trial(variant, plan)
            trials += [Trial(queued_us=each.queued_us, waits_us=each.waits_us) for each in pair]
    return tuple(trials[0::2]), tuple(trials[1::2])
