"""A worker's pipes to its parent. Once they close, it tears its fixtures down and leaves nothing running."""

import atexit
import base64
import importlib
import os
import queue
import select
import signal
import sys
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from pytest_llmperf.environments import bytecode, workspace
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner import messages
from pytest_llmperf.runner.messages import Import, Job, Notice, Private, Question
from pytest_llmperf.runner.worker_process import MARK, TEARDOWN_S, kill_marked

_ENDINGS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# A command may give us a terminal that nobody types in.
_FIRST_ORDER_S = 5
_link: "Link | None" = None


def connect(copy_of_job: str | None) -> "Link":
    global _link
    _link = _link or Link(copy_of_job)
    return _link


class Link:
    def __init__(self, copy_of_job: str | None) -> None:
        self.may_interrupt = True
        """Not while fixtures tear down."""
        self._abandoned = self._interrupted = False
        # The two pipes are ours alone. Tests read nothing, and whatever they print goes to stderr.
        self._from_parent, self._to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._orders: queue.Queue[bytes] = queue.Queue()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self.listens = copy_of_job is None
        for each in _ENDINGS:
            signal.signal(each, self._on_signal)
        atexit.register(lambda: self._abandoned and _end_all())
        threading.Thread(target=self._follow_parent, daemon=True).start()
        try:
            self.job = self._await_job(copy_of_job)
        except InputError as error:
            sys.exit(str(error))
        if self.job.is_paired:
            bytecode.keep_for_children(workspace.bytecode_folder())
        if self.job.sys_path is None:
            sys.dont_write_bytecode = not sys.pycache_prefix  # The checkout stays as it is.
            sys.path.append(str(Path.cwd()))  # A project that is run by `python -m pytest` counts on this.
        else:
            sys.path[:] = self.job.sys_path

    def tell(self, message: Notice | Private | Question) -> None:
        with self._lock, suppress(OSError):
            self._to_parent.write(f"\n{messages.encode(message)}".encode())
            self._to_parent.flush()

    def ask(self, question: Question) -> Any:
        """`None` if no order can reach this worker."""
        self.tell(question)
        return self._next_order() if self.listens or self._abandoned else None

    def _next_order(self) -> Any:
        line = b"" if self._abandoned else self._orders.get()
        if not line:
            self._interrupted = True
            raise KeyboardInterrupt
        return messages.decode(line.decode())

    def _await_job(self, copy: str | None) -> Job:
        first = b""
        with suppress(queue.Empty):
            first = self._orders.get(timeout=_FIRST_ORDER_S if copy else None)
        if not first and not copy:
            _end_all()
        self.listens = bool(first)
        order = messages.decode((first or zlib.decompress(base64.urlsafe_b64decode(str(copy)))).decode())
        while isinstance(order, Import):
            with suppress(ImportError):  # Libraries try optional modules, and the parent passes on each attempt.
                importlib.import_module(order.module)
            order = self._next_order()
        assert isinstance(order, Job)
        if order.variables not in (None, dict(os.environ)):
            _end_all()
        return order

    def _follow_parent(self) -> None:
        """The pipes close when the parent wants us to leave, and also when it is killed."""
        heard = False
        for line in self._from_parent:
            heard = True
            self._orders.put(line)
        self._orders.put(b"")
        if not (heard or self.listens):
            if not hasattr(select, "poll"):
                return
            closed = select.poll()
            closed.register(self._to_parent, select.POLLERR)
            closed.poll()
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
