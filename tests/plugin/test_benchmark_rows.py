import json
import sys

import pytest

SUITE = """
    @pytest.mark.parametrize("count", [8])
    def test_chat(llmperf, count):
        llmperf.measure(lambda: stream(count=count), trials=4)
"""
NATIVE = """
    def test_native(benchmark):
        benchmark.pedantic(int, rounds=2)
"""


@pytest.fixture(autouse=True)
def _with_pytest_benchmark(project):
    project.configure(addopts="-p benchmark")
    # Its own description of the CPU takes seconds.
    project.pytester.makeconftest("def pytest_benchmark_generate_machine_info():\n    return {'cpu': {}}")


def saved(project):
    return {row["name"]: row for row in json.loads((project.path / "rows.json").read_text())["benchmarks"]}


def test_its_command_compares_two_saved_runs(project):
    project.write(SUITE)
    project.check("--benchmark-save=old")
    result = project.check("--benchmark-save=new", "--benchmark-compare", DECODE=2)
    result.stdout.fnmatch_lines(["test_chat[[]8] (time per token) (NOW) *40.0000 (2.00)*"])
    table = project.pytester.run(
        sys.executable, "-m", "pytest_benchmark", "compare", "0001", "0002", "--columns=median"
    )
    table.stdout.fnmatch_lines(
        [
            "test_chat[[]8] (first token) (0001_old) *100.0000*",
            "test_chat[[]8] (time per token) (0001_old) *20.0000*",
            "test_chat[[]8] (time per token) (0002_new) *40.0000*",
        ]
    )


def test_under_xdist_rows_keep_their_parameters(project):
    project.write(SUITE)
    project.check("-p", "xdist", "-n", "1", "--benchmark-json=rows.json", "--benchmark-group-by=param:count")
    row = saved(project)["test_chat[8] (first token)"]
    assert (row["param"], row["params"], row["stats"]["data"]) == ("8", {"count": 8}, [0.1] * 4)
    assert row["fullname"] == "test_app.py::test_chat[8] (first token)"


def test_rows_stand_beside_native_ones(project):
    project.write(SUITE + NATIVE)
    project.check("--benchmark-json=rows.json").assert_outcomes(passed=2)
    assert list(saved(project)) == ["test_native", "test_chat[8] (first token)", "test_chat[8] (time per token)"]


def test_without_its_options_there_are_no_rows(project):
    project.write(SUITE)
    assert "(first token)" not in project.check().stdout.str()


def test_a_release_that_breaks_the_rows_gives_a_warning(project):
    project.write(SUITE + NATIVE + "    import pytest_benchmark.stats\n    del pytest_benchmark.stats.Metadata")
    result = project.check("--benchmark-json=rows.json", "-W", "error")
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["*The llmperf rows are missing from pytest-benchmark's output*"])
    assert list(saved(project)) == ["test_native"]


def test_a_plain_call_has_no_first_token(project):
    project.write("def test_embed(llmperf): llmperf.measure(lambda: sleep(0.25) or [1.0], trials=3)")
    project.check("--benchmark-json=rows.json")
    assert {name: row["stats"]["median"] for name, row in saved(project).items()} == {"test_embed (call)": 0.25}
