"""A worker, seen from its parent. It never outlives the parent, and takes its own children with it."""

import json
import os
import signal
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine.health import PARENT_OF_CREW
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner import messages
from pytest_llmperf.runner.messages import Job, Order

TEARDOWN_S = 20
"""Time for fixtures to tear down, once a worker has been told to leave."""
MARK = "_LLMPERF_WORKER"
"""A variable by which all that a worker has started can be found."""
# The parent's import path is set before anything of ours is imported: it may be how we are found.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()) or sys.path; "
    f"from {messages.PLUGIN} import main; main()"
)
# Coverage would follow us into a worker through the first two, and skew its timing. The last changes with each test.
_NOT_INHERITED = ("COV_CORE_", "COVERAGE_PROCESS_", "PYTEST_CURRENT_TEST")
_DRAIN_S = 2.0


@dataclass(frozen=True)
class Output:
    """What a worker wrote to its standard streams."""

    text: str


@dataclass(frozen=True)
class Exited:
    """Follows a worker's last message."""

    code: int


class WorkerProcess:
    """It does nothing until it is sent its job. Closing its stdin tells it to leave."""

    def __init__(self, environment: Environment, job: Job | None = None) -> None:
        self._environment, self._mark = environment, f"{os.getpid()}-{uuid.uuid4().hex}"
        words = ["-c", _BOOT, json.dumps(environment.sys_path)]
        if environment.is_prefix and job:
            words = ["pytest", "-p", messages.PLUGIN, messages.COMMAND_FLAG, *job.args]
        try:
            self._process = subprocess.Popen(
                [*environment.launcher, *environment.command, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=environment.folder,
                env=self.variables(),
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            program = environment.command[0]
            raise InputError(f"Cannot run {program} ({error.strerror}). Check its name and permissions.") from None

    def variables(self) -> dict[str, str]:
        """The environment that it would get if it started now."""
        own = self._environment.variables
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        merged = {**inherited, **own, PARENT_OF_CREW: str(os.getpid()), MARK: self._mark}
        return {name: value for name, value in merged.items() if value or name not in own}

    def follow(self, hear: Callable[[object], None]) -> None:
        """`hear` is called in other threads, with each message, `Output` or error, and at last with `Exited`."""
        threading.Thread(target=self._follow, args=(hear,), daemon=True).start()

    def send(self, order: Order) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # One that has died is reported from its exit code.
            self._process.stdin.write(messages.encode(order))
            self._process.stdin.flush()

    def ask_to_leave(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TEARDOWN_S)

    def kill(self) -> None:
        """Kills all that it started too. After a clean exit, a daemon such as a compiler's cache is spared."""
        self._signal_group(getattr(signal, "SIGKILL", signal.SIGTERM))
        self.ask_to_leave()
        if self._process.wait():
            kill_marked(self._mark)

    def dismiss(self) -> None:
        """Ends a worker that may never have got a job."""
        if self._process.returncode is None:
            self.kill()
            with self._process:
                pass

    def _signal_group(self, number: int) -> None:
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, number)
            else:
                self._process.kill()

    def _follow(self, hear: Callable[[object], None]) -> None:
        def read(pipe: Iterable[str]) -> None:
            with suppress(OSError):
                for line in pipe:
                    try:
                        hear(messages.decode(line) or Output(line[:10_000]))
                    except Exception as error:
                        hear(error)

        pipes = self._process.stdout, self._process.stderr
        readers = [threading.Thread(target=read, args=(pipe,), daemon=True) for pipe in pipes]
        for reader in readers:
            reader.start()
        exit_code = self._process.wait()
        self.kill()  # A process that it started may hold the pipes open after it has gone.
        for reader, pipe in zip(readers, pipes, strict=True):
            reader.join(_DRAIN_S)
            if pipe and not reader.is_alive():
                pipe.close()
        hear(Exited(exit_code))


def kill_marked(mark: str) -> None:
    """Finds processes by `MARK`, since a server may have left our process group, and its parent may be gone."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                process.kill()
