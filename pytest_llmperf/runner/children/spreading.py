"""A round on several GPUs at once, with one process on each.

Such a process sees one GPU and shares the host, so only its good news stands. Whatever else happens to a test there,
from a skip to a suspect to a crash, may be due to that, and is dropped. The test then starts over, alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_llmperf.machine import lanes, nvml
from pytest_llmperf.runner.children.dealing import deal
from pytest_llmperf.runner.children.messages import Finished, Job, Lost
from pytest_llmperf.runner.children.shifts import Event, Shift, work


@dataclass(frozen=True)
class Spread:
    groups: Sequence[Sequence[str]]
    """By model, the tests that may fit on one GPU."""
    most_gpus: int


def alike(gpus: Sequence[nvml.Gpu]) -> bool:
    """A baseline is for the machine, so it must not matter which of its GPUs a test gets."""
    return len({(gpu.name, gpu.memory_bytes, nvml.power_limit_w(gpu.uuid)) for gpu in gpus}) == 1


def run_round(spread: Spread, gpus: Sequence[nvml.Gpu], job: Job, number: int) -> Iterator[Event]:
    groups = ([test_id for test_id in group if test_id in job.tests] for group in spread.groups)
    count = min(spread.most_gpus, len(gpus))
    shifts = []
    for place, hand in enumerate(map(set, filter(None, deal(groups, count)))):
        # GPUs of one model differ a little. Moving on in each round puts that into the baseline's spread.
        index = (place + number - 1) % count
        tests = {test_id: file for test_id, file in job.tests.items() if test_id in hand}
        own = replace(
            job, tests=tests, earlier={test_id: job.earlier[test_id] for test_id in job.earlier.keys() & hand}
        )
        shifts.append(Shift(own, lanes.variables(gpus[index], gpus), f"GPU {index}: "))
    checking = job.settings is not None and job.settings.mode == "check"
    for event in work(shifts):
        if not isinstance(event, Finished | Lost) or (isinstance(event, Finished) and _stands(event, checking)):
            yield event


def _stands(event: Finished, checking: bool) -> bool:
    outcomes = event.measured.outcomes
    if not (event.passed and outcomes):
        return False
    return not checking if event.measured.again else all(each.verdict != "inconclusive" for each in outcomes)
