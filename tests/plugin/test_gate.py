"""The main job: record, pass, and go red."""

import json
from xml.etree import ElementTree

import pytest


def test_an_update_takes_five_fresh_processes_and_a_green_check_one(project):
    project.write()
    project.update(processes=None).assert_outcomes(passed=1)
    (baseline,) = project.baselines().values()
    assert (project.workers, len(baseline["processes"])) == (5, 5)
    assert baseline["summary"]["ttft_s"] == 0.1
    assert baseline["summary"]["tokens_per_second"] == 50

    result = project.check()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["pass *100 ms (same)*50.0 tokens/s (same)*test_app.py::test_chat"])
    assert (project.verdicts, project.workers) == (["pass"], 1)


def test_a_bad_bump_fails_its_test_and_names_the_package(project):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream)
        def test_other():
            pass
    """)
    install(project, "engine", "1.0")
    project.update()
    install(project, "engine", "1.1")

    result = project.check("--junitxml=junit.xml", "-v", FIRST=2)

    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*_ test_chat _*",
            "regressed: first token 100% slower (100 ms -> 200 ms)",
            "  changed   engine 1.0 -> 1.1",
            "  judged    ttft_s: confidence interval *% slower to *% slower, tolerance 5%",
            "  machine   *speed test same",
            "  next      llmperf bisect test_app.py::test_chat",
            '*llmperf accept --reason "..."',
        ]
    )
    (entry,) = project.entries
    assert (entry["name"], entry["verdict"], entry["reason"]) == (None, "regressed", "slower")
    assert entry["metrics"]["ttft_s"].items() >= {"value": 0.2, "baseline": 0.1, "verdict": "regressed"}.items()
    (failure,) = ElementTree.parse(project.path / "junit.xml").findall(".//testcase[@name='test_chat']/failure")
    assert failure.text.startswith("regressed: first token")
    assert "pytest_llmperf" not in result.stdout.str()
    assert "traceback" not in failure.text

    project.check("--lf", FIRST=2).assert_outcomes(failed=1, deselected=0)
    project.check("--lf").assert_outcomes(passed=1)
    assert json.loads((project.path / ".pytest_cache/v/cache/lastfailed").read_text()) == {}


def test_only_a_suspect_earns_another_process(project):
    project.write("""
        def test_suspect(llmperf):
            llmperf.measure(stream)
        def test_clear(llmperf):
            llmperf.measure(stream, tolerance="50%")
    """)
    project.update(processes=5)

    result = project.check("-v", UNLUCKY=1.08)

    result.assert_outcomes(passed=2)
    counts = {entry["id"].rpartition("::")[2]: len(entry["measurement"]["processes"]) for entry in project.entries}
    assert counts["test_clear"] == 1
    assert 1 < counts["test_suspect"] == project.workers <= 3
    assert result.stdout.str().count("test_suspect PASSED") == 1


def test_a_slower_machine_is_inconclusive_and_fails_only_on_request(project):
    project.write()
    project.update()
    result = project.check("--llmperf-confirm=never", HOST=3)
    assert (result.ret, result.parseoutcomes()) == (0, {"inconclusive": 1})
    result.stdout.fnmatch_lines(
        ["inconclusive (machine_slower): *is slower*", "  next      pytest --llmperf-against=*"]
    )
    project.check("--llmperf-confirm=never", "--llmperf-fail-inconclusive", HOST=3).assert_outcomes(failed=1)


def test_a_missing_baseline_is_new_and_fails_only_when_strict(project):
    project.write()
    result = project.check()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["new (no_baseline): *", "  next      pytest --llmperf-update test_app.py::test_chat"])
    assert project.files() == {}
    project.check("--llmperf-strict").assert_outcomes(failed=1)


def test_another_machines_baseline_is_named_and_its_times_are_not_used(project):
    project.write()
    project.update("--llmperf-machine=old-runner", processes=1)
    (project.path / "baselines").rename(project.path / "my perf")
    result = project.check(
        "--llmperf-confirm=never", "--llmperf-machine=new-runner", "--llmperf-baselines=my perf", DECODE=3
    )
    result.stdout.fnmatch_lines(
        ["*pytest --llmperf-against=baseline --llmperf-machine=new-runner --llmperf-baselines='my perf' *"]
    )
    assert (result.ret, result.parseoutcomes()) == (0, {"inconclusive": 1})
    result.stdout.no_fnmatch_line("*--llmperf-update*")
    result.stdout.fnmatch_lines(["inconclusive (other_hardware): *name (old-runner there, new-runner here)*"])


def test_other_declared_work_is_stale_until_it_is_recorded(project):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream, prompt_tokens=int(os.environ["PROMPT"]))
    """)
    project.update(PROMPT=10, processes=1)
    result = project.check(PROMPT=20)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["stale (declaration_changed): *prompt_tokens 10 -> 20*"])
    project.update(PROMPT=20, processes=1).assert_outcomes(passed=1)
    assert [each["declared"]["prompt_tokens"] for each in project.baselines().values()] == [20]


def test_the_worst_of_several_measurements_decides(project):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream, name="loose", tolerance="500%")
            llmperf.measure(stream, name="tight")
    """)
    project.update()
    result = project.check(FIRST=2)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["tight: regressed: first token*"])
    assert project.verdicts == ["pass", "regressed"]


def test_a_broken_limit_raises_at_once_and_the_comparison_is_still_shown(project):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream)
            llmperf.assert_ttft(max_s=0.15)
            open("reached", "w").close()
    """)
    project.update()
    (project.path / "reached").unlink()
    result = project.check(FIRST=2)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            ">       llmperf.assert_ttft(max_s=0.15)",
            "E*ttft_s is 200 ms, over the limit of 150 ms",
            "E*machine *speed test*",
            "test_app.py:*: LimitError",
            "*Captured llmperf call*",
            "regressed: first token 100% slower (100 ms -> 200 ms)",
        ]
    )
    assert "pytest_llmperf/" not in result.stdout.str()
    assert not (project.path / "reached").exists()


def test_tolerance_comes_from_measure_then_marker_then_flag_then_ini(project):
    project.configure("llmperf_tolerance = ttft_s=1%,tokens_per_second=1%,latency_s=1%,load_s=1%")
    project.write("""
        pytestmark = pytest.mark.llmperf(tolerance="99%")
        @pytest.mark.llmperf(tolerance={"ttft_s": "3%", "tokens_per_second": "3%"})
        def test_chat(llmperf):
            llmperf.measure(stream, tolerance={"ttft_s": "0%"})
    """)
    project.check("--llmperf-tolerance=ttft_s=2%,tokens_per_second=2%,latency_s=2%")
    expected = {"ttft_s": 0, "tokens_per_second": 0.03, "latency_s": 0.02, "load_s": 0.01, "token_gap_s": 0.5}
    assert project.entries[0]["tolerances"].items() >= expected.items()


@pytest.mark.parametrize("flag", ["--llmperf-in-process", "--pdb"])
def test_in_process_needs_no_worker(project, flag):
    project.write()
    project.update(flag, processes=None).assert_outcomes(passed=1)
    assert project.workers == 0
    assert [len(each["processes"]) for each in project.baselines().values()] == [1]
    project.check("--llmperf-in-process", DECODE=2).assert_outcomes(failed=1)


def install(project, name, version):
    info = project.path / f"{name}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
