"""A child pytest, seen from its parent. It never outlives the parent, and takes its own children with it."""

import codecs
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import IO

from pytest_llmperf.runner.children import messages
from pytest_llmperf.runner.children.messages import Job, Message, Order, Output

# The parent's import path is set before anything of ours is imported: it may be how we are found.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from pytest_llmperf.plugin.child.main import main; main()"
)
# Coverage would follow us into a child through these, and skew its timing.
COVERAGE_VARIABLES = ("COV_CORE_", "COVERAGE_PROCESS_")
# The last changes with each test.
_NOT_INHERITED = (*COVERAGE_VARIABLES, "PYTEST_CURRENT_TEST")
_TEARDOWN_S = 5.0
_DRAIN_S = 2.0
_POLL_S = 0.5


def environment() -> dict[str, str]:
    """What a child that started now would get."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}


class Interpreter:
    """A child that has started, and does nothing until it is told to. Closing its stdin tells it to stop."""

    def __init__(self, directory: str, sys_path: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, json.dumps(sys_path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=directory,
            env={**environment(), **(variables or {})},
            start_new_session=True,
        )
        stdin, stdout, stderr = self.process.stdin, self.process.stdout, self.process.stderr
        assert stdin and stdout and stderr  # noqa: PT018
        self._stdin, self.stdout, self.stderr = stdin, stdout, stderr

    def send(self, order: Order) -> None:
        with suppress(OSError):  # A child that has died is reported from its exit code.
            self._stdin.write(messages.encode(order))
            self._stdin.flush()

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._stdin.close()

    def kill(self) -> None:
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                self.process.kill()

    def dismiss(self) -> None:
        """For one that never got a job."""
        self.kill()
        self.ask_to_stop()
        with self.process:
            pass


@dataclass(frozen=True)
class Ended:
    """Follows a child's last message."""

    exit_code: int


class Children:
    """Any number at work together. Leaving the block stops them all."""

    def __init__(self) -> None:
        self._working: set[Interpreter] = set()
        self._inbox: queue.Queue[tuple[Interpreter, Message | Ended]] = queue.Queue()
        self._owns_sigterm = False

    def __enter__(self) -> "Children":
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._owns_sigterm = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            for child in self._working:
                child.ask_to_stop()
            with suppress(subprocess.TimeoutExpired):
                for child in self._working:
                    child.process.wait(_TEARDOWN_S)
        finally:
            self._kill()
            for child in self._working:
                child.process.wait()
            if self._owns_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def __iter__(self) -> Iterator[tuple[Interpreter, Message | Ended]]:
        """Until all have ended, those that are given a job meanwhile too."""
        while self._working:
            try:
                child, message = self._inbox.get(timeout=_POLL_S)  # On Windows, Ctrl-C would not end a plain wait.
            except queue.Empty:
                continue
            if child not in self._working:  # From a process that the child started and left behind.
                continue
            if isinstance(message, Ended):
                self._working.remove(child)
                child.ask_to_stop()
            yield child, message

    def assign(self, child: Interpreter, job: Job) -> None:
        self._working.add(child)
        threading.Thread(target=self._follow, args=(child,), daemon=True).start()
        child.send(job)

    def _kill(self) -> None:
        for child in self._working:
            child.kill()

    def _on_sigterm(self, number: int, _frame: object) -> None:
        """A child that is stuck in an engine's native code would not notice that its stdin closed."""
        self._kill()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _follow(self, child: Interpreter) -> None:
        def forward(said: Iterator[Message]) -> None:
            for message in said:
                self._inbox.put((child, message))

        streams = _read_messages(child.stdout), _read_output(child.stderr)
        readers = [threading.Thread(target=forward, args=(stream,), daemon=True) for stream in streams]
        for reader in readers:
            reader.start()
        exit_code = child.process.wait()
        # A process that the child started may hold the pipes open after it has gone.
        child.kill()
        for reader in readers:
            reader.join(_DRAIN_S)
        self._inbox.put((child, Ended(exit_code)))


def _read_messages(pipe: IO[bytes]) -> Iterator[Message]:
    with pipe:
        for line in pipe:
            try:
                yield messages.decode(line)
            except ValueError:  # Printed before the child took stdout over, or cut off by its death.
                yield Output(line[:1000].decode(errors="replace"))


def _read_output(pipe: IO[bytes]) -> Iterator[Output]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with pipe:
        while chunk := os.read(pipe.fileno(), 65536):
            yield Output(decoder.decode(chunk))
