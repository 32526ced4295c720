"""A program such as uv, and what it starts, ends with the process that ran it."""

import signal
import subprocess
import sys

import pytest

from pytest_llmperf.environments import programs
from pytest_llmperf.records.errors import InputError
from support.processes import is_running, wait_for

RUNS_A_BUILD = """
import signal
from pytest_llmperf.environments import programs
signal.signal(signal.SIGINT, signal.default_int_handler)
programs.run(["sh", "-c", "trap '' INT TERM; sleep 100 & echo $$ $! > partial; mv partial pids; wait"])
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_nothing_outlives_us(tmp_path, ending):
    with subprocess.Popen([sys.executable, "-c", RUNS_A_BUILD], cwd=tmp_path, stderr=subprocess.DEVNULL) as ours:
        wait_for((tmp_path / "pids").exists)
        pids = [int(word) for word in (tmp_path / "pids").read_text().split()]
        assert [is_running(pid) for pid in pids] == [True, True]
        ours.send_signal(ending)
    wait_for(lambda: not any(map(is_running, pids)))


def test_an_interrupt_while_the_program_starts_leaves_nothing(monkeypatch):
    start, started = subprocess.Popen._execute_child, []

    def start_and_interrupt(process, *arguments):
        start(process, *arguments)
        started.append(process)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "_execute_child", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        programs.run(["sleep", "100"])
    assert started[0].wait(60) == -signal.SIGKILL


def test_a_program_has_no_input_and_may_write_any_bytes():
    ended = programs.run(["sh", "-c", r"cat; printf 'a\377'; printf b >&2; exit 3"])
    assert ended == programs.Ended(3, "a\ufffd", "b")


def test_a_missing_program_is_named():
    with pytest.raises(InputError, match="Cannot run no-such-program"):
        programs.run(["no-such-program"])
