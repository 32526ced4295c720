"""`--llmperf-shard`, as the jobs of a matrix use it."""

import shutil

import pytest

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.settings import parse_shard

FIXTURE = """
    @pytest.fixture(scope="session")
    def loaded(llmperf_models):
        pass
"""
THREE_MODELS = """
    @pytest.mark.parametrize("number", range(2))
    @pytest.mark.parametrize("model", [pytest.param(name, marks=pytest.mark.llmperf(model=name)) for name in "ab"])
    def test_marker(llmperf, model, number):
        llmperf.measure(stream)
    def test_one(llmperf, loaded):
        llmperf.measure(stream, name="first")
        llmperf.measure(stream, name="second")
    def test_ordinary():
        pass
"""
SAME_FIXTURE = """
    def test_two(llmperf, loaded):
        llmperf.measure(stream)
"""


@pytest.fixture
def suite(project):
    project.write(FIXTURE, name="conftest")
    project.write(THREE_MODELS)
    project.write(SAME_FIXTURE, name="test_more")
    return project


def collected(project, shard, *args):
    lines = project.pytest("--llmperf", f"--llmperf-shard={shard}", "--collect-only", "-q", *args).outlines
    return {line.partition("::")[2] for line in lines if "::" in line}


def test_a_shard_holds_whole_models_whatever_the_order_and_the_selection(suite):
    assert [collected(suite, f"{number}/3", "-m", "llmperf") for number in (1, 2, 3)] == [
        {"test_marker[a-0]", "test_marker[a-1]"},
        {"test_marker[b-0]", "test_marker[b-1]"},
        {"test_one", "test_two"},
    ]
    assert collected(suite, "3/3", "-p", "randomly", "-k", "not marker") == {"test_one", "test_two", "test_ordinary"}


@pytest.mark.slow
def test_the_baselines_of_shards_merge_by_copying(suite, tmp_path):
    for number in (1, 2):
        assert suite.update(f"--llmperf-shard={number}/2", f"--llmperf-baselines={tmp_path}/{number}").ret == 0
        shutil.copytree(tmp_path / str(number), suite.path / "baselines", dirs_exist_ok=True)
    assert suite.check("--llmperf-strict").ret == 0
    assert suite.verdicts == ["pass"] * 7
    assert all("changed" in entry for entry in suite.entries), "a package list was lost"


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "1"]], ids=["alone", "xdist"])
def test_an_empty_shard_is_green_unless_all_are_empty(project, workers):
    project.write()
    assert project.check("--llmperf-strict", "--llmperf-shard=2/2", *workers).ret == 0
    assert project.entries == []
    assert project.check("--llmperf-strict", "--llmperf-shard=2/2", "-k", "misspelt", *workers).ret == 1


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "1/0", "-1/2", "1/1001", "a/b", "1/" + "9" * 5000], ids=range(8))
def test_a_bad_shard_is_refused(text):
    with pytest.raises(InputError, match="Give I/N, such as 2/4"):
        parse_shard(text)
