"""A guest in the user's environment."""

SUITE = """
    import sys
    @pytest.fixture(scope="session")
    def model(llmperf_models):
        raise AssertionError("a model was loaded")
    @pytest.mark.llmperf(model="no/such-model")
    def test_marker():
        raise AssertionError
    def test_fixture(llmperf):
        raise AssertionError
    def test_through_another_fixture(model):
        raise AssertionError
    def test_asks_late(request):
        request.getfixturevalue("llmperf")
    def test_ordinary():
        assert not {"torch", "numpy", "scipy", "msgspec", "psutil", "pynvml", "rich"} & sys.modules.keys()
"""


def test_nothing_is_loaded_printed_or_written(project):
    project.configure(injected=False)
    project.write(SUITE)
    result = project.pytest("-q", "--strict-markers", "-W", "error")
    result.assert_outcomes(skipped=4, passed=1)
    assert "llmperf" not in result.stdout.str() + result.stderr.str()
    assert not {".llmperf", "baselines"} & {path.name for path in project.path.iterdir()}


def test_the_marker_finds_tests_that_only_use_a_fixture(project):
    project.write(SUITE)
    project.pytest("-m", "llmperf").assert_outcomes(skipped=3, deselected=2)


def test_collecting_measures_nothing(project):
    project.write()
    result = project.pytest("--llmperf", "--llmperf-strict", "--collect-only")
    assert (result.ret, project.workers) == (0, 0)


def test_warnings_as_errors_and_no_cache_do_no_harm(project):
    project.write()
    project.check("-W", "error", "-p", "no:cacheprovider").assert_outcomes(passed=1)
