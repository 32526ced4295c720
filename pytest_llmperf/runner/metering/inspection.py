"""When a measurement's work is counted, and adding the count to it."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.backends.out_of_memory import is_out_of_memory
from pytest_llmperf.machine import bandwidth
from pytest_llmperf.machine.cores import usable_cores
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import Plan, prepared
from pytest_llmperf.measure.work import counting
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement, Setup
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.records.work import Work
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store.last_runs import LastRuns

__tracebackhide__ = True


def is_due(outcome: Outcome, settings: Settings) -> bool:
    """Once a run at most: for a check that did not pass, and in the last process of a baseline."""
    measurement = outcome.measurement
    if measurement.work is not None or outcome.verdict == "invalid":
        return False
    if measurement.setup and measurement.setup.server:  # Only our own client's work could be counted.
        return False
    if settings.mode == "check":
        return outcome.verdict in ("inconclusive", "regressed", "improved")
    complete = len(measurement.processes) >= settings.most_processes
    return complete and (settings.mode == "accept" or outcome.verdict != "pass")


def with_work(
    measurement: Measurement, subject: Subject, plan: Plan, *, on_gpu: bool, trace_under: Path | None
) -> Measurement:
    def rehearse(on_start: Callable[[], None], on_token: Callable[[], None]) -> None:
        with prepared(subject, plan):
            on_start()
            subject.rehearse(on_token)

    tokens = subject.rehearsed_tokens or len(measurement.processes[-1].trials[0].waits_us)
    try:
        with closing(subject):
            work, render_trace = counting.count(rehearse, tokens, on_gpu=on_gpu)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return replace(measurement, work=Work(notes=("The work was not counted: memory ran out.",)))
    work = replace(work, bandwidth_bytes_per_s=_bandwidth(measurement.setup))
    trace = None
    if trace_under is not None:
        try:
            trace = LastRuns(trace_under).save_trace(measurement.key, render_trace())
        except InputError:
            work = replace(work, notes=(*work.notes, "No trace was saved: the project's folder cannot be written."))
    return replace(measurement, work=work, trace=trace)


def _bandwidth(setup: Setup | None) -> float | None:
    """Offloaded weights are a finding of their own, so the limit is that of the device that should hold them."""
    if setup is None or not setup.step_bytes or not setup.weight_bytes:
        return None
    place = next((place for place in setup.weight_bytes if place not in ("cpu", "disk")), "cpu")
    found = bandwidth.bytes_per_s(place, min(setup.threads or usable_cores(), usable_cores()))
    return None if found is None else int(float(f"{found:.3g}"))
