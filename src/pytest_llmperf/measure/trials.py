"""One process's share of a measurement: first call, warm-up, timed trials, then the untimed count of memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine.health import HealthWatch
from pytest_llmperf.machine.probe import cpu_counters, host_probe_us
from pytest_llmperf.measure import pacing
from pytest_llmperf.measure.deadline import Deadline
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
        first_call = _run_trial(subject, plan)
        warmups = pacing.warm_up(
            lambda: _run_trial(subject, plan), count=plan.warmup, least_tokens=subject.warmup_tokens
        )
        watch = _watch_health(subject.describe())
        outputs = set()

        def watched_trial() -> Trial:
            trial = _run_trial(subject, plan)
            outputs.add(subject.output())
            watch.sample()
            return trial

        def process(trials: Sequence[Trial]) -> Process:
            return Process(
                prompt_tokens=subject.prompt_tokens,
                batch_size=subject.batch_size,
                unit=subject.unit,
                first_call_s=first_call.token_times_s[-1],
                warmups=warmups,
                health=watch.finish(),
                trials=tuple(trials),
            )

        is_clear = plan.is_clear
        trials, dropped = pacing.take_trials(
            watched_trial,
            count=plan.trials,
            budget_s=plan.budget_s,
            is_clear=(lambda so_far: is_clear(process(so_far))) if is_clear else None,
        )
        timed = replace(process(trials), dropped=dropped, output=outputs.pop() if len(outputs) == 1 else VARIED_OUTPUT)
        timed = _with_unseen_lengths(timed, subject, plan)
        memory = subject.peak_memory(lambda: _run_trial(subject, plan)) if plan.count_memory else None
        return Observation(replace(timed, memory=memory), subject.describe(), subject.notes(first_call, trials))


@contextmanager
def prepared(subject: Subject, plan: Plan) -> Iterator[None]:
    """Around each generation."""
    with plan.deadline.guard(subject.name):
        if plan.setup:
            plan.setup()
        subject.prepare()
        yield


def _with_unseen_lengths(process: Process, subject: Subject, plan: Plan) -> Process:
    trials = []
    for _ in range(_UNSEEN_PAIRS):
        if variant := subject.at_unseen_lengths():
            trials += [Trial(waits_us=_run_trial(variant, plan).waits_us) for _ in range(2)]
    return replace(process, unseen=tuple(trials[0::2]), seen_again=tuple(trials[1::2]))


def _run_trial(subject: Subject, plan: Plan) -> Trial:
    with prepared(subject, plan):
        cpu_before, queued_before = cpu_counters()
        times = subject.generate()
        cpu_after, queued_after = cpu_counters()
    return Trial(
        probe_us=host_probe_us(),
        cpu_us=cpu_after - cpu_before,
        queued_us=None if queued_before is None or queued_after is None else queued_after - queued_before,
        waits_us=to_waits_us(times),
    )


def _watch_health(setup: Setup | None) -> HealthWatch:
    if setup is None:
        return HealthWatch(threads=None, on_gpu=bool(devices.cuda_in_use()))
    return HealthWatch(threads=setup.threads, on_gpu=bool(setup.gpu_share))
