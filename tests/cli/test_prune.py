import pytest

from support.project import ONE_TEST

SUITE = """
    @pytest.mark.parametrize("size", {sizes})
    def test_sizes(llmperf, size):
        llmperf.measure(stream, name="named")
    @pytest.mark.skipif("SKIP" in os.environ, reason="")
    def test_skipped(llmperf):
        llmperf.measure(stream)
    @pytest.mark.parametrize("gpu", [] if "SKIP" in os.environ else ["a"])
    def test_for_each_gpu(llmperf, gpu):
        llmperf.measure(stream)
"""
SKIPS_ITSELF = f"""
    if "SKIP" in os.environ:
        pytest.skip(allow_module_level=True)
{ONE_TEST}"""


@pytest.fixture
def recorded(project):
    project.write(SUITE.format(sizes=[1, 2]))
    project.write(SKIPS_ITSELF, name="test_engine")
    project.write(name="test_removed")
    project.update(processes=1).assert_outcomes(passed=6)
    return project


def test_no_live_entry_is_lost(recorded):
    recorded.update("-k", "sizes and 1", processes=1)
    recorded.configure(addopts="-k nothing --ignore=test_removed.py")
    before = recorded.files()
    recorded.llmperf("prune", SKIP=1).stdout.fnmatch_lines(["Nothing to prune."])
    assert recorded.files() == before


def test_a_baseline_whose_file_cannot_be_looked_for_stays(recorded):
    (path,) = (path for path, baseline in recorded.baselines().items() if baseline["id"].startswith("test_removed"))
    path.write_text(path.read_text().replace("test_removed.py::", f"{'x' * 5000}.py::"))
    recorded.llmperf("prune").stdout.fnmatch_lines(["Nothing to prune."])
    assert path.exists()


def test_only_this_machines_dead_entries_go(recorded):
    recorded.update("--llmperf-machine=other", "test_removed.py", processes=1)
    (recorded.path / "test_removed.py").unlink()
    recorded.write(SUITE.format(sizes=[1]))
    unused = recorded.path / "baselines/_environments/0123456789ab.json"
    unused.write_text('{"format": 1, "packages": {}}')
    before, held = recorded.files(), recorded.baselines()

    recorded.llmperf("prune", "--dry-run").stdout.fnmatch_lines(["would delete *test_sizes[[]2]"])
    assert recorded.files() == before
    assert recorded.llmperf("prune").ret == 0

    gone = before.keys() - recorded.files().keys()
    assert unused in gone
    assert {held[path]["id"] for path in gone - {unused}} == {
        "test_app.py::test_sizes[2]",
        "test_removed.py::test_chat",
    }
    assert "other" not in {path.parent.name for path in gone}


def test_a_collection_error_stops_it(recorded):
    (recorded.path / "test_removed.py").unlink()
    recorded.write("import not_installed", name="test_engine")
    before = recorded.files()
    result = recorded.llmperf("prune")
    assert (result.ret, recorded.files()) == (2, before)
    result.stderr.fnmatch_lines(["*test_engine.py failed to collect*"])


def test_what_a_variable_would_collect_stays(project):
    source = """
        @pytest.mark.parametrize("size", os.environ.get("SIZES", "1").split())
        def test_sizes(llmperf, size):
            llmperf.measure(stream)
        if "SIZES" in os.environ:
            def test_large(llmperf):
                llmperf.measure(stream)
    """
    project.write(source)
    project.update(processes=1, SIZES="1 2").assert_outcomes(passed=3)
    project.write(source + "    # Edited since.")
    project.llmperf("prune").stdout.fnmatch_lines(["Nothing to prune."])


@pytest.mark.slow
def test_the_baselines_of_another_rootdir_stay(project):
    for name in ("one", "two"):
        project.write(name=f"{name}/test_{name}")
        project.update(f"--rootdir={name}", "--llmperf-baselines=baselines", name, processes=1).assert_outcomes(
            passed=1
        )
    pruned = project.llmperf("prune", "--", "--rootdir=one", "--llmperf-baselines=baselines", "one")
    pruned.stdout.fnmatch_lines(["Nothing to prune."])
