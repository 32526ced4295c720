"""Another machine, as a loop sees it. Each method is a call of the agent there, over one execnet channel."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import execnet
from msgspec import structs

from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.rebuilding import Built, Wanted
from pytest_llmperf.machine import nvml
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Machine, Packages
from pytest_llmperf.runner import messages
from pytest_llmperf.runner.hosts import flags
from pytest_llmperf.runner.hosts.agent import Agent, Move, pack, unpack
from pytest_llmperf.runner.hosts.host import Host, HostLostError, Worker
from pytest_llmperf.runner.hosts.project import RemoteProject
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Job, Notice, Order
from pytest_llmperf.runner.progress import Progress
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.worker_process import TEARDOWN_S, Exited, Output
from pytest_llmperf.runner.workers import Say

_T = TypeVar("_T")
_EVENTS: dict[str, Callable[[str], object]] = {
    "returned": str,
    "refused": lambda text: InputError(unpack(text, str)),
    "said": messages.decode,
    "progressed": lambda text: unpack(text, Progress),
    "printed": lambda text: Output(unpack(text, str)),
    "exited": lambda text: Exited(unpack(text, int)),
}


class _Line:
    """The connection to an agent. One thread at a time makes calls."""

    def __init__(self, channel: execnet.Channel, say: Say) -> None:
        self.ended = threading.Event()
        self.listeners: dict[int, Callable[[object], None]] = {}
        self._channel, self._say = channel, say
        self._replies = queue.SimpleQueue[object]()
        channel.setcallback(self._hear, endmarker=None)

    def call(self, method: Callable[..., _T], *arguments: object) -> _T:
        name = method.__name__
        self._send(
            (
                name if getattr(Agent, name, None) is method else f"{method.__module__}:{name}",
                list(map(pack, arguments)),
            )
        )
        reply = None if self.ended.is_set() else self._replies.get()
        if isinstance(reply, str):
            return cast(_T, unpack(reply, get_type_hints(method)["return"]))
        if isinstance(reply, InputError):
            raise reply
        with suppress(EOFError, OSError):
            self._channel.waitclose(0)  # If the agent itself has failed, this raises its traceback.
        raise HostLostError

    def hang_up(self) -> None:
        self._send(None)

    def _send(self, call: object) -> None:
        with suppress(OSError):  # The end of the channel is heard too.
            self._channel.send(call)

    def _hear(self, event: tuple[str, int | None, str] | None) -> None:
        """In execnet's thread."""
        if event is None:
            self.ended.set()
            self._replies.put(None)
            for hear in list(self.listeners.values()):
                hear(HostLostError())
            return
        kind, worker, text = event
        said: Any = _EVENTS[kind](text)
        if worker is not None:
            self.listeners[worker](said)
        elif kind in ("said", "progressed"):
            self._say(said)
        else:
            self._replies.put(said)


@dataclass(frozen=True)
class _RemoteWorker:
    line: _Line
    number: int

    def follow(self, hear: Callable[[object], None]) -> None:
        self.line.listeners[self.number] = hear
        self.line.call(Agent.follow_worker, self.number)

    def send(self, order: Order) -> None:
        self.line.call(Agent.send_to_worker, self.number, order)

    def ask_to_leave(self) -> None:
        self._move("ask_to_leave")

    def wait(self) -> None:
        self._move("wait")

    def kill(self) -> None:
        self._move("kill")

    def _move(self, move: Move) -> None:
        with suppress(HostLostError):
            self.line.call(Agent.move_worker, self.number, move)


class RemoteHost(Host):
    def __init__(self, name: str, channel: execnet.Channel, project: RemoteProject, say: Say) -> None:
        super().__init__()
        self.name, self._project = name, project
        self.tell = say
        """It is called in execnet's thread, while a call waits."""
        self._line, self._numbers = _Line(channel, self.say), count()
        self._machines: dict[str | None, Machine] = {}
        own = self._line.call(Agent.environment)
        top = Path(os.path.normpath(own.folder / os.path.relpath(project.top, project.start)))
        self.folder, self._copy = top, Checkout(project.top, top)
        self.environment = replace(own, is_remote=True)

    def differing(self) -> list[str]:
        """The files that differ there, so that it would measure other code than the user means."""
        return self._line.call(Agent.differing, self.folder, self._project.digests)

    def say(self, said: Notice | Progress | Output) -> None:
        self.tell(Notice(f"{self.name}: {said.text}", said.even_if_quiet) if isinstance(said, Notice) else said)

    def call(self, function: Callable[[Agent, Any], _T], argument: object) -> _T:
        """Runs the function on that host."""
        return self._line.call(function, argument)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a lost connection into an error, for work that no other host can take over."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        except HostLostError:
            raise InputError(f"The connection to {self.name} was lost. Check that host, and try again.") from None

    def seat(self, loop: Loop) -> Loop:
        return replace(loop, host=self, side=Side(self.environment), job=self.job(loop.job))

    def job(self, job: Job) -> Job:
        """Adds PYTEST_ADDOPTS, which would not reach a host. Drops `--tx`, which may hold other hosts' secrets."""
        _, args = flags.split(flags.with_variable(job.args))
        return structs.replace(job, args=tuple(map(self.argument, args)))

    def argument(self, word: str) -> str:
        """With each absolute path into the project leading into the copy."""
        return re.sub(rf"(?<![\w./]){re.escape(str(self._copy.root))}(?=/|$)", lambda _: str(self._copy.folder), word)

    def hang_up(self) -> None:
        """From any thread. The agent stops its workers, and whoever waits for it finds the host lost."""
        self._line.hang_up()

    def close(self) -> None:
        self.hang_up()
        self._line.ended.wait(TEARDOWN_S)

    def start(self, environment: Environment, job: Job) -> Worker:
        worker = _RemoteWorker(self._line, next(self._numbers))
        self._line.call(Agent.start_worker, worker.number, environment, job)
        return worker

    def machine(self, name: str | None) -> Machine:
        if name not in self._machines:
            self._machines[name] = self._line.call(Agent.machine, name)
        return self._machines[name]

    def packages(self) -> Packages:
        return self._line.call(Agent.packages)

    def cores(self) -> int:
        return self._line.call(Agent.cores)

    def free_memory(self) -> dict[str, int]:
        return self._line.call(Agent.free_memory)

    def gpus(self) -> list[nvml.Gpu]:
        return self._line.call(Agent.gpus)

    def has_alike_gpus(self) -> bool:
        return self._line.call(Agent.has_alike_gpus)

    def lock(self) -> None:
        self._line.call(Agent.lock)

    def unlock(self) -> None:
        with suppress(HostLostError):
            self._line.call(Agent.unlock)

    def build(self, words: Sequence[str], other: Sequence[str], indexes: Indexes, how_to_build: Build) -> Environment:
        sides = (list(map(self.word_of_spec, each)) for each in (words, other))
        indexes = replace(indexes, find_links=list(map(self.argument, indexes.find_links)))
        return replace(self._line.call(Agent.build, *sides, indexes, self._there(how_to_build)), is_remote=True)

    def rebuild(self, root: Path, wanted: Wanted, asked: bool, how_to_build: Build) -> Built:
        wanted = replace(wanted, baselines=self._copy.place_of(wanted.baselines))
        built = self._line.call(Agent.rebuild, self._copy.place_of(root), wanted, asked, self._there(how_to_build))
        return replace(built, environment=replace(built.environment, is_remote=True))

    def _there(self, build: Build) -> Build:
        return Build(build.command and self.argument(build.command), self._copy.place_of(build.folder))

    def word_of_spec(self, word: str) -> str:
        """Resolves `git:REF` here, since a branch may be at another commit there."""
        kind, _, ref = word.partition(":")
        commit = kind == "git" and checkouts.commit_of(Checkout(self._copy.root, self._copy.root), ref)
        return f"git:{commit}" if commit else self.argument(word)
