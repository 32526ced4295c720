"""Rounds of fresh processes: one child for all tests, then another for those that want more."""

from collections.abc import Generator, Iterable, Iterator, Mapping

from msgspec.structs import replace

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.run import crashes
from pytest_llmperf.run.child_process import ChildProcess
from pytest_llmperf.run.messages import NEXT_TEST, Finished, Invocation, Job, Lost, Output, Progress, Started
from pytest_llmperf.run.settings import Settings

Event = Progress | Output | Finished | Lost
_KEPT_OUTPUT = 200_000


def run_rounds(
    invocation: Invocation, settings: Settings, tests: Mapping[str, str], earlier: Iterable[Measurement] = ()
) -> Generator[Event]:
    """Each test ends in one `Finished` or `Lost`, as soon as that is final. Closing this stops the child."""
    waiting, measurements = dict(tests), tuple(earlier)
    done = min((len(each.processes) for each in measurements), default=0)
    for number in range(done + 1, settings.most_processes + 1):
        if not waiting:
            return
        if settings.mode != "check":
            yield Progress(f"process {number} of {settings.most_processes}")
        elif number > 1:
            yield Progress(f"process {number} of at most {settings.most_processes}, for {len(waiting)} not yet settled")
        job = Job(invocation, settings, waiting, measurements, last_round=number == settings.most_processes)
        waiting, held = {}, []
        for event in _run_round(job):
            if isinstance(event, Finished) and event.passed and event.measured.again:
                waiting[event.id] = tests[event.id]
                held += [outcome.measurement for outcome in event.measured.outcomes]
            else:
                yield event
        measurements = tuple(held)


def _run_round(job: Job) -> Iterator[Event]:
    """A child that dies fails the test that it was in, and the rest go on in a new one."""
    waiting = dict(job.tests)
    while waiting:
        count, running, output = len(waiting), None, ""
        with ChildProcess(replace(job, tests=dict(waiting))) as child:
            for message in child:
                if isinstance(message, Started):
                    running = message
                elif isinstance(message, Finished | Lost):
                    running = None
                    del waiting[message.id]
                    yield message
                elif isinstance(message, Output):
                    output = (output + message.text).rpartition(NEXT_TEST)[2][-_KEPT_OUTPUT:]
                    yield Output(message.text.replace(NEXT_TEST, ""))
                elif isinstance(message, Progress):
                    yield message
            exit_code = child.exit_code()
        if running:
            del waiting[running.id]
            yield Lost(running.id, crashes.explain(exit_code, output), running.location)
        elif len(waiting) == count:  # It never reached a test, and neither would another.
            yield from (Lost(test_id, crashes.explain(exit_code, output)) for test_id in waiting)
            return
