"""Several GPUs at once, with a crew on each.

Such a crew sees one GPU and shares the host's cores and memory, which can cause a skip, a crash or an unclear verdict.
So only tests that pass there are final. The others run again, alone and with all GPUs.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import gpu_worker, nvml
from pytest_llmperf.machine.memory import HOST
from pytest_llmperf.records.measurement import Machine
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.hosts.host import Host, Worker
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Job, Notice
from pytest_llmperf.runner.splitting import split_tests
from pytest_llmperf.runner.workers import Workers, prefixed, together


class _OneGpu(Host):
    """One GPU of a host, with its share of the cores and the memory."""

    def __init__(self, host: Host, own: nvml.Gpu, gpus: Sequence[nvml.Gpu], shares: int) -> None:
        super().__init__()
        self._host, self._uuid, self._shares = host, own.uuid, shares
        self._variables = gpu_worker.variables(own, gpus)

    def start(self, environment: Environment, job: Job) -> Worker:
        return self._host.start(environment.with_variables(self._variables), job)

    def machine(self, name: str | None) -> Machine:
        return self._host.machine(name)

    def cores(self) -> int:
        return max(1, self._host.cores() // self._shares)

    def free_memory(self) -> dict[str, int]:
        free = self._host.free_memory()
        return {HOST: free[HOST] // self._shares} | {place: size for place, size in free.items() if place == self._uuid}


def run_spread(
    loop: Loop, tests: Sequence[str], groups: Sequence[Sequence[str]], most_gpus: int
) -> Generator[TestEnded]:
    """`groups` holds, by model, the tests that may fit on one GPU."""
    gpus, left = loop.host.gpus(), dict.fromkeys(tests)
    may_spread = loop.old is None and loop.plan.old_code != "always"
    parts = [part for part in split_tests(groups, max(1, min(len(gpus), most_gpus))) if part and may_spread]
    # A baseline is for the machine, so it must not matter which of its GPUs a test gets.
    if parts[1:] and not loop.host.has_alike_gpus():
        loop.say(Notice("measuring one test at a time, since the GPUs differ in model, memory or power limit"))
    elif parts[1:]:
        loop.say(Notice(f"measuring {sum(map(len, parts))} tests side by side on {len(parts)} GPUs"))
        with Workers() as workers:
            crews = [
                replace(
                    loop,
                    host=_OneGpu(loop.host, gpus[at], gpus, len(parts)),
                    say=prefixed(loop.say, f"GPU {at}: "),
                    early=None,
                ).steps(workers, [each for each in tests if each in part], first_crew_only=True)
                for at, part in enumerate(parts)
            ]
            for ended in workers.drive(together(crews)):
                is_good = ended.finished.passed and all(each.verdict != "inconclusive" for each in ended.outcomes)
                if is_good and ended.outcomes:
                    del left[ended.finished.id]
                    yield ended
        if left:
            loop.say(Notice(f"measuring the other {len(left)} one at a time, with all {len(gpus)} GPUs"))
    yield from loop.run(list(left))
