"""Workers: their reports reach the user, their deaths stay local, and none is left behind."""

from xml.etree import ElementTree

import pytest


def test_a_worker_that_dies_fails_one_test_with_the_cause(project):
    project.write("""
        import ctypes, resource, signal
        def test_before(llmperf):
            llmperf.measure(stream)
        def test_segfault(llmperf):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.write(2, b"the engine's last words\\n")
            ctypes.string_at(0)
        def test_killed_for_memory(llmperf):
            os.kill(os.getpid(), signal.SIGKILL)
        def test_refused_memory(llmperf):
            llmperf.measure(lambda: bytearray(2**60))
        def test_exit(llmperf):
            os._exit(7)
        def test_after(llmperf):
            llmperf.measure(stream)
    """)
    result = project.update("--junitxml=junit.xml")
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(
        [
            "*_ test_segfault _*",
            "The measuring process was killed by SIGSEGV: a segmentation fault*",
            '  File "*test_app.py", line * in test_segfault',
            "  the engine's last words",
        ]
    )
    result.stdout.fnmatch_lines(["*_ test_killed_for_memory _*", "*SIGKILL*ran out of memory*"], consecutive=True)
    result.stdout.fnmatch_lines_random(["E*MemoryError", "*exited with code 7*"])
    suite = ElementTree.parse(project.path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("6", "4", "0")
    assert len(project.baselines()) == 2


def test_a_worker_that_cannot_start_fails_its_tests(project):
    project.write()
    project.pytester.makeconftest("""
        def pytest_configure(config):
            if config.pluginmanager.has_plugin("llmperf-worker"):
                raise RuntimeError("the port is taken")
    """)
    result = project.check()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*the port is taken*"])


def test_an_id_that_differs_between_processes_is_explained(project):
    project.write("""
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_chat(llmperf, pid):
            llmperf.measure(stream)
    """)
    result = project.check()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["A fresh process did not collect this test*"])


def test_a_hanging_callable_times_out_by_name(project):
    project.write("""
        import signal, time
        def sleeps():
            time.sleep(120)
            yield 1
        def ignores_signals():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            time.sleep(120)
        def test_sleeps(llmperf):
            llmperf.measure(sleeps)
        def test_stuck(llmperf):
            llmperf.measure(ignores_signals)
        def test_after(llmperf):
            llmperf.measure(stream)
    """)
    result = project.check("--llmperf-timeout=1")
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(
        [
            ">       time.sleep(120)",
            "E*A trial of the callable sleeps timed out after 1 s*",
            "A trial timed out where it could not be interrupted*",
            "*in ignores_signals",
        ]
    )


def test_skips_xfails_warnings_output_and_properties_are_replayed(project):
    project.write("""
        import warnings
        class EngineWarning(UserWarning):
            pass
        def test_skip(llmperf):
            pytest.skip("not today")
        @pytest.mark.xfail(strict=True)
        def test_known_regression(llmperf):
            llmperf.measure(stream).assert_ttft(max_s=0.01)
        def test_warns(llmperf, record_property):
            warnings.warn(EngineWarning("slow path"))
            record_property("kernel", object)
            llmperf.measure(stream)
        def test_prints(llmperf):
            print("said in the worker")
            assert [1] == [2]
    """)
    result = project.update("-rs", "--junitxml=junit.xml")
    result.assert_outcomes(skipped=1, xfailed=1, passed=1, failed=1, warnings=1)
    result.stdout.fnmatch_lines(
        ["E*assert [[]1] == [[]2]", "said in the worker", "*EngineWarning: slow path", "SKIPPED*test_app.py:*not today"]
    )
    result.stdout.fnmatch_lines(["*= llmperf =*", "1 test skipped: not today", "*short test summary*"])
    assert len(ElementTree.parse(project.path / "junit.xml").findall(".//property[@name='kernel']")) == 1


def test_without_capture_the_workers_output_is_shown_and_its_report_is_not(project):
    project.write("""
        def test_chat(llmperf):
            print("said in the worker")
    """)
    output = project.check("-s").stdout.str()
    assert (output.count("said in the worker"), output.count("test session starts")) == (1, 1)


def test_a_test_can_hand_its_streams_to_a_program(project):
    project.write("""
        import subprocess, sys
        def test_chat(llmperf):
            subprocess.run([sys.executable, "-c", "print('hello')"], stdout=sys.stdout, stderr=sys.stderr, check=True)
            llmperf.measure(stream)
    """)
    project.update().assert_outcomes(passed=1)


def test_stopping_at_the_first_failure(project):
    project.write("""
        def test_first(llmperf):
            llmperf.measure(stream).assert_ttft(max_s=0.01)
        def test_second(llmperf):
            llmperf.measure(stream)
    """)
    result = project.check("-x")
    result.assert_outcomes(failed=1)
    assert (result.ret, project.verdicts) == (1, ["new"])


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "2"]], ids=["alone", "xdist"])
def test_rounds_start_after_the_ordinary_tests_and_keep_their_files(project, workers):
    project.write("""
        from pathlib import Path
        def test_measures(llmperf, tmp_path):
            assert len(list(Path("basetemp").rglob("done"))) >= 3
            llmperf.measure(stream)
        @pytest.mark.parametrize("number", range(3))
        def test_ordinary(tmp_path, number):
            (tmp_path / "done").touch()
            assert number
    """)
    result = project.update(*workers)
    result.assert_outcomes(passed=3, failed=1)
    assert (project.workers, len(project.baselines())) == (2, 1)


def test_xdist_with_nothing_but_measurements(project):
    project.write()
    project.configure(addopts="-p xdist -n 2")
    result = project.update(processes=1)
    result.assert_outcomes(passed=1)
    assert result.ret == 0


def test_a_worker_imports_only_the_files_that_it_runs(project):
    project.write()
    project.write("print(os.getpid(), file=open('imports', 'a'))", name="test_heavy")
    project.check().assert_outcomes(passed=1)
    assert len((project.path / "imports").read_text().split()) == 1


def test_a_baseline_holds_what_it_takes_to_rebuild_it(project):
    (project.path / "app.py").write_text("")
    project.write("""
        import app
        def test_chat(llmperf):
            llmperf.measure(stream, warmup=0)
    """)
    project.update(processes=1)
    (baseline,) = project.baselines().values()
    (process,) = baseline["processes"]
    assert (baseline["kind"], set(baseline["source"]["files"]) >= {"app.py", "test_app.py"}) == ("stream", True)
    assert [trial["start_us"] for trial in process["trials"]] == [400_000 * number for number in range(1, 11)]


def test_what_the_parent_reads_between_two_tests_is_no_input(project):
    (project.path / "notes.txt").write_text("")
    project.pytester.makeconftest("""
        import os, time, pytest

        def pytest_configure(config):
            global is_worker
            is_worker = config.pluginmanager.has_plugin("llmperf-worker")

        def pytest_runtest_logstart(nodeid):
            while is_worker and "second" in nodeid and not os.path.exists("read.log"):
                time.sleep(0.01)

        def pytest_runtest_logfinish():
            if not is_worker:
                time.sleep(0.2)
                open("notes.txt").close()
                open("read.log", "w").close()
    """)
    project.write("""
        @pytest.mark.parametrize("name", ["first", "second"])
        def test_chat(llmperf, name):
            llmperf.measure(stream)
    """)
    project.update(processes=1).assert_outcomes(passed=2)
    first, second = (set(each["source"]["files"]) for each in project.baselines().values())
    assert first == second == {"conftest.py", "test_app.py"}


@pytest.mark.slow
def test_a_group_that_xdist_adds_to_an_id_is_taken_off(project):
    project.configure(addopts="-p xdist.plugin")
    # As xdist does before 3.9.
    project.pytester.makeconftest("""
        def pytest_collection_modifyitems(config, items):
            for item in items if hasattr(config, "workerinput") else ():
                item._nodeid = item.nodeid.partition("@")[0] + "@gpu"
    """)
    project.write("@pytest.mark.xdist_group('gpu')\ndef test_chat(llmperf): llmperf.measure(stream)")
    project.check("-n1", "--dist=loadgroup").assert_outcomes(passed=1)


def test_a_plugin_that_was_given_as_an_object_is_explained(project):
    project.write("def test_chat(llmperf, own): llmperf.measure(stream)")
    script = project.pytester.makepyfile(
        start="import pytest\nclass Own:\n  @pytest.fixture\n  def own(self): ...\npytest.main(['--llmperf'], [Own()])"
    )
    project.pytester.runpython(script).stdout.fnmatch_lines(["*no object in pytest.main(plugins=...) can reach*"])
