"""Our process on another host. It does what the controller's loop asks of that machine, and decides nothing."""

import json
import os
import queue
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, get_type_hints

import msgspec

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import source
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner import messages
from pytest_llmperf.runner.hosts.host import Host, Worker
from pytest_llmperf.runner.messages import Job, Notice, Order, Question, Statement
from pytest_llmperf.runner.progress import Progress
from pytest_llmperf.runner.worker_process import Exited, Output

Move = Literal["ask_to_leave", "wait", "kill"]
_ENDINGS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def pack(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True))


def unpack(text: str, kind: Any) -> Any:
    return msgspec.convert(json.loads(text), kind, dec_hook=lambda path_type, path: path_type(path))


class Agent(Host):
    """The controller calls any method by its name, and as `module:name` any function that takes an agent first.

    Arguments and results travel as their annotations say.
    """

    def __init__(self, tell: Callable[..., None]) -> None:
        super().__init__(lambda progress: tell("said", None, messages.encode(progress)))
        self._tell = tell
        self._workers: dict[int, Worker] = {}

    def tell(self, said: str | Progress) -> None:
        if isinstance(said, Progress):
            self._tell("progressed", None, pack(said))
        else:
            self._say(Notice(said))

    def environment(self) -> Environment:
        return Environment.current()

    def differing(self, folder: Path, digests: dict[str, str | None]) -> list[str]:
        return [name for name, digest in digests.items() if source.digest(folder / name) != digest]

    def start_worker(self, number: int, environment: Environment, job: Job) -> None:
        self._workers[number] = self.start(environment, job)

    def follow_worker(self, number: int) -> None:
        self._workers[number].follow(lambda said: self._pass_on(number, said))

    def send_to_worker(self, number: int, order: Order) -> None:
        if worker := self._workers.get(number):
            worker.send(order)

    def move_worker(self, number: int, move: Move) -> None:
        if worker := self._workers.get(number):
            getattr(worker, move)()

    def leave(self) -> None:
        try:
            for move in ("ask_to_leave", "wait", "kill"):
                for number in list(self._workers):
                    self.move_worker(number, move)
        finally:
            self.close()

    def answer(self, name: str, arguments: Sequence[str]) -> None:
        function = resolve_name(name) if ":" in name else getattr(Agent, name)
        *kinds, _ = (kind for kind in get_type_hints(function).values() if kind is not Agent)
        try:
            self._tell("returned", None, pack(function(self, *map(unpack, arguments, kinds))))
        except InputError as error:
            self._tell("refused", None, pack(str(error)))

    def _pass_on(self, number: int, said: object) -> None:
        if isinstance(said, Exited):
            del self._workers[number]
            self._tell("exited", number, pack(said.code))
        elif isinstance(said, Output):
            self._tell("printed", number, pack(said.text))
        elif isinstance(said, Question | Statement):
            self._tell("said", number, messages.encode(said))
        else:
            self._tell("refused", number, pack(str(said)))


def serve(channel: Any) -> None:
    """Answers calls until the controller sends `None` or is gone. Either ends all workers, and any lock or build."""
    calls = queue.SimpleQueue[tuple[str, Sequence[str]]]()

    def tell(*event: object) -> None:
        with suppress(OSError):
            channel.send(event)

    def end(*_: object) -> None:
        _on_endings(lambda *_: None)
        raise KeyboardInterrupt

    agent = Agent(tell)
    try:
        _on_endings(end)
        channel.setcallback(lambda call: calls.put(call) if call else os.kill(os.getpid(), signal.SIGINT), None)
        while True:
            agent.answer(*calls.get())
    except KeyboardInterrupt:
        pass
    finally:
        _on_endings(lambda *_: None)
        agent.leave()


def _on_endings(handler: Callable[..., None]) -> None:
    for each in _ENDINGS:
        signal.signal(each, handler)
