"""However a command ends, its fixtures are torn down and nothing that it started is left."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from support.processes import heed_ctrl_c, is_running, wait_for

SERVED = """
    import subprocess, sys, time
    from pathlib import Path

    NOTES = Path(os.environ.get("NOTES", "."))

    @pytest.fixture(scope="session")
    def server():
        started = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
        with open(NOTES / "pids", "a") as file:
            print(os.getpid(), started.pid, file=file)
        yield
        print("stopping the server", file=sys.__stderr__, flush=True)
        with open(NOTES / "torn_down", "a") as file:
            print(os.getpid(), file=file)

    def test_first(llmperf, server):
        llmperf.measure(stream)

    def test_hangs(llmperf, server):
        llmperf.measure(stream)
        if "HANG" in os.environ:
            (NOTES / "hanging").touch()
            eval(os.environ["HANG"])
"""
COMMANDS = {
    "pytest": ["pytest", "--llmperf-update", "--llmperf-processes=1"],
    "accept": ["pytest_llmperf", "accept", "test_app.py", "--reason=why"],
    "ab": ["pytest_llmperf", "ab", "--old=cmd:env"],
    "bisect": ["pytest_llmperf", "bisect"],
}
WORKERS = {"pytest": 1, "accept": 4, "ab": 6, "bisect": 1}


def words(path):
    return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize(
    "command", [pytest.param(name, marks=() if name == "pytest" else pytest.mark.slow) for name in COMMANDS]
)
def test_a_signal_tears_fixtures_down_leaves_no_process_and_changes_no_baseline(
    project, tmp_path_factory, command, number
):
    notes = tmp_path_factory.mktemp("cache")  # A side of a search runs in a copy, and can write only to a cache.
    project.write(SERVED.replace("        yield\n", "        yield\n        started.kill()\n"))
    if command in ("pytest", "accept"):
        project.update("--llmperf-in-process", "-k", "first" if command == "pytest" else "test", processes=1)
    before = project.files()
    # With one process, the improvement in test_first is final before the signal comes.
    parent = subprocess.Popen(
        [sys.executable, "-m", *COMMANDS[command]],
        env=os.environ | {"FIRST": "0.2", "HANG": "time.sleep(120)", "NOTES": str(notes), "TORCH_HOME": str(notes)},
        preexec_fn=heed_ctrl_c,
    )
    wait_for((notes / "hanging").exists)
    parent.send_signal(number)

    assert parent.wait(60) == (-number if number == signal.SIGKILL else 2 if command == "pytest" else 130)
    pids = words(notes / "pids")
    wait_for(lambda: not any(is_running(int(pid)) for pid in pids))
    assert sorted(words(notes / "torn_down")) == sorted(pids[::2])
    assert len(pids) == 2 * WORKERS[command]
    assert project.files() == before


def test_fixtures_are_torn_down_where_a_signal_cannot_be_aimed_at_a_thread(project):
    """As on Windows, where `os.kill` would end the worker at once."""
    project.pytester.makeconftest("import signal; del signal.pthread_kill")
    project.write(SERVED)
    busy = {"HANG": "[time.sleep(0.05) for _ in range(2400)]"}
    parent = subprocess.Popen([sys.executable, "-m", *COMMANDS["pytest"]], env=os.environ | busy)
    wait_for((project.path / "hanging").exists)
    parent.kill()
    parent.wait()
    wait_for(lambda: words(project.path / "torn_down"))
    wait_for(lambda: not any(is_running(int(pid)) for pid in words(project.path / "pids")))


def test_a_worker_that_is_killed_takes_a_server_in_another_session_along(project):
    project.write(SERVED)
    project.check(HANG="os.kill(os.getpid(), 9)").assert_outcomes(passed=1, failed=1)
    wait_for(lambda: not any(is_running(int(pid)) for pid in words(project.path / "pids")))


def test_an_error_in_a_workers_hook_is_shown_as_itself(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    project.write()
    project.pytester.makeconftest(f"""
        import socket
        def pytest_sessionstart(session):
            session.server = socket.create_server(("127.0.0.1", {port}))
    """)
    result = project.check()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*Hooks run there again*", "*in pytest_sessionstart", "*OSError*Address already in use*"]
    )


def test_an_error_as_a_worker_ends_is_shown_too(project):
    project.write()
    project.pytester.makeconftest("""
        def pytest_sessionfinish(session):
            if session.config.pluginmanager.has_plugin("llmperf-worker"):
                raise RuntimeError("cannot upload")
    """)
    project.check().stdout.fnmatch_lines(["*a hook raised RuntimeError('cannot upload')*"])
