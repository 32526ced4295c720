"""A server that we start: its log, its processes and its end."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_llmperf.machine import process_trees
from pytest_llmperf.machine.text_files import without_colours
from pytest_llmperf.records.errors import InputError

_GUARDIAN = Path(__file__).with_name("guardian.py")
_TAIL_BYTES, _TAIL_LINES = 16_384, 15


class ServerProcess:
    def __init__(self, words: Sequence[str], name: str) -> None:
        """`name` is the program's, for an error."""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - until close()
        # A worker's processes are found and ended by our variables. The guardian has none, so that it outlives them.
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", _GUARDIAN],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            env={name: value for name, value in os.environ.items() if not name.startswith("_LLMPERF")},
        )
        # vLLM would report its use to its makers, and a test that sends data to a service has no old side.
        variables = {"DO_NOT_TRACK": "1", **os.environ}
        try:
            self._process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=variables,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._guardian.communicate()
            self._log.close()
            cause = getattr(error, "strerror", "an argument is not valid text")
            raise InputError(f"Cannot run {name} ({cause}). Install it, or check its name and permissions.") from None
        assert self._guardian.stdin
        self._guardian.stdin.write(b"%d\n" % self._process.pid)

    def exit_code(self, within_s: float = 0) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(within_s)
        return None

    def tree(self) -> list[psutil.Process]:
        return process_trees.of(self._process.pid) if self.exit_code() is None else []

    def end_of_log(self) -> list[str]:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES)).decode(errors="replace")
        lines = [line.rstrip() for line in without_colours(text).splitlines()[size > _TAIL_BYTES :] if line.strip()]
        return lines[-_TAIL_LINES:]

    def close(self) -> None:
        tree = self.tree()
        threading.Thread(target=self._process.wait, daemon=True).start()  # Until it is reaped, its group seems alive.
        self._guardian.communicate(b"\n")
        for process in tree:  # Those that have left its group.
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._log.close()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return int(held.getsockname()[1])
