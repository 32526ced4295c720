"""What `--llmperf-update` writes, and what it leaves alone."""

import subprocess
import sys

from support import paced_backend


def test_updating_twice_gives_no_diff(project):
    project.write()
    project.update()
    before = project.files()
    project.update(DECODE=1.01).assert_outcomes(passed=1)
    assert project.update(HOST=3).ret == 0
    assert project.verdicts == ["inconclusive"]
    assert project.files() == before


def test_a_change_too_small_to_show_has_no_minus_sign(project):
    project.write()
    project.update()
    project.check(FIRST=0.9999).stdout.fnmatch_lines(["pass *100 ms (same) *"])


def test_ten_tests_of_one_model_cost_five_loads(project):
    paced_backend.install(project)
    project.write("""
        from support import paced_backend
        load = paced_backend.load
        paced_backend.load = lambda spec: print(file=open("loads.log", "a")) or load(spec)

        @pytest.mark.llmperf(model="m", backend="paced", trials=1)
        @pytest.mark.parametrize("number", range(10))
        def test_chat(llmperf, number):
            llmperf.measure()
    """)
    result = project.update(processes=None)
    assert (project.path / "loads.log").read_text() == 5 * "\n"
    assert result.stdout.str().count("llmperf: loading m") == 1
    assert [len(each["processes"]) for each in project.baselines().values()] == [5] * 10


def test_a_regression_is_not_recorded(project):
    project.write()
    project.update()
    before = project.files()
    result = project.update(DECODE=2)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*llmperf accept test_app.py::test_chat*"])
    assert project.files() == before


def test_an_improvement_is_recorded_and_shown_old_and_new(project):
    project.write()
    project.update()
    result = project.update(FIRST=0.5)
    result.stdout.fnmatch_lines(
        [
            "recorded baselines/*/test_app-test_chat-*.json",
            "  change    first token 100% faster (100 ms -> 50.0 ms, 50% less time)",
        ]
    )
    assert [each["summary"]["ttft_s"] for each in project.baselines().values()] == [0.05]


def test_nothing_is_recorded_for_a_test_that_fails_otherwise(project):
    project.write("""
        @pytest.fixture
        def breaks_afterwards():
            yield
            raise RuntimeError
        def test_body(llmperf):
            llmperf.measure(stream)
            assert False
        def test_teardown(llmperf, breaks_afterwards):
            llmperf.measure(stream)
        def test_skips(llmperf):
            llmperf.measure(stream)
            pytest.skip()
        def test_fails_later(llmperf):
            llmperf.measure(stream)
            assert len(open("processes.log").readlines()) == 1
        def test_good(llmperf):
            llmperf.measure(stream)
    """)
    result = project.update()
    result.assert_outcomes(failed=2, errors=1, passed=2, skipped=1)
    result.stdout.fnmatch_lines(["*Not recorded, because the test did not pass."])
    assert [each["id"] for each in project.baselines().values()] == ["test_app.py::test_good"]


def test_work_that_differs_between_processes_is_invalid(project):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream, prompt_tokens=os.getpid())
    """)
    project.update().assert_outcomes(failed=1)
    assert (project.entries[0]["reason"], project.files()) == ("unstable_workload", {})


def test_two_updates_at_once_lose_nothing(project):
    project.write("""
        @pytest.mark.parametrize("case", range(6))
        def test_chat(llmperf, case):
            llmperf.measure(stream)
    """)
    command = [sys.executable, "-m", "pytest", "--llmperf-update", "--llmperf-processes=1", "-q", "-k"]
    updates = [subprocess.Popen([*command, which], cwd=project.path) for which in ("not 0", "not 5")]
    assert [update.wait() for update in updates] == [0, 0]
    assert len(project.baselines()) == 6
    project.check("--llmperf-strict").assert_outcomes(passed=6)


def test_two_branches_that_each_add_a_test_merge_cleanly(project):
    def git(*args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *args], cwd=project.path, text=True)

    git("init", "-b", "main")
    git("commit", "--allow-empty", "-m", "start")
    for branch in ("one", "two"):
        git("switch", "-c", branch, "main")
        project.write(name=f"test_{branch}")
        project.update(processes=1)
        git("add", "baselines", f"test_{branch}.py")
        git("commit", "-m", branch)
    git("merge", "one", "-m", "both")

    project.check("--llmperf-strict").assert_outcomes(passed=2)
    assert ".llmperf" not in git("status", "--short")


def test_a_folder_that_cannot_be_written_fails_the_run(project):
    project.write()
    (project.path / "in-the-way").write_text("a file")
    result = project.update("--llmperf-baselines=in-the-way", processes=1)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["*in-the-way/*cannot be written*", "*because its file could not be written.", "*1 error*"]
    )
    assert project.verdicts == ["new"]
