"""What a run leaves for CI: GitHub's summary and annotations, and JUnit's properties."""

from xml.etree import ElementTree

import pytest

from support.runner_log import commands


@pytest.fixture
def actions(project):
    """With the project in a folder of the workspace."""
    summary = project.path / "summary.md"
    return {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": project.path.parent, "GITHUB_STEP_SUMMARY": summary}


@pytest.mark.parametrize("flags", [["-q"], ["-p", "xdist", "-n", "1"]], ids=["quiet", "xdist"])
def test_a_regression_is_annotated_at_its_line(project, actions, flags):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream)
        def test_ordinary():
            assert not os.environ.get("FIRST")
    """)
    assert commands(project.update(**actions).stdout.str()) == []
    assert "recorded baselines" in actions["GITHUB_STEP_SUMMARY"].read_text("utf-8")
    actions["GITHUB_STEP_SUMMARY"].unlink()
    result = project.check(*flags, "--junitxml=junit.xml", FIRST=2, **actions)
    [(level, properties, message)] = commands(result.stdout.str())
    assert (level, properties["file"], properties["line"]) == ("error", f"{project.path.name}/test_app.py", "4")
    assert message.startswith("regressed: first token 100% slower (100 ms -> 200 ms)")
    assert message.endswith("  next      llmperf doctor")
    summary = actions["GITHUB_STEP_SUMMARY"].read_text("utf-8")
    assert summary.count("llmperf: 1 measurement regressed") == 1
    assert "test_ordinary" not in summary
    found = [(each.get("name"), each.get("value")) for each in ElementTree.parse("junit.xml").iter("property")]
    assert found[:4] == [
        ("llmperf.verdict", "regressed"),
        ("llmperf.reason", "slower"),
        ("llmperf.ttft_s", "0.2"),
        ("llmperf.ttft_s.baseline", "0.1"),
    ]
    assert len(found) == len(dict(found))


def test_a_broken_limit_and_a_crash_are_annotated(project, actions):
    project.write("""
        def test_limit(llmperf):
            llmperf.measure(stream).assert_ttft(max_s=0.01)
        def test_crash(llmperf):
            os._exit(3)
    """)
    found = commands(project.check(**actions).stdout.str())
    assert [(level, properties["title"], properties["line"]) for level, properties, _ in found] == [
        ("warning", "llmperf new: test_app.py::test_limit", "4"),
        ("error", "llmperf failed: test_app.py::test_limit", "4"),
        ("error", "llmperf failed: test_app.py::test_crash", "6"),
    ]
    assert "llmperf: 2 tests failed" in actions["GITHUB_STEP_SUMMARY"].read_text("utf-8")


@pytest.mark.parametrize(("flags", "level"), [([], "warning"), (["--llmperf-strict"], "error")])
def test_the_level_follows_the_test(project, actions, flags, level):
    project.write()
    result = project.check("--llmperf-in-process", "--no-summary", *flags, **actions)
    assert [found[0] for found in commands(result.stdout.str())] == [level]


def test_no_id_or_name_in_the_summary_is_a_command(project):
    project.write("""
        @pytest.mark.parametrize("case", ["##[error]boom"])
        def test_chat(llmperf, case):
            llmperf.measure(stream, name="::error::boom")
    """)
    log = project.check().stdout.str()
    assert log.count("boom") >= 4
    assert commands(log) == []


@pytest.mark.parametrize("name", ["::warning::boom", "x ##[warning]boom"])
def test_no_name_in_a_failure_is_a_command(project, actions, name):
    project.write("""
        NAME = os.environ["NAME"]
        def test_regressed(llmperf):
            llmperf.measure(stream, name=NAME)
        def test_raises(llmperf):
            llmperf.measure(stream, name=NAME)
            assert "FIRST" not in os.environ
        def test_invalid(llmperf):
            def short():
                return stream(count=1 if "FIRST" in os.environ else 16)
            short.__qualname__ = NAME
            llmperf.measure(short, name=NAME, new_tokens=16)
    """)
    project.update(NAME=name)
    result = project.check("-ra", FIRST=2, NAME=name, **actions)
    result.assert_outcomes(failed=3)
    assert [(level, "title" in properties) for level, properties, _ in commands(result.stdout.str())] == [
        ("error", True)
    ] * 4
    assert "regressed: first token" not in result.stdout.str().partition("= llmperf =")[2].partition("short test")[0]


def test_a_result_is_printed_once(project):
    project.write("""
        @pytest.mark.xfail("XFAIL" in os.environ, reason="known")
        def test_chat(llmperf):
            llmperf.measure(stream)
    """)
    project.update()
    for flags, environment, in_summary in [
        ([], {"CI": "true"}, False),
        (["--tb=no"], {}, True),
        ([], {"XFAIL": 1}, True),
    ]:
        output = project.check(*flags, FIRST=2, **environment).stdout.str()
        summary = output.partition("= llmperf =")[2].partition("short test summary")[0]
        assert ("regressed: first token" in summary) == in_summary
        assert (output.count("  next  "), output.count("llmperf accept"), output.count("  machine  ")) == (1, 1, 0)
