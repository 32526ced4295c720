"""`llmperf accept`, `ab` and `bisect` with `--tx`. A sample test fails wherever it runs but on a host."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from support import hosts, wheels
from support.processes import heed_ctrl_c, is_running, wait_for

pytestmark = pytest.mark.slow
APP = """
    import app, signal
    @pytest.mark.parametrize("n", range(2))
    def test_chat(llmperf, n):
        assert os.environ["HOST_NAME"]
        if os.environ.get("DIES"):
            os.kill(os.getppid(), signal.SIGKILL)
        llmperf.measure(lambda: stream(gap_s=app.GAPS_S[n]))
"""
BOTH = [["ab", "--old=cmd:env"], ["bisect", "--among=cmd:env", "--among=cmd:env"]]
FIRST, SECOND = "test_app.py::test_chat[0]", "test_app.py::test_chat[1]"


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv("LLMPERF_LOCK_DIR", "locks")  # Each host has its own.
    hosts.use(project)
    project.write(APP)
    (project.path / "app.py").write_text("GAPS_S = 0.02, 0.02\n")
    project.commit()
    return project


def slow_down(project):
    (project.path / "app.py").write_text("GAPS_S = 0.02, 0.030\n")
    return project.commit()


def other_hardware(project, name):
    (python := hosts.folder(project, name).parent / "python").parent.mkdir(parents=True, exist_ok=True)
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -m support.with_gpus "$@"\n')
    python.chmod(0o755)
    return hosts.tx(project, name, GPUS="L4", PYTEST_PLUGINS="support.gpus") + f"//python={python}"


def as_printed(project, command, **variables):
    program = f"{shlex.quote(sys.executable)} -m pytest_llmperf"
    environment = os.environ | variables
    return subprocess.run(
        f"{program} {command}", shell=True, cwd=project.path, env=environment, capture_output=True, text=True
    )


def test_the_printed_accept_tops_up_on_the_host_and_shows_no_secret(project):
    project.update(hosts.tx(project, "a"), SECOND)
    slow_down(project)
    flag = hosts.tx(project, "a", HF_TOKEN="s3cr3t-v4lue")
    red = project.check(flag, SECOND, "--llmperf-processes=1", "--llmperf-confirm=never", MINE="s3cr3t-v4lue")
    before, ran = project.files(), len(hosts.measured(project, "a"))
    assert "s3cr3t" not in red.stdout.str()

    here = project.llmperf("accept", "--reason=meant")
    assert (here.ret, project.files(), project.workers) == (2, before, 0)
    here.stderr.fnmatch_lines(["*measured on other hosts*-- --tx SPEC"])

    command = re.search("you meant: llmperf (.*)", red.stdout.str())[1]
    assert '"$MINE"' in command
    accepted = as_printed(project, command.replace('"..."', "meant --processes=3"), MINE="s3cr3t-v4lue")

    assert accepted.returncode == 0, accepted
    (baseline,) = project.baselines().values()
    assert (baseline["accepted"], len(baseline["processes"]), len(hosts.measured(project, "a"))) == ("meant", 3, 3)
    assert ran < 3


def test_accept_takes_only_a_host_with_the_hardware_of_the_run(project):
    project.check(other_hardware(project, "b"), FIRST)

    refused = project.llmperf("accept", FIRST, "--reason=new", "--", hosts.tx(project, "a"))
    assert (refused.ret, project.files()) == (2, {})
    refused.stderr.fnmatch_lines(["*no host has the hardware that measured it (L4). Give the --tx of that run*"])

    both = shlex.join([hosts.tx(project, "a"), other_hardware(project, "b")])
    assert project.llmperf("accept", FIRST, "--reason=new", "--processes=4", PYTEST_ADDOPTS=both).ret == 0
    assert [(each["machine"]["gpu"], len(each["processes"])) for each in project.baselines().values()] == [("L4", 4)]
    assert hosts.measured(project, "a") == []


def test_ab_deals_the_tests_and_runs_both_sides_of_each_on_one_host(project):
    flags = hosts.tx(project, "a"), hosts.tx(project, "b", HOST=3, DECODE=1.5)

    result = project.llmperf("ab", "--old=cmd:env DECODE=1", "--json=run.json", "--", *flags)

    assert (result.ret, project.verdicts) == (1, ["pass", "regressed"])
    assert project.entries[1]["metrics"]["tokens_per_second"]["change"] == pytest.approx(0.5, abs=0.01)
    assert [set(hosts.measured(project, name)) for name in "ab"] == [{"test_chat[0]"}, {"test_chat[1]"}]


def test_ab_of_two_commits_runs_the_tests_that_the_working_tree_lacks(project):
    slow_down(project)
    project.write("")
    project.commit()
    flags = hosts.tx(project, "a"), hosts.tx(project, "b")

    result = project.llmperf("ab", "--old=git:HEAD~2", "--new=git:HEAD~1", "--json=run.json", *flags)

    assert (result.ret, project.verdicts) == (1, ["pass", "regressed"])


def test_ab_against_the_baselines_with_hosts_from_addopts(project):
    flag = hosts.tx(project, "a")
    hosts.use(project, flag)
    project.commit()
    hosts.copy(project, "a")
    project.update()
    project.commit()
    slow_down(project)
    hosts.copy(project, "a")

    result = project.llmperf("ab", "--old=baseline", "--json=run.json")

    assert (result.ret, project.verdicts) == (1, ["pass", "regressed"])
    assert all(each["paired"] for each in project.entries)


@pytest.mark.parametrize("command", BOTH)
def test_a_lost_host_is_named(project, command):
    result = project.llmperf(*command, hosts.tx(project, "a", DIES=1))
    assert result.ret == 2
    assert "The connection to a was lost" in result.stderr.str()


def test_among_searches_on_one_host_under_its_lock(project, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # With it, no lock of a CPU is taken.
    among = [f"--among=cmd:env DECODE={factor}" for factor in (1, 1.0, 2)]

    result = project.llmperf("bisect", *among, FIRST, "--json=run.json", hosts.tx(project, "a"), hosts.tx(project, "b"))

    assert result.ret == 0
    (culprit,) = json.loads((project.path / "run.json").read_text())["culprits"]
    assert (culprit["last_good"], culprit["first_bad"]) == ("DECODE=1.0", "DECODE=2")
    result.stdout.fnmatch_lines(["*DECODE=2*"])
    result.stderr.fnmatch_lines(["llmperf: a: trying DECODE=1.0", "llmperf: a: DECODE=1.0: fast"])
    places = project.path, hosts.folder(project, "a"), hosts.folder(project, "b")
    assert [(each / "locks").exists() for each in places] == [False, True, False]


def test_a_search_goes_to_the_host_with_the_baseline(project):
    project.update(other_hardware(project, "b"), FIRST)

    result = project.llmperf("bisect", FIRST, hosts.tx(project, "a"), other_hardware(project, "b"))

    assert result.ret == 0
    result.stderr.fnmatch_lines(["llmperf: b: searching there"])


def test_the_printed_bisect_finds_a_bump_that_only_the_host_has(shop, monkeypatch):
    monkeypatch.setattr(wheels, "_PLUGIN_AND_ITS_NEEDS", {*wheels._PLUGIN_AND_ITS_NEEDS, "pytest-xdist", "execnet"})
    shop.python, theirs = shop.make_venv("here"), shop.make_venv("there")
    shop.history("toy-engine", 0, 0, 1, 1)
    shop.install("toy-engine==1", python=theirs)
    shop.environment["HF_TOKEN"] = "s3cr3t-v4lue"
    flag = f"{hosts.tx(shop, 'a', HF_TOKEN='s3cr3t-v4lue')}//python={theirs}"
    shop.record(flag)
    shop.install("toy-engine==4", python=theirs)
    red = shop.run(shop.python, "-B", "-m", "pytest", "--llmperf", flag)

    command = re.search(r"next +llmperf bisect (.*)", red.stdout)[1]
    assert 'HF_TOKEN="$HF_TOKEN"//python' in command

    culprits, output = shop.culprits(*shlex.split(command.replace("$HF_TOKEN", "s3cr3t-v4lue")))

    assert culprits == [("toy-engine", "2", "3")]
    assert "Culprit: toy-engine, last good 2, first bad 3" in output
    assert not (hosts.folder(shop, "a") / "baselines").exists()
    assert shop.llmperf("ab", "--old=toy-engine==2", "--new=toy-engine==3", flag).returncode == 1


def test_git_bisect_run_with_a_copy_at_each_step(project):
    good = project.git("rev-parse", "HEAD")
    commits = [project.commit(), slow_down(project), project.commit()]
    step = shlex.join([sys.executable, "-m", "pytest_llmperf", "bisect", "--git-step", SECOND, hosts.tx(project, "a")])
    there = shlex.quote(str(hosts.folder(project, "a")))
    project.git("bisect", "start", "HEAD", good)

    output = project.git("bisect", "run", "sh", "-c", f"cp -af . {there} || exit 128; {step}")

    assert f"{commits[1]} is the first bad commit" in output
    assert "This commit: good" in output
    assert f"pairs against git:{good[:8]};" in output


def test_a_git_step_needs_the_host_at_this_commit(project):
    good = project.git("rev-parse", "HEAD")
    flag = hosts.tx(project, "a")

    def step():
        return project.llmperf("bisect", "--git-step", f"--good=git:{good}", SECOND, flag)

    for move, cause in ((project.commit, "is at another commit"), (lambda: slow_down(project), "differs * app.py")):
        move()
        refused = step()
        assert refused.ret == 128
        refused.stderr.fnmatch_lines([f"llmperf: a: *{cause}*Copy the project there at each step*"])

    (project.path / "conftest.py").write_text("raise ImportError\n")
    assert step().ret == 125


@pytest.mark.parametrize("command", BOTH)
def test_ctrl_c_leaves_nothing_running_on_the_host(project, command):
    project.write("def test_chat(llmperf):\n    __import__('time').sleep(600)")
    words = [sys.executable, "-m", "pytest_llmperf", *command, hosts.tx(project, "a")]
    with subprocess.Popen(words, preexec_fn=heed_ctrl_c) as controller:
        wait_for(lambda: hosts.measured(project, "a"))
        started = psutil.Process(controller.pid).children(recursive=True)
        controller.send_signal(signal.SIGINT)
    assert (controller.returncode, len(started) > 1) == (130, True)
    wait_for(lambda: not any(is_running(each.pid) for each in started))
