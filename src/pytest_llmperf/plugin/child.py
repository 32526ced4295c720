"""The main program of a child pytest."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from pytest_llmperf.run import messages
from pytest_llmperf.run.messages import Job, Message

# Time for fixtures to tear down once the parent has gone, and for threads to end once the tests have.
_TEARDOWN_S = 3
_EXIT_S = 30


def main(job_as_json: Any) -> NoReturn:
    job = msgspec.convert(job_as_json, Job)
    # The two pipes are ours alone. Tests read nothing, and whatever they print goes to stderr.
    from_parent, to_parent = os.dup(0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    abandoned = threading.Event()
    threading.Thread(target=_stop_with_parent, args=(from_parent, abandoned), daemon=True).start()
    lock = threading.Lock()

    def send(message: Message) -> None:
        with lock:
            to_parent.write(messages.encode(message))
            to_parent.flush()

    try:
        exit_code = _run_pytest(job, send)
    finally:
        if abandoned.is_set():
            _end_group()
    # A thread that a test left running must not keep the GPU.
    timer = threading.Timer(_EXIT_S, _end_group)
    timer.daemon = True
    timer.start()
    sys.exit(exit_code)


def _run_pytest(job: Job, send: Callable[[Message], None]) -> int:
    import pytest

    from pytest_llmperf.plugin.child_hooks import Runner, Surveyor
    from pytest_llmperf.plugin.child_options import Quieted

    role = Runner(job, job.settings, send) if job.settings else Surveyor(send)
    return pytest.main(list(job.invocation.args), plugins=[Quieted(), role])


def _stop_with_parent(pipe: int, abandoned: threading.Event) -> None:
    """The pipe closes when the parent wants us to stop, and also when it is killed."""
    os.read(pipe, 1)
    abandoned.set()
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_TEARDOWN_S)
    _end_group()


def _end_group() -> None:
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
