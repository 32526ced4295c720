"""Tests that only sleep or wait for a remote server, checked while another job holds the CPU's lock.

Their baselines tell which they are, but the code may have changed. So only a pass stands, and only if the test again
did nothing but wait. Any other starts over once the lock is ours.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace

from msgspec import structs

from pytest_llmperf.machine.giving_way import only_waited
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.units import counted
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.goals import Check
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Progress
from pytest_llmperf.runner.steering import TestEnded
from pytest_llmperf.store import baseline_file


class _Light(Check):
    """It counts no work and builds no old side, since both take the CPU."""

    def wants_count(self, outcome: Outcome) -> bool:
        return False


def run_meanwhile(loop: Loop, tests: Sequence[str]) -> Generator[TestEnded]:
    """Yields those that need no turn."""
    settings, host = loop.goal.settings, loop.goal.host
    if settings.update or settings.against or not host.is_cpu_taken():
        return
    goal, machine = _Light(settings).on(host), host.machine(settings.machine)
    files = {test_id: goal.store.of_test(test_id, machine) for test_id in tests}
    chosen = [
        each for each in tests if files[each] and all(only_waits(baseline_file.read(file)) for file in files[each])
    ]
    if chosen:
        loop.say(Progress(f"another job has the CPU; meanwhile checking {counted(len(chosen), 'test')} that waited"))
        job = structs.replace(loop.job, gives_way=True)
        yield from replace(loop, goal=goal, job=job, early=None).run(chosen, stands=_stands)


def _stands(ended: TestEnded) -> bool:
    is_done = ended.finished.passed and ended.outcomes and not ended.again
    return bool(is_done) and all(each.verdict == "pass" and only_waits(each.measurement) for each in ended.outcomes)


def only_waits(measurement: Measurement) -> bool:
    """A callable's socket may lead to a server on this machine."""
    server, source = measurement.setup and measurement.setup.server, measurement.source
    is_elsewhere = server == "remote" if server else bool(source and not source.connects)
    return is_elsewhere and all(map(only_waited, measurement.trials))
