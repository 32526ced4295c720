"""`--tx`, through execnet's local transport. test_hosts_over_ssh.py has the real one."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pytest_llmperf
from support import gpus, hosts
from support.processes import heed_ctrl_c, is_running, wait_for

FOUR = """
    import signal
    def test_plain():
        assert "HOST_NAME" not in os.environ
    @pytest.mark.parametrize("n", range(4))
    def test_chat(llmperf, n):
        if os.environ.get("DIES_IN") == str(n):
            os.kill(os.getppid(), signal.SIGKILL)
        llmperf.measure(stream)
"""
CHATS = [f"test_chat[{n}]" for n in range(4)]
APP = """
    import app
    @pytest.mark.parametrize("n", range(2))
    def test_chat(llmperf, n):
        llmperf.measure(lambda: stream(gap_s=app.GAPS_S[n]))
"""


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv("LLMPERF_LOCK_DIR", "locks")  # Each host has its own.
    hosts.use(project)
    project.write(FOUR)
    return project


def two(project, **on_b):
    return hosts.tx(project, "a"), hosts.tx(project, "b", **on_b)


def test_hosts_record_the_files_of_one_host_and_a_slowdown_on_one_is_red(project):
    project.commit()
    project.update("--llmperf-baselines=alone").assert_outcomes(passed=5)
    project.update(*two(project), project.path / "test_app.py").assert_outcomes(passed=5)

    assert hosts.measured(project, "a") == sorted(2 * CHATS[:2])
    assert hosts.measured(project, "b") == sorted(2 * CHATS[2:])
    assert not [path for name in ("baselines", ".llmperf") for path in hosts.folder(project, "a").glob(name)]
    assert len(project.baselines()) == 4
    assert hosts.recorded(project.path / "baselines") == hosts.recorded(project.path / "alone")

    result = project.check(*two(project, DECODE=2), "--junitxml=junit.xml", PYTEST_ADDOPTS="--llmperf-tolerance=7%")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*- llmperf host -*", "b"], consecutive=True)
    assert sorted(project.verdicts) == ["pass", "pass", "regressed", "regressed"]
    assert {each["tolerances"]["ttft_s"] for each in project.entries} == {0.07}
    cases = ElementTree.parse(project.path / "junit.xml").iter("testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == CHATS[2:]


@pytest.mark.slow
def test_a_lost_host_costs_its_running_test_and_the_rest_start_over_elsewhere(project):
    result = project.update(*two(project, DIES_IN=2))
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["The connection to b was lost while this test ran there.*", "FAILED*chat[[]2]*"])
    assert sorted(hosts.measured(project, "a")) == sorted(2 * [*CHATS[:2], CHATS[3]])
    assert [len(each["processes"]) for each in project.baselines().values()] == [2, 2, 2]


@pytest.mark.slow
def test_without_a_host_left_no_test_passes_unmeasured(project):
    result = project.check(hosts.tx(project, "a", DIES_IN=1), "-k", "chat")
    result.assert_outcomes(passed=1, failed=3)
    assert result.stdout.str().count("\nThe connection to a was lost before this test ended, and no host is left") == 2


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--llmperf-machine=new", "--llmperf-against=git:before"])
def test_each_host_builds_the_old_side_and_runs_both(project, flag):
    project.write(APP)
    (project.path / "app.py").write_text("GAPS_S = 0.02, 0.02\n")
    project.update("--llmperf-machine=old")
    project.commit()
    (project.path / "app.py").write_text("GAPS_S = 0.02, 0.025\n")
    now = project.commit()
    # What a host's own slowness adds to both sides must cancel.
    flags = two(project, HOST=3)
    project.git("branch", "before", "HEAD^")

    project.check(*flags, flag).assert_outcomes(passed=1, failed=1)

    passed, failed = sorted(project.entries, key=lambda each: each["id"])
    assert passed["paired"]
    assert failed["paired"]
    assert failed["metrics"]["tokens_per_second"]["change"] == pytest.approx(0.25, abs=0.01)
    assert failed["code"]["new_commit"] == now


@pytest.mark.slow
def test_each_host_has_its_own_key_and_gpus_and_a_check_goes_where_the_baseline_is(project):
    hosts.use(project, "-p support.gpus")
    project.write("""
        @pytest.mark.llmperf(model="m", backend="simulated", device="cuda", new_tokens=8, trials=3)
        @pytest.mark.parametrize("n", range(3))
        def test_chat(llmperf, n):
            llmperf.measure()
    """)
    (python := project.path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -m support.with_gpus "$@"\n')
    python.chmod(0o755)

    def flags():
        a, b = (
            hosts.tx(project, name, GPUS=names) + f"//python={python}"
            for name, names in (("a", "H100,H100"), ("b", "L4"))
        )
        return a.replace("--tx=", "--tx=2*"), b

    project.update(*flags(), GPUS="T4").assert_outcomes(passed=3)
    baselines = project.baselines().values()
    keys = {each["id"][-2]: (each["machine"]["gpu"], each["machine"]["gpu_count"]) for each in baselines}
    assert keys == {"0": ("H100", 2), "1": ("H100", 2), "2": ("L4", 1)}
    assert {tuple(each.gpus) for each in gpus.schedule(hosts.folder(project, "a"))} == {(0,), (1,)}
    assert len(list(hosts.folder(project, "a").glob("locks/GPU-*.lock"))) == 2

    project.check(*flags(), "test_app.py::test_chat[2]", GPUS="T4").assert_outcomes(passed=1)
    assert (project.verdicts, hosts.measured(project, "a")) == (["pass"], [])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-n2"], ["-d", "-k", "chat"]], ids=["n", "d"])
def test_xdist_can_spread_the_ordinary_tests_too(project, flags):
    # With -d, xdist refuses the path that `project.check()` gives as --basetemp.
    result = project.pytester.run(sys.executable, "-m", "pytest", "--llmperf", *two(project), *flags)
    result.assert_outcomes(passed=5 if flags == ["-n2"] else 4)
    assert hosts.measured(project, "b") == CHATS[2:]


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_controller_that_is_ended_leaves_no_process_and_no_file(project, ending):
    project.write("""
        import subprocess, time
        from pathlib import Path
        @pytest.fixture
        def server():
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            Path("pids.new").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
            yield
            Path("torn_down").touch()
        def test_chat(llmperf, server):
            os.rename("pids.new", "pids")
            time.sleep(600)
    """)
    command = [sys.executable, "-m", "pytest", "--llmperf-update", hosts.tx(project, "a")]
    there = hosts.folder(project, "a")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=heed_ctrl_c) as controller:
        wait_for((there / "pids").exists)
        controller.send_signal(ending)
    assert controller.returncode in (pytest.ExitCode.INTERRUPTED, -signal.SIGKILL)
    wait_for(lambda: not any(is_running(int(pid)) for pid in (there / "pids").read_text().split()))
    assert (there / "torn_down").exists()
    assert project.files() == {}


def refused(project, *flags):
    result = project.check(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    return result.stderr.str().strip().splitlines()[-1]


@pytest.mark.parametrize("in_git", [True, False])
def test_a_host_with_other_code_is_refused(project, in_git):
    if in_git:
        project.commit()
    flag = hosts.tx(project, "a")
    (project.path / "app.py").write_text("# Not copied yet.\n")
    project.write(f"{FOUR}    # Edited.\n")
    message = refused(project, flag)
    assert f"a: {hosts.folder(project, 'a')} differs from this checkout in " in message
    assert " app.py" in message
    assert "test_app.py" in message


def test_a_host_with_another_release_is_refused(project):
    flag = hosts.tx(project, "a")
    copy = shutil.copytree(Path(pytest_llmperf.__file__).parent, hosts.folder(project, "a") / "pytest_llmperf")
    (copy / "__init__.py").write_text("raise SystemExit('It must not be imported.')\n")
    assert "has another release of pytest-llmperf. Install the one that runs here" in refused(project, flag)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"popen//id=a//python={sys.executable} -S//env:PYTHONPATH={os.devnull}", "lacks pytest-llmperf. Install it"),
        ("popen//id=a//python=false", "a: No Python answered."),
        ("popen//id=a//chdir=missing", "a: There is no folder missing. Check the project out there"),
        ("shh=a", "A --tx names no host, or is misspelt."),
    ],
    ids=["no plugin", "no Python", "no checkout", "no host"],
)
def test_a_host_that_cannot_measure_is_a_usage_error(project, spec, message):
    assert message in refused(project, f"--tx={spec}")
    assert not (project.path / "missing").exists()


def test_measuring_in_process_takes_no_host(project):
    assert "Leave out --tx" in refused(project, "--tx=popen//id=a", "--llmperf-in-process")
