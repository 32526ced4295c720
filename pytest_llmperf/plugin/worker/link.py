"""A worker's pipes to its parent. Once they close, it tears its fixtures down and leaves nothing running."""

import atexit
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from pytest_llmperf.environments import bytecode, workspace
from pytest_llmperf.machine import memory
from pytest_llmperf.plugin.worker import imports
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner import messages
from pytest_llmperf.runner.messages import Idle, Import, Job, Question, Statement
from pytest_llmperf.runner.worker_process import MARK, TEARDOWN_S, kill_marked

_ENDINGS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# A command may give us a terminal that nobody types in.
_FIRST_ORDER_S = 5
_NO_STDIN = "The cmd: prefix does not pass on stdin, which the measuring process needs. For `docker run`, add -i."
_link: "Link | None" = None


def connect(*, behind_a_command: bool) -> "Link":
    global _link
    _link = _link or Link(behind_a_command)
    return _link


class Link:
    def __init__(self, behind_a_command: bool) -> None:
        self.may_interrupt = True
        """Not while fixtures tear down."""
        self._abandoned = self._interrupted = False
        # The two pipes are ours alone. Tests read nothing, and whatever they print goes to stderr.
        self._from_parent, self._to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._orders: queue.Queue[bytes] = queue.Queue()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self.behind_a_command = behind_a_command
        for each in _ENDINGS:
            signal.signal(each, self._on_signal)
        atexit.register(lambda: self._abandoned and _end_all())
        threading.Thread(target=self._follow_parent, daemon=True).start()
        try:
            self.job = self._first_job()
        except InputError as error:
            sys.exit(str(error))
        if self.job.is_paired:
            bytecode.keep_for_children(workspace.bytecode_folder())
        if self.job.sys_path is None:
            sys.dont_write_bytecode = not sys.pycache_prefix  # The checkout stays as it is.
            sys.path.append(str(Path.cwd()))  # A project that is run by `python -m pytest` counts on this.
        else:
            sys.path[:] = self.job.sys_path

    def tell(self, message: Statement | Question) -> None:
        with self._lock, suppress(OSError):
            self._to_parent.write(f"\n{messages.encode(message)}".encode())
            self._to_parent.flush()

    def ask(self, question: Question) -> Any:
        self.tell(question)
        return self._next_order()

    def _next_order(self) -> Any:
        line = b"" if self._abandoned else self._orders.get()
        if not line:
            self._interrupted = True
            raise KeyboardInterrupt
        return messages.decode(line.decode())

    def wait_for_tests(self) -> None:
        if self.job.waits:
            self.job = self._importing_until_a_job(self._next_order())

    def _first_job(self) -> Job:
        first = b""
        with suppress(queue.Empty):
            first = self._orders.get(timeout=_FIRST_ORDER_S if self.behind_a_command else None)
        if not first:
            sys.exit(_NO_STDIN) if self.behind_a_command else _end_all()
        job = self._importing_until_a_job(messages.decode(first.decode()))
        if job.variables not in (None, dict(os.environ)):
            _end_all()
        return job

    def _importing_until_a_job(self, order: object) -> Job:
        may_import = True
        while not isinstance(order, Job):
            if isinstance(order, Import):
                may_import = may_import and imports.follow(order)
            else:
                self.tell(Idle(memory.most_held_bytes()))
            order = self._next_order()
        return order

    def _follow_parent(self) -> None:
        """The pipes close when the parent wants us to leave, and also when it is killed."""
        heard = False
        for line in self._from_parent:
            heard = True
            self._orders.put(line)
        self._orders.put(b"")
        if not heard:
            return
        self._abandon()
        # Where a signal can be aimed at a thread, it also ends a sleep.
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)

    def _on_signal(self, number: int, _frame: object) -> None:
        if os.getpid() != self._pid:  # A process that a test has forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._abandon()
        if self.may_interrupt and not self._interrupted:
            self._interrupted = True
            raise KeyboardInterrupt

    def _abandon(self) -> None:
        if not self._abandoned:
            self._abandoned = True
            for stream in (1, 2):  # Else a fixture that prints would fail half-way through its teardown.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            end_soon()


def end_soon() -> None:
    """Native code that is stuck, or a thread that a test left running, must not keep the GPU."""
    threading.Thread(target=_end_all, args=(TEARDOWN_S,), daemon=True).start()


def _end_all(after_s: float = 0) -> NoReturn:
    time.sleep(after_s)
    if mark := os.environ.get(MARK):
        kill_marked(mark)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
