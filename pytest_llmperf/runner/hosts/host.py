"""All that a loop needs of the machine that its workers run on. Here that is this machine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pytest_llmperf.environments import specs, workspace
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.rebuilding import Built, Rebuilder, Wanted
from pytest_llmperf.machine import cores, device_lock, memory, nvml, packages
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import LlmperfError
from pytest_llmperf.records.measurement import Machine, Packages
from pytest_llmperf.runner.messages import Job, Notice, Order, Started
from pytest_llmperf.runner.worker_process import WorkerProcess


class HostLostError(LlmperfError):
    """The connection to another machine has ended."""

    running: Sequence[Started] = ()


class Worker(Protocol):
    """`WorkerProcess` says what each does."""

    def follow(self, hear: Callable[[object], None]) -> None: ...
    def send(self, order: Order) -> None: ...
    def ask_to_leave(self) -> None: ...
    def wait(self) -> None: ...
    def kill(self) -> None: ...


class Host:
    """What it builds lasts until `close()`."""

    def __init__(self, say: Callable[[Notice], None] = lambda _: None) -> None:
        self._say = say
        self._locks, self._folders = ExitStack(), ExitStack()
        self._rebuilders: dict[tuple[Path, bool], Rebuilder] = {}

    def close(self) -> None:
        with self._folders:
            self.unlock()

    def start(self, environment: Environment, job: Job) -> Worker:
        return WorkerProcess(environment, job)

    def machine(self, name: str | None) -> Machine:
        return identify(name)

    def packages(self) -> Packages:
        return packages.installed()

    def cores(self) -> int:
        return cores.usable_cores()

    def free_memory(self) -> dict[str, int]:
        return memory.free()

    def gpus(self) -> list[nvml.Gpu]:
        return nvml.visible_gpus()

    def has_alike_gpus(self) -> bool:
        return len({(gpu.name, gpu.memory_bytes, nvml.power_limit_w(gpu.uuid)) for gpu in self.gpus()}) == 1

    def lock(self) -> None:
        """Waits until no other job measures on the devices."""
        self._locks.enter_context(device_lock.held(self._insist))

    def unlock(self) -> None:
        self._locks.close()

    def build(self, words: Sequence[str], other: Sequence[str], indexes: Indexes, how_to_build: Build) -> Environment:
        """The environment of a SPEC that will be compared with the `other` SPEC."""
        indexes = deepcopy(indexes)  # A requirements file adds to them.
        spec, other_spec = specs.parse(words, indexes), specs.parse(other, indexes)
        builder = SpecBuilder(self._workspace, indexes, lambda text: self._say(Notice(text)), how_to_build)
        return builder.build(spec, other_spec)

    def rebuild(self, root: Path, wanted: Wanted, asked: bool, how_to_build: Build) -> Built:
        if (root, asked) not in self._rebuilders:
            self._rebuilders[root, asked] = Rebuilder(root, self._workspace, self._insist, how_to_build, asked=asked)
        return self._rebuilders[root, asked].build(wanted)

    @cached_property
    def _workspace(self) -> workspace.Workspace:
        return self._folders.enter_context(workspace.opened())

    def _insist(self, text: str) -> None:
        self._say(Notice(text, even_if_quiet=True))
