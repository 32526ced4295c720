import pytest

TWO_TESTS = """
    def test_slow(llmperf):
        llmperf.measure(stream)
    def test_loose(llmperf):
        llmperf.measure(stream, tolerance="900%")
"""


@pytest.fixture
def regressed(project):
    project.write(TWO_TESTS)
    project.update()
    project.check(FIRST=2).assert_outcomes(failed=1, passed=1)
    return project


def test_what_regressed_is_topped_up_to_five_processes_and_keeps_its_reason(regressed):
    measured = next(each for each in regressed.entries if each["verdict"] == "regressed")["measurement"]["processes"]

    result = regressed.llmperf("accept", "--reason", "Safer attention", FIRST=2)

    assert (result.ret, regressed.workers) == (0, 5 - len(measured))
    result.stdout.fnmatch_lines(
        ["recorded baselines/*test_slow*", "  change    first token 100% slower (100 ms -> 200 ms)", "Commit the *"]
    )
    loose, slow = regressed.baselines().values()
    assert (slow["accepted"], len(slow["processes"]), slow["processes"][0]) == ("Safer attention", 5, measured[0])
    assert (loose["summary"]["ttft_s"], "accepted" in loose) == (0.1, False)
    regressed.check(FIRST=2).assert_outcomes(passed=2)


def test_an_id_is_found_in_an_earlier_run(regressed):
    regressed.check("-k", "slow", FIRST=2)
    assert regressed.llmperf("accept", "test_app.py::test_loose", "--reason=why", "--processes=1").ret == 0
    assert [each["summary"]["ttft_s"] for each in regressed.baselines().values()] == [0.2, 0.1]


def test_nothing_is_written_unless_all_is_well(regressed):
    before = regressed.files()
    for arguments, message in [
        ([], "*--reason*"),
        (["--reason=..."], "*must say why*"),
        (["test_app.py::test_slo", "--reason=why"], "*No recent run measured test_app.py::test_slo.*"),
    ]:
        result = regressed.llmperf("accept", *arguments)
        assert result.ret == 2
        result.stderr.fnmatch_lines([message])

    (regressed.path / "bumped.dist-info").mkdir()
    (regressed.path / "bumped.dist-info/METADATA").write_text("Name: bumped\nVersion: 1\n")
    result = regressed.llmperf("accept", "--reason=why", FIRST=2)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*test_slow was not accepted*", "*packages or the hardware have changed*"])
    assert regressed.files() == before


def test_before_any_run(project):
    result = project.llmperf("accept", "--reason=why")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*no run to accept*"])


def test_the_ini_settings_hold(project):
    project.configure("llmperf_budget = 0", "llmperf_processes = 4")
    project.write()
    project.check()
    assert project.llmperf("accept", "test_app.py", "--reason=why").ret == 0
    (baseline,) = project.baselines().values()
    assert [len(process["trials"]) for process in baseline["processes"]] == [3] * 4


@pytest.mark.slow
def test_a_file_means_its_tests_that_did_not_pass_whichever_ran_last(regressed):
    regressed.check("-k", "loose", FIRST=2)
    assert regressed.llmperf("accept", "test_app.py", "--reason=why", "--processes=1").ret == 0
    assert [each["summary"]["ttft_s"] for each in regressed.baselines().values()] == [0.1, 0.2]


@pytest.mark.slow
def test_processes_of_other_code_or_other_times_are_not_mixed_in(regressed):
    before = regressed.files()
    regressed.llmperf("accept", "--reason=why").stdout.fnmatch_lines(["*no longer takes the time that it took*"])
    regressed.write(TWO_TESTS + "    # Reverted.")
    result = regressed.llmperf("accept", "--reason=why", FIRST=2)
    result.stdout.fnmatch_lines(["*test_app.py changed since that run*"])
    assert (result.ret, regressed.files()) == (1, before)
