"""A child pytest, seen from its parent. It never outlives the parent, and takes its own children with it."""

import codecs
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import TracebackType
from typing import IO

from pytest_llmperf.run import messages
from pytest_llmperf.run.messages import Job, Message, Output

# The parent's import path is set before anything of ours is imported: it may be how we are found.
_BOOT = (
    "import json, sys; job = json.loads(sys.stdin.buffer.readline()); sys.path[:] = job['invocation']['sys_path']; "
    "from pytest_llmperf.plugin.child import main; main(job)"
)
# Coverage would follow us into the child through these, and skew its timing.
_COVERAGE_VARIABLES = ("COV_CORE_", "COVERAGE_PROCESS_")
_TEARDOWN_S = 5.0
_POLL_S = 0.5


class ChildProcess:
    """The job goes down stdin, and closing stdin tells the child to stop. Messages come up stdout."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._inbox: queue.Queue[Message | None] = queue.Queue()
        self._owns_sigterm = False

    def __enter__(self) -> "ChildProcess":
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._job.invocation.directory,
            env={name: value for name, value in os.environ.items() if not name.startswith(_COVERAGE_VARIABLES)},
            start_new_session=True,
        )
        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin and stdout and stderr  # noqa: PT018
        self._stdin = stdin
        for read, pipe in ((self._read_messages, stdout), (self._read_output, stderr)):
            threading.Thread(target=self._drain, args=(read, pipe), daemon=True).start()
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._owns_sigterm = True
        with suppress(OSError):  # A child that died at once is reported from its exit code.
            stdin.write(messages.encode(self._job))
            stdin.flush()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop()

    def __iter__(self) -> Iterator[Message]:
        """Until the child has ended."""
        open_pipes = 2
        while open_pipes:
            try:
                message = self._inbox.get(timeout=_POLL_S)
            except queue.Empty:
                # A process that the child started may hold the pipes open after it has gone.
                if self._process.poll() is not None:
                    return
                continue
            if message is None:
                open_pipes -= 1
            else:
                yield message

    def exit_code(self) -> int:
        return self._process.wait()

    def _stop(self) -> None:
        try:
            with suppress(OSError):
                self._stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_TEARDOWN_S)
        finally:
            self._kill()
            self._process.wait()
            if self._owns_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _kill(self) -> None:
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
            else:
                self._process.kill()

    def _on_sigterm(self, number: int, _frame: object) -> None:
        """A child that is stuck in an engine's native code would not notice that its stdin closed."""
        self._kill()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _drain(self, read: Callable[[IO[bytes]], None], pipe: IO[bytes]) -> None:
        try:
            with pipe:
                read(pipe)
        finally:
            self._inbox.put(None)

    def _read_messages(self, pipe: IO[bytes]) -> None:
        for line in pipe:
            try:
                self._inbox.put(messages.decode(line))
            except ValueError:  # Printed before the child took stdout over, or cut off by its death.
                self._inbox.put(Output(line[:1000].decode(errors="replace")))

    def _read_output(self, pipe: IO[bytes]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while chunk := os.read(pipe.fileno(), 65536):
            self._inbox.put(Output(decoder.decode(chunk)))
