"""One process's share of a measurement: first call, warm-up, timed trials, then the untimed count of memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine.health import HealthWatch
from pytest_llmperf.machine.probe import cpu_counters, host_probe_us, machine_counters
from pytest_llmperf.measure import pacing
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.samples import VARIED_OUTPUT, Process, Trial, to_waits_us

__tracebackhide__ = True

_UNSEEN_PAIRS = 2


@dataclass(frozen=True)
class Plan:
    deadline: Deadline
    budget_s: float = pacing.DEFAULT_BUDGET_S
    trials: int | None = None
    warmup: int | None = None
    setup: Callable[[], object] | None = None
    stages: Stages = field(default_factory=Stages)
    count_memory: bool = True
    is_clear: Callable[[Process], bool] | None = None
    """Whether the trials so far settle the verdict. `None` when there is nothing to compare with."""


@dataclass(frozen=True)
class Observation:
    process: Process
    setup: Setup | None
    notes: tuple[str, ...]


def observe(subject: Subject, plan: Plan) -> Observation:
    with closing(subject):
        observer, is_clear = Observer(subject, plan), plan.is_clear
        trials, dropped = pacing.take_trials(
            observer.trial,
            count=plan.trials,
            budget_s=plan.budget_s,
            is_clear=(lambda so_far: is_clear(observer.process(so_far))) if is_clear else None,
        )
        return observer.finish(replace(observer.process(trials), dropped=dropped))


class Observer:
    """Making one warms the subject up. The caller then decides when trials run, and how many."""

    def __init__(self, subject: Subject, plan: Plan) -> None:
        self._subject = subject
        self._plan = plan
        self._first_call = run_trial(subject, plan)
        self._warmups = pacing.warm_up(
            lambda: run_trial(subject, plan), count=plan.warmup, least_tokens=subject.warmup_tokens
        )
        setup = subject.describe()
        self._watch = _watch_health(setup)
        self._run = _served_trial if setup and setup.server == "local" else run_trial
        self._outputs: set[str | None] = set()

    def trial(self, subject: Subject | None = None) -> Trial:
        """Of the subject that was warmed up, or of other work on its engine."""
        trial = self._run(subject or self._subject, self._plan)
        self._outputs.add(None if subject else self._subject.output())
        self._watch.sample()
        return trial

    def process(self, trials: Sequence[Trial]) -> Process:
        return Process(
            prompt_tokens=self._subject.prompt_tokens,
            cached_tokens=self._subject.cached_tokens,
            batch_size=self._subject.batch_size,
            unit=self._subject.unit,
            first_call_s=self._first_call.token_times_s[-1],
            warmups=self._warmups,
            health=self._watch.finish(),
            output=next(iter(self._outputs)) if len(self._outputs) == 1 else VARIED_OUTPUT,
            trials=tuple(trials),
        )

    def finish(self, timed: Process) -> Observation:
        subject, plan = self._subject, self._plan
        notes = subject.notes(self._first_call, timed.trials)
        unseen, seen_again = unseen_pairs(subject, plan)
        memory = subject.peak_memory(lambda: run_trial(subject, plan)) if plan.count_memory else None
        return Observation(
            replace(timed, unseen=unseen, seen_again=seen_again, memory=memory), subject.describe(), notes
        )


@contextmanager
def prepared(subject: Subject, plan: Plan) -> Iterator[None]:
    """Around each generation."""
    with plan.deadline.guard(subject.name):
        if plan.setup:
            plan.setup()
        subject.prepare()
        yield


def run_trial(subject: Subject, plan: Plan, *, whole_machine: bool = False) -> Trial:
    counters = machine_counters if whole_machine else cpu_counters
    with prepared(subject, plan):
        before = counters()
        plan.stages.begin()
        times = subject.generate()
        stages_us = plan.stages.end()
        cpu_us, queued_us = map(_growth, before, counters())
    return Trial(
        probe_us=host_probe_us(), cpu_us=cpu_us, queued_us=queued_us, stages_us=stages_us, waits_us=to_waits_us(times)
    )


def _served_trial(subject: Subject, plan: Plan) -> Trial:
    """This process only waits for a server on this machine, whose speed depends on the host all the same.

    The machine's counters stand in for the server's. They include its neighbours, so they give it one core at most.
    """
    trial = run_trial(subject, plan, whole_machine=True)
    unqueued_us = max(0, sum(trial.waits_us) - (trial.queued_us or 0))
    return replace(trial, cpu_us=trial.cpu_us and min(trial.cpu_us, unqueued_us))


def _growth(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else max(0, after - before)


def unseen_pairs(subject: Subject, plan: Plan) -> tuple[tuple[Trial, ...], tuple[Trial, ...]]:
    """Short trials at lengths that the process has not met, and the repeat of each."""
    trials = []
    for _ in range(_UNSEEN_PAIRS):
        if variant := subject.at_unseen_lengths():
            trials += [Trial(waits_us=run_trial(variant, plan).waits_us) for _ in range(2)]
    return tuple(trials[0::2]), tuple(trials[1::2])


def _watch_health(setup: Setup | None) -> HealthWatch:
    if setup is None:
        return HealthWatch(threads=None, on_gpu=bool(devices.cuda_in_use()))
    return HealthWatch(threads=setup.threads, on_gpu=bool(setup.gpu_share))
