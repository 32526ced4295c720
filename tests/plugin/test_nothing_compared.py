"""A test and its baseline that no longer meet are never green, and an update hides no slowdown in that."""

import pytest

from support.project import ONE_TEST

RENAMED = ONE_TEST.replace("test_chat", "test_talk")
WITH_SIZES = """
    @pytest.mark.parametrize("size", {})
    def test_chat(llmperf, size):
        llmperf.measure(stream)
"""


def reasons(project):
    return [(entry["verdict"], entry["reason"]) for entry in project.entries]


@pytest.fixture
def recorded(project):
    project.write()
    project.update(processes=1)
    return project


@pytest.mark.parametrize("name", ["test_app", pytest.param("moved/test_app", marks=pytest.mark.slow)])
def test_a_renamed_or_moved_test_fails_and_names_its_baseline(recorded, name):
    (recorded.path / "test_app.py").unlink()
    recorded.write(RENAMED if name == "test_app" else ONE_TEST, name)

    recorded.check(FIRST=3).stdout.fnmatch_lines(
        ["*but test_app.py::test_chat has one and no longer exists*", "*1 failed*"]
    )
    assert reasons(recorded) == [("stale", "test_renamed")]
    recorded.update(FIRST=3, processes=1).assert_outcomes(failed=1)
    assert (reasons(recorded), len(recorded.baselines())) == ([("regressed", "slower")], 1)
    recorded.update(processes=1).stdout.fnmatch_lines(["*change    first token same (100 ms -> 100 ms)", "*1 passed*"])


def test_a_test_beside_one_that_is_only_left_out_is_new(recorded):
    recorded.write(ONE_TEST + RENAMED)
    recorded.check("test_app.py::test_talk").assert_outcomes(passed=1)


@pytest.mark.slow
def test_other_parameters_count_as_a_new_name_only_if_they_are_spelled_out(project):
    project.write(WITH_SIZES.format("['a']"))
    project.update(processes=1)
    project.write(WITH_SIZES.format("['b']"))
    project.check().assert_outcomes(failed=1)
    project.write(WITH_SIZES.format("os.environ['SIZES'].split()"))
    project.check(SIZES="b").assert_outcomes(passed=1)


def test_a_run_from_another_rootdir_fails_and_records_nothing(project):
    project.write(name="service/test_app")
    project.update("--rootdir=service", "service", processes=1)
    for run in (project.check, project.update):
        run().stdout.fnmatch_lines(["*This test's baseline is service/baselines/*Run pytest in service*", "*1 failed*"])
    assert (reasons(project), project.files()) == ([("invalid", "other_rootdir")], {})


@pytest.mark.slow
def test_and_so_does_one_from_the_folder_of_the_tests(project):
    project.write(name="tests/test_app")
    project.update(processes=1)
    project.check("--rootdir=tests", "tests").assert_outcomes(failed=1)
    assert reasons(project) == [("invalid", "other_rootdir")]


def test_a_dropped_name_fails_and_names_its_file(project):
    project.write("""
        def test_chat(llmperf):
            for name in os.environ["NAMES"].split():
                llmperf.measure(stream, name=name)
    """)
    project.update(NAMES="kept dropped", processes=1)
    project.check(NAMES="kept").stdout.fnmatch_lines(["dropped: invalid (not_measured)*delete baselines/*dropped*"])
    assert reasons(project) == [("pass", "within_tolerance"), ("invalid", "not_measured")]
    assert project.llmperf("report", "run.json", "--html=a.html").ret == 0


def test_a_gate_on_an_unknown_metric_is_invalid(project):
    project.write("def test_chat(llmperf): llmperf.measure(stream, tolerance={'prefill_tokens_per_second': '5%'})")
    project.update().assert_outcomes(failed=1)
    assert reasons(project) == [("invalid", "unknown_metric")]


def test_and_says_why_it_is_unknown(project):
    project.write("def test_chat(llmperf): llmperf.measure(lambda: iter('ab'), tolerance={'tokens_per_second': '5%'})")
    project.update().stdout.fnmatch_lines(["*names tokens_per_second, which is unknown: *one burst*"])


def test_and_so_is_a_flag_that_gates_what_no_measurement_has(project):
    project.write()
    result = project.check("--llmperf-tolerance=load_s=5%,peak_memory_bytes=9%")
    result.stdout.fnmatch_lines(["The tolerance gates load_s, which no measurement has.*"])
    assert (result.ret, project.llmperf("compare", "run.json", "run.json", "--tolerance=load_s=5%").ret) == (1, 2)


def test_an_update_does_not_record_a_pipeline_that_broke(recorded):
    before = recorded.files()
    recorded.write("def test_chat(llmperf): llmperf.measure(lambda: ('Sorry' for _ in stream(0.01, count=1)))")
    recorded.update(processes=1).assert_outcomes(failed=1)
    assert (reasons(recorded), recorded.files()) == ([("regressed", "output_lost")], before)
    assert recorded.llmperf("report", "run.json", "--html=a.html", "--markdown=a.md").ret == 0


def test_an_update_of_a_stale_test_hides_no_slowdown(recorded):
    before = recorded.files()
    recorded.write("def test_chat(llmperf): llmperf.measure(stream, new_tokens=16)")
    recorded.update(DECODE=3, processes=1).stdout.fnmatch_lines(["*(50.0 -> 16.7 tokens/s, 67% fewer)", "*1 failed*"])
    assert recorded.files() == before
    recorded.write("def test_chat(llmperf): llmperf.measure(lambda: stream(count=32), new_tokens=32)")
    recorded.update(processes=1).stdout.fnmatch_lines(
        ["*change    whole call 80% slower (400 ms -> 720 ms)", "*1 passed*"]
    )
