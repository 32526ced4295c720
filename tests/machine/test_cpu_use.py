"""The counters of a tree of processes: real ones for the CPU time, and made-up ones for the wait."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

from pytest_llmperf.machine import cpu_use, kernel_files
from pytest_llmperf.machine.cpu_use import Reading
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.load.usage import Usage
from pytest_llmperf.records.samples import Trial
from support.timing import timed

BURN = "import time\nend = time.thread_time() + 0.05\nwhile time.thread_time() < end: pass"
CHILD = [sys.executable, "-S", "-c", BURN]
IN_A_THREAD = f"thread = threading.Thread(target=exec, args=({BURN!r}, {{}})); thread.start(); thread.join()"
# What a living process has reaped is counted in ticks.
LEAST_US = 30_000


@contextmanager
def serving(work):
    """Gives a function that has a long-lived child do the work once."""
    code = f"import subprocess, sys, threading\nprint(flush=True)\nfor _ in sys.stdin:\n {work}; print(flush=True)"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdin=-1, stdout=-1, bufsize=0) as child:
        child.stdout.readline()
        yield lambda: child.stdin.write(b"\n") and child.stdout.readline().decode()


def trial_of(function):
    return timed(CallableSubject(function, {}, None), 1, 60, warmup=0).processes[0].trials[0]


def in_a_thread():
    exec(IN_A_THREAD, {"threading": threading})


@pytest.mark.parametrize("work", [in_a_thread, lambda: subprocess.call(CHILD)], ids=["thread", "child"])
def test_what_ends_within_a_trial_is_counted(work):
    assert trial_of(work).cpu_us >= LEAST_US


@pytest.mark.parametrize("work", [f"exec({BURN!r})", IN_A_THREAD, f"subprocess.call({CHILD})"], ids=range(3))
def test_a_long_lived_child_is_counted_with_what_it_starts(work):
    with serving(work) as ask:
        assert trial_of(ask).cpu_us >= LEAST_US


def test_a_child_is_counted_where_the_kernel_lists_none(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_files, "PROC", tmp_path)
    with serving(IN_A_THREAD) as ask:
        trial = trial_of(ask)
    assert (trial.cpu_us >= LEAST_US, trial.queued_us, trial.inferred_us) == (True, None, None)


def test_children_are_counted_under_load():
    usage, start_s = Usage([], None, on_gpu=False), time.perf_counter()
    subprocess.call(CHILD)
    usage.stop()
    (trial,) = usage.charged_to([Trial(waits_us=(round(1e6 * (time.perf_counter() - start_s)),))])
    assert trial.cpu_us + trial.queued_us >= LEAST_US


def test_another_program_counts_only_if_it_is_the_server():
    script = (
        f"import os, time\nif os.fork(): os._exit(0)\nprint(os.getpid(), flush=True)\ninput()\n{BURN}\nprint()\ninput()"
    )
    with subprocess.Popen([sys.executable, "-uS", "-c", script], stdin=-1, stdout=-1, bufsize=0) as starter:
        server = psutil.Process(int(starter.stdout.readline()))
        starter.wait()
        try:
            before = cpu_use.read(), cpu_use.read([server.pid])
            starter.stdin.write(b"\n")
            starter.stdout.readline()
            after = cpu_use.read(), cpu_use.read([server.pid])
        finally:
            server.kill()
    alone, with_it = (cpu_use.between(*pair, 0).cpu_us for pair in zip(before, after, strict=True))
    assert alone < LEAST_US <= with_it - alone


def test_the_waits_of_living_threads_add_up_over_the_tree(monkeypatch, tmp_path):
    def write(pid, task, waited_ms, children=""):
        (folder := tmp_path / f"{pid}/task/{task}").mkdir(parents=True, exist_ok=True)
        (folder / "schedstat").write_text(f"9 {waited_ms * 10**6} 3\n" if waited_ms else "")
        (folder / "children").write_text(children)

    own, child = os.getpid(), 2**22 + 1  # Above any real process id.
    monkeypatch.setattr(kernel_files, "PROC", tmp_path)
    write(own, own, 1)
    write(own, 7, 50)
    before = cpu_use.read()
    write(own, own, 3)
    write(own, 7, None)
    write(own, 8, 4, children=f"{child} ")
    write(child, child, 10)
    assert cpu_use.between(before, cpu_use.read(), 0)[1:] == (16_000, 0)


@pytest.mark.parametrize(
    ("ended_ms", "pressure_ms", "runnable", "inferred_ms"),
    [
        pytest.param(60, 120, 5, 119, id="work beside busy neighbours"),
        pytest.param(60, 0, 5, 0, id="sleep on a calm machine"),
        pytest.param(0, 180, 9, 0, id="sleep in a living thread on a busy one"),
        pytest.param(1, 180, 9, 8, id="sleep in a thread that ends"),
        pytest.param(60, 10, 5, 20, id="a short burst"),
        pytest.param(60, None, 5, 119, id="a busy kernel that tells no pressure"),
        pytest.param(60, None, 2, 0, id="a calm one"),
    ],
)
def test_the_wait_of_what_has_ended_is_bounded(monkeypatch, ended_ms, pressure_ms, runnable, inferred_ms):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(cpu_use, "affinity", lambda: {0, 1})
    before = Reading(0, {"1": (0, 0)}, None if pressure_ms is None else 0, 1)
    after = Reading((1 + ended_ms) * 10**6, {"1": (10**6, 0)}, pressure_ms and 1000 * pressure_ms, runnable)
    assert cpu_use.between(before, after, 180_000) == (1000 * (1 + ended_ms), 1000 * inferred_ms, 1000 * inferred_ms)
