"""Starting workers. While a side's leader shows how many will fit, spare workers import what it imports."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from pytest_llmperf.machine.memory import HOST
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.messages import Import, Job, Proceed
from pytest_llmperf.runner.policies import WORKER_BYTES
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.worker_process import WorkerProcess
from pytest_llmperf.runner.workers import Assignment, Member, Say, Steps, Workers, prefixed

# The free memory that each spare needs. The leader's needs are still unknown, so most is left to it.
_FREE_BYTES = 3 * WORKER_BYTES


class Bench:
    def __init__(self, workers: Workers, host: Host, say: Say, new: Side, early: WorkerProcess | None = None) -> None:
        """An `early` worker of the `new` side has started already."""
        self.host, self.cores = host, host.cores()
        self.spares: list[Assignment] = []
        self.shared: set[str] = set()
        """The ports and files that a worker held when it clashed with another."""
        self._workers, self._say, self._new, self._early = workers, say, new, early

    def hire(self, side: Side, job: Job, *, fresh: bool = False) -> Assignment:
        """A `fresh` one has imported nothing, so that its load takes as long as a lone worker's."""
        spare = next((each for each in self.spares if each.side is side and not (fresh or each.is_over)), None)
        if spare:
            self.spares.remove(spare)
            spare.assign(job)
            return spare
        early, self._early = (self._early, None) if side is self._new else (None, self._early)
        return self._start(side, job, early)

    def keep_spares(self, sides: Sequence[Side], job: Job, busy: int) -> None:
        """Starts spares for these sides, as far as the `busy` workers leave cores and memory."""
        most = min(self.cores - busy, self.host.free_memory()[HOST] // _FREE_BYTES)
        for side in sides[len(self.spares) : max(most, 0)]:
            self.spares.append(self._start(side, replace(job, waits=True)))

    def come_to_rest(self) -> Steps[None]:
        """Waits for the spares to finish importing, so that they disturb no timing."""
        for spare in self.spares:
            if not spare.is_idle:
                spare.send(Proceed())
        while not all(each.is_idle or each.is_over for each in self.spares):
            yield

    def dismiss(self, members: Sequence[Member]) -> None:
        self.spares = [each for each in self.spares if each not in members]
        self._workers.dismiss(members)

    def _start(self, side: Side, job: Job, early: WorkerProcess | None = None) -> Assignment:
        say = self._say if side is self._new else prefixed(self._say, "old side: ")
        member = Assignment(self._workers, self.host, side, job, say, early)
        member.on_import = partial(self._pass_on, side)
        return member

    def _pass_on(self, side: Side, order: Import) -> None:
        """Never to the other side, which would then load what only this side's code asks for."""
        for spare in self.spares:
            if spare.side is side:
                spare.is_idle = spare.loaded_alone = False
                spare.send(order)
