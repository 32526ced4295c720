"""Each mistake gets a short error that names the cause."""

from xml.etree import ElementTree

import pytest

MISTAKES = {
    "marker_keyword": ('modle="x"', "pass", "Unknown marker keyword 'modle'. Did you mean 'model'?"),
    "marker_argument": ('"x"', "pass", "takes only keywords"),
    "nothing_measured": ('model="x"', "pass", "has the llmperf marker but measured nothing"),
    "no_model": ("", "llmperf.assert_ttft(max_s=1)", "There is nothing to measure"),
    "model_object": ("model=object()", "llmperf.measure()", "use llmperf_models.wrap()"),
    "backend": ('model="x", backend="transformer"', "llmperf.measure()", "Did you mean 'transformers'?"),
    "device": ('model="x", device="gpu"', "llmperf.measure()", "device must be 'cpu', 'cuda'"),
    "tolerance": ("", "llmperf.measure(stream, tolerance=5)", 'a percent sign, such as "5%"'),
    "tolerance_metric": ("", "llmperf.measure(stream, tolerance={'ttft': '5%'})", "Did you mean 'ttft_s'?"),
    "new_tokens": ('model="x", new_tokens=0', "llmperf.measure()", "must be a whole number from 1"),
    "two_prompts": ('model="x"', "llmperf.measure(prompt='a', prompt_tokens=1)", "not prompt and prompt_tokens"),
    "keyword": ("", "llmperf.measure(stream, new_token=1)", "Did you mean 'new_tokens'?"),
    "trials": ("", "llmperf.measure(stream, trials=10**9)", "trials must be a whole number from 1 to 100,000"),
    "setup": ("", "llmperf.measure(stream, setup='clear')", "setup must be a callable"),
    "context": ("", "llmperf.measure(lambda: __import__('contextlib').nullcontext())", "context manager"),
    "generator": ("", "llmperf.measure(stream())", "cannot repeat a generator"),
    "model_name": ("", "llmperf.measure('gpt2')", "Pass llmperf_models.load(name)"),
    "repeated_name": ("", "llmperf.measure(stream); llmperf.measure(stream)", "Give each its own name="),
    "which_result": (
        "",
        "[llmperf.measure(stream, name=name) for name in 'ab']; llmperf.assert_ttft(max_s=1)",
        "several measurements",
    ),
    "limit": ("", "llmperf.measure(stream).assert_ttft(max_s='1s')", "max_s must be a number"),
    "empty": ("", "llmperf.measure(lambda: iter(()))", "invalid (no_output)"),
}


def test_mistakes_in_a_test(project):
    tests = (f"@pytest.mark.llmperf({m[0]})\ndef test_{name}(llmperf):\n    {m[1]}\n" for name, m in MISTAKES.items())
    project.write("".join(tests))
    project.check("--junitxml=junit.xml")
    cases = ElementTree.parse(project.path / "junit.xml").findall(".//testcase")
    texts = {case.get("name").removeprefix("test_"): "".join(case.itertext()) for case in cases}
    for name, (_, _, message) in MISTAKES.items():
        assert message in texts[name]
        assert len(texts[name].splitlines()) < 15
        assert "pytest_llmperf/" not in texts[name]


def test_an_invalid_measurement_is_said_once_and_ends_with_a_command(project):
    project.write("def test_chat(llmperf):\n    llmperf.measure(stream, new_tokens=64)")
    result = project.check("-rN")
    result.stdout.fnmatch_lines(["E *invalid (short_output)*", "  next *: pytest --llmperf test_app.py::test_chat"])
    assert [result.stdout.str().count(text) for text in ("(short_output)", "  next ")] == [1, 1]


def test_an_invalid_measurement_fails_even_if_its_error_is_caught(project):
    project.write("""
        def test_chat(llmperf):
            with pytest.raises(Exception):
                llmperf.measure(stream, new_tokens=64)
    """)
    result = project.check()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["invalid (short_output): *gave 16 tokens, and at least 64 must come*"])
    assert project.entries[0]["metrics"] == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--llmperf-tolerance=5"], "--llmperf-tolerance: A tolerance* is a string with a percent sign*"),
        (["--llmperf-processes=0"], "--llmperf-processes: *from 1 to 1,000, not 0*"),
        (["--llmperf-budget=nan"], "--llmperf-budget: Give a number of seconds*"),
        (["--llmperf-machine=../up"], "--llmperf-machine: A machine's name*"),
        (["-o", "llmperf_timeout=soon"], "llmperf_timeout: Give a number of seconds*"),
        (
            ["--llmperf-in-process", "-p", "xdist", "-n", "2"],
            "Under xdist, --llmperf-in-process would time several tests*",
        ),
    ],
)
def test_a_bad_setting_is_a_usage_error(project, flags, message):
    project.write()
    result = project.check(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])


@pytest.mark.parametrize(("flag", "last_marker"), [("--llmperf", ">>>>>>> bump"), ("--llmperf-update", "")])
def test_conflict_markers_that_cannot_be_resolved_are_a_usage_error_and_are_kept(project, flag, last_marker):
    project.write()
    project.update(processes=1)
    (path,) = project.baselines()
    lines = path.read_text().splitlines()
    lines[4:5] = ["<<<<<<< HEAD", lines[4], "=======", lines[4], last_marker]
    path.write_text("\n".join(lines))
    before = project.files()

    result = project.pytest(flag)

    assert (result.ret, project.workers) == (pytest.ExitCode.USAGE_ERROR, 0)
    result.stderr.fnmatch_lines([f"ERROR: baselines/*/{path.name}, line 5: merge-conflict markers*"])
    assert project.files() == before


def test_strict_fails_a_run_that_measured_nothing(project):
    project.write("def test_ordinary(): pass")
    assert project.check().ret == 0
    result = project.check("--llmperf-strict")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["--llmperf-strict fails a run that measured nothing*"])


def test_a_fixture_asked_for_too_late_points_to_the_marker(project):
    project.write("def test_late(request): request.getfixturevalue('llmperf')")
    result = project.check()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*so it needs @pytest.mark.llmperf*"])
