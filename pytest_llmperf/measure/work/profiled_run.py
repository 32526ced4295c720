"""Running a subject once more, under the profilers."""

from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from pytest_llmperf.backends.out_of_memory import is_out_of_memory
from pytest_llmperf.machine import bandwidth
from pytest_llmperf.machine.cores import usable_cores
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import TrialPlan, prepared
from pytest_llmperf.measure.work import counting
from pytest_llmperf.records.measurement import Measurement, Setup
from pytest_llmperf.records.work import Work

__tracebackhide__ = True


def count_work(
    timed: Measurement, subject: Subject, plan: TrialPlan, *, on_gpu: bool, with_trace: bool
) -> tuple[Work, str | None]:
    """The work, and the text of its trace."""

    def run_profiled(on_start: Callable[[], None], on_token: Callable[[], None]) -> None:
        with prepared(subject, plan):
            on_start()
            subject.run_profiled(on_token)

    tokens = subject.profiled_tokens or max(len(trial.waits_us) for trial in timed.processes[-1].trials)
    try:
        with closing(subject):
            work, render_trace = counting.count(
                run_profiled, tokens, on_gpu=on_gpu, in_threads=bool(timed.setup and timed.setup.in_threads)
            )
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Work(notes=("The work was not counted: memory ran out.",)), None
    return replace(work, bandwidth_bytes_per_s=_bandwidth(timed.setup)), render_trace() if with_trace else None


def _bandwidth(setup: Setup | None) -> float | None:
    """Offloaded weights are a finding of their own, so the limit is that of the device that should hold them."""
    if setup is None or not setup.step_bytes or not setup.weight_bytes:
        return None
    place = next((place for place in setup.weight_bytes if place not in ("cpu", "disk")), "cpu")
    found = bandwidth.bytes_per_s(place, min(setup.threads or usable_cores(), usable_cores()))
    return None if found is None else int(float(f"{found:.3g}"))
