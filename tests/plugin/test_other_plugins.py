"""Beside the plugins that a suite is likely to have."""

import json
import re

import pytest


def test_coverage_reports_the_ordinary_tests_and_traces_no_measurement(project):
    project.configure(addopts="-p pytest_cov --cov=app --cov-report=json --cov-fail-under=70")
    project.write("def used():\n    return 1\ndef measured():\n    return stream()\n", name="app")
    project.write("""
        import sys, app
        def test_ordinary():
            assert app.used()
        def test_chat(llmperf):
            import coverage
            assert sys.gettrace() is None and coverage.Coverage.current() is None
            llmperf.measure(app.measured)
    """)
    # With this patch, coverage follows every Python process that the parent starts.
    (project.path / ".coveragerc").write_text("[run]\npatch = subprocess\n")
    result = project.check()
    result.assert_outcomes(passed=2, warnings=0)
    assert result.ret == 0
    assert json.loads((project.path / "coverage.json").read_text())["files"]["app.py"]["missing_lines"] == [6]


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_a_time_out_fails_its_own_test_and_the_rest_go_on(project, method):
    project.configure(addopts=f"-p timeout --timeout-method={method}")
    project.write("""
        import time
        @pytest.mark.timeout(0.5)
        def test_hangs(llmperf):
            llmperf.measure(lambda: time.sleep(120))
        def test_after(llmperf):
            llmperf.measure(stream)
    """)
    result = project.check()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*_ test_hangs _*", "*Timeout*"])


def test_every_process_gets_the_random_seed_that_was_shown(project):
    project.configure(addopts="-p randomly")
    project.write("""
        import random
        @pytest.mark.parametrize("number", range(3))
        def test_chat(llmperf, pytestconfig, number):
            print(pytestconfig.getoption("randomly_seed"), file=open("seeds", "a"))
            llmperf.measure(stream, prompt_tokens=random.randrange(1, 10**6))
    """)
    result = project.update()
    result.assert_outcomes(passed=3)
    assert set((project.path / "seeds").read_text().split()) == set(re.findall(r"seed=(\d+)", result.stdout.str()))


@pytest.mark.parametrize("flags", [[], ["--llmperf-in-process"]], ids=["workers", "in_process"])
def test_a_rerun_measures_anew_and_does_not_rescue_a_regression(project, flags):
    project.configure(addopts="-p rerunfailures --reruns=1")
    project.write("""
        attempts = []
        def test_flaky(llmperf):
            llmperf.measure(stream)
            attempts.append(1)
            assert len(attempts) > 1
    """)
    assert project.update(*flags).parseoutcomes() == {"passed": 1, "rerun": 1}
    assert [len(each["processes"]) for each in project.baselines().values()] == [1 if flags else 2]

    project.write()
    project.update()
    assert project.check(*flags, DECODE=2).parseoutcomes() == {"failed": 1, "rerun": 1}
    assert project.verdicts == ["regressed"]


def test_an_async_test_measures_an_async_pipeline(project):
    project.configure("asyncio_mode = auto", addopts="-p pytest_asyncio.plugin")
    project.write("""
        import asyncio
        @pytest.fixture
        async def greeting():
            return "hello"
        async def tokens():
            for token in stream():
                await asyncio.sleep(0)
                yield token
        async def test_chat(llmperf, greeting):
            llmperf.measure(tokens).assert_ttft(max_s=1)
            await asyncio.sleep(0)
        def test_in_a_plain_test(llmperf):
            llmperf.measure(tokens)
    """)
    project.update().assert_outcomes(passed=2, warnings=0)
    project.check(DECODE=2).assert_outcomes(failed=2)
    assert project.verdicts == ["regressed"] * 2


@pytest.mark.slow
def test_all_of_them_together_and_without_the_cache(project):
    plugins = [
        "no:cacheprovider",
        "pytest_cov",
        "timeout",
        "randomly",
        "rerunfailures",
        "pytest_asyncio.plugin",
        "xdist",
    ]
    project.configure(addopts=" ".join(f"-p {p}" for p in plugins))
    project.write()
    flags = ["--cov=.", "--timeout=120", "--reruns=1", "-n", "1"]
    assert project.update(*flags).ret == 0
    assert (project.check(*flags).ret, project.verdicts) == (0, ["pass"])
    assert not (project.path / ".pytest_cache").exists()
