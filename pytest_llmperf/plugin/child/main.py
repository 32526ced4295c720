"""The main program of a child pytest."""

import gc
import importlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NoReturn

from pytest_llmperf.runner.children import messages
from pytest_llmperf.runner.children.messages import Expect, Import, Job, Message

# Time for fixtures to tear down once the parent has gone, and for threads to end once the tests have.
_TEARDOWN_S = 3
_EXIT_S = 30


def main() -> NoReturn:
    # The two pipes are ours alone. Tests read nothing, and whatever they print goes to stderr.
    from_parent, to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    abandoned = threading.Event()
    orders: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_follow_parent, args=(from_parent, orders, abandoned), daemon=True).start()
    lock = threading.Lock()

    def send(message: Message) -> None:
        with lock:
            to_parent.write(messages.encode(message))
            to_parent.flush()

    try:
        exit_code = _run_pytest(_await_job(orders), send)
    finally:
        if abandoned.is_set():
            _end_group()
    # A thread that a test left running must not keep the GPU.
    timer = threading.Timer(_EXIT_S, _end_group)
    timer.daemon = True
    timer.start()
    # Collecting the garbage of torch and transformers at exit takes a second, for which the parent would wait.
    gc.freeze()
    sys.exit(exit_code)


def _await_job(orders: queue.Queue[bytes]) -> Job:
    while not isinstance(order := messages.decode_order(orders.get()), Job):
        if isinstance(order, Import):
            with suppress(ImportError):  # Libraries try optional modules, and the parent passes on each attempt.
                importlib.import_module(order.module)
        elif isinstance(order, Expect) and order.environment != dict(os.environ):
            _end_group()
    sys.path[:] = order.invocation.sys_path
    return order


def _run_pytest(job: Job, send: Callable[[Message], None]) -> int:
    import pytest

    from pytest_llmperf.plugin.child.hooks import Runner, Surveyor
    from pytest_llmperf.plugin.child.options import Quieted

    role = Runner(job, job.settings, send) if job.settings else Surveyor(send)
    return pytest.main(list(job.invocation.args), plugins=[Quieted(), role])


def _follow_parent(pipe: IO[bytes], orders: queue.Queue[bytes], abandoned: threading.Event) -> None:
    """The pipe closes when the parent wants us to stop, and also when it is killed."""
    for line in pipe:
        orders.put(line)
    abandoned.set()
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_TEARDOWN_S)
    _end_group()


def _end_group() -> None:
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
