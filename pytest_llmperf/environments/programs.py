"""Running another program, so that nothing of it outlives an interrupt."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.records.errors import InputError

_TEARDOWN_S = 5


@dataclass(frozen=True)
class Ended:
    exit_code: int
    stdout: str
    stderr: str


def run(
    command: Sequence[str | Path], *, environment: Mapping[str, str] | None = None, directory: Path | None = None
) -> Ended:
    # Files and not pipes: a server that a test left running would hold a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with ExitStack() as running:
            try:
                with _interrupts_held():
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=stdout,
                        stderr=stderr,
                        cwd=directory,
                        env=environment,
                        start_new_session=True,
                    )
                    running.callback(_stop, process)
            except OSError as error:
                raise InputError(
                    f"Cannot run {command[0]} ({error.strerror}). Check its name and permissions."
                ) from None
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return Ended(process.returncode, *(file.read().decode(errors="replace") for file in (stdout, stderr)))


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """One that came while a program starts would leave it running, with no handle to stop it by."""
    interrupts = [each for each in signal.Signals if signal.getsignal(each) is signal.default_int_handler]
    held = []
    for each in interrupts:
        signal.signal(each, lambda number, _: held.append(number))
    try:
        yield
    finally:
        for each in interrupts:
            signal.signal(each, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """An interrupt first, which `docker run` passes on to its container."""
    if not hasattr(os, "killpg"):
        process.kill()
        return
    try:
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_TEARDOWN_S)
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
