"""Separate jobs on one host."""

import os
import stat
import subprocess
import sys
import threading
import time

import pytest

from pytest_llmperf.machine import device_lock, nvml
from support import gpus
from support.processes import wait_for

HOLDS = """
    import time
    from pathlib import Path
    def test_chat(llmperf):
        Path(os.environ["JOB"] + ".measuring").touch()
        while os.environ["JOB"] == "first" and not Path("go").exists():
            time.sleep(0.02)
        llmperf.measure(stream)
"""


@pytest.fixture
def start(project):
    """Starts a job as a runner would, outside any test."""
    jobs = []

    def start(name, *args, module="pytest", **variables):
        environment = os.environ | {"JOB": name, "LLMPERF_LOCK_DIR": str(project.path / "locks"), **variables}
        del environment["PYTEST_CURRENT_TEST"]
        log = project.path / f"{name}.log"
        with log.open("w") as file:
            job = subprocess.Popen([sys.executable, "-m", module, *args], env=environment, stdout=file, stderr=file)
        job.said, job.measuring = log.read_text, (project.path / f"{name}.measuring").exists
        jobs.append(job)
        return job

    yield start
    for job in jobs:
        job.kill()
        job.wait()


@pytest.mark.parametrize("flags", [[], ["--llmperf-in-process"]], ids=["workers", "in_process"])
def test_a_job_says_whom_it_waits_for_and_no_time_out_counts_that(project, start, flags):
    project.write(HOLDS)
    first = start("first", "--llmperf", *flags)
    wait_for(first.measuring)
    second = start("second", "--llmperf", "-q", "-p", "timeout", "--timeout=4", "--llmperf-timeout=2", *flags)
    wait_for(lambda: f"which process {first.pid} of " in second.said())
    time.sleep(4.1)
    assert not second.measuring()
    (project.path / "go").touch()
    assert (first.wait(60), second.wait(60)) == (0, 0)


def test_only_a_shared_gpu_is_waited_for_and_a_killed_job_frees_it(project, start):
    machine = gpus.use(project)
    project.write(HOLDS)
    first = start("first", "--llmperf", CUDA_VISIBLE_DEVICES="1", **machine)
    wait_for(first.measuring)
    assert start("elsewhere", "--llmperf", CUDA_VISIBLE_DEVICES="2", **machine).wait(60) == 0
    second = start("second", "--llmperf", **machine)
    wait_for(lambda: "waiting for GPU 1 (H100)" in second.said())
    first.kill()
    assert second.wait(60) == 0


def test_jobs_with_no_gpu_take_turns_on_the_cpu(project, start):
    project.write(HOLDS)
    wait_for(start("first", "--llmperf").measuring)
    second = start("second", "--llmperf")
    wait_for(lambda: "waiting for the CPU" in second.said())
    assert not second.measuring()
    (project.path / "go").touch()
    assert second.wait(60) == 0


def test_accept_and_doctor_wait_too(project, start):
    project.write(HOLDS)
    project.check(JOB="earlier")
    wait_for(start("first", "--llmperf").measuring)
    commands = {
        "accept": ["accept", "test_app.py", "--reason=fine", "--processes=2"],
        "machine": ["doctor"],
        "model": ["doctor", "random:llama-tiny"],
    }
    jobs = [start(name, *args, module="pytest_llmperf") for name, args in commands.items()]
    wait_for(lambda: all("waiting for" in job.said() for job in jobs))


@pytest.mark.parametrize("flags", [[], ["--llmperf-in-process"]], ids=["workers", "in_process"])
def test_a_pytest_inside_a_measured_test_does_not_wait_for_it(project, flags):
    machine = gpus.use(project, count=1)
    project.write()
    project.write(
        """
        import subprocess, sys
        def test_outer(llmperf):
            subprocess.run([sys.executable, "-m", "pytest", "--llmperf", "test_app.py"], check=True, timeout=60)
            llmperf.measure(stream)
        """,
        name="test_outer",
    )
    project.check("test_outer.py", *flags, **machine).assert_outcomes(passed=1)


def test_jobs_that_list_their_gpus_in_other_orders_never_deadlock_or_overlap(tmp_path, monkeypatch):
    job, inside, overlaps = threading.local(), [], []
    monkeypatch.setenv("LLMPERF_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setattr(nvml, "visible_gpus", lambda: [nvml.Gpu(uuid, "H100", 1) for uuid in job.uuids])
    monkeypatch.setattr(device_lock, "_held_by_an_ancestor", lambda _: False)  # Threads stand in for processes.
    monkeypatch.setattr(device_lock, "_sign", lambda _: time.sleep(0.05))  # Time for the other to take its first lock.

    def work(uuids):
        job.uuids = uuids
        with device_lock.held(print):
            inside.append(uuids)
            time.sleep(0.05)
            overlaps.append(len(inside) - 1)
            inside.remove(uuids)

    threads = [threading.Thread(target=work, args=(uuids,), daemon=True) for uuids in ("ab", "ba", "cb")]
    for thread in threads:
        thread.start()
    wait_for(lambda: len(overlaps) == 3, within_s=20)
    assert overlaps == [0, 0, 0]


def test_other_users_can_take_the_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMPERF_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    umask = os.umask(0o077)
    try:
        with device_lock.held(print):
            modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {"": 0o777, ".lock": 0o666, ".holder": 0o644}


def test_a_folder_that_cannot_hold_locks_is_a_usage_error(project):
    machine = gpus.use(project, count=1)
    project.write()
    result = project.check(**machine | {"LLMPERF_LOCK_DIR": "test_app.py/locks"})
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*The locks in *locks cannot be used (Not a directory). Set LLMPERF_LOCK_DIR*"])


@pytest.mark.gpu
@pytest.mark.engine("transformers")
def test_two_runs_started_together_take_turns_on_a_real_gpu(project, start):
    project.configure(injected=False)
    project.write("""
        import time
        def test_chat(llmperf):
            began = time.time()
            import torch
            weights = torch.ones(4096, 4096, device="cuda")  # A stream that is over within 1 ms is taken for a cache.
            llmperf.measure(lambda: (int((weights @ weights).argmax()) for _ in range(8)), trials=3)
            print(began, time.time(), file=open("spans", "a"))
    """)
    jobs = [start(name, "--llmperf") for name in ("one", "other")]
    for job in jobs:
        assert job.wait(180) == 0, job.said()
    earlier, later = sorted([*map(float, line.split())] for line in (project.path / "spans").read_text().splitlines())
    assert earlier[1] <= later[0]
    assert sorted("waiting for GPU" in job.said() for job in jobs) == [False, True]
