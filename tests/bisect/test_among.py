import json

import pytest


def among(project, factors):
    project.write()
    for number, factor in enumerate(factors, 1):
        script = project.path / f"build-{number}.sh"
        script.write_text(f'#!/bin/sh\nDECODE={factor} exec "$@"\n' if factor else "#!/bin/sh\nexit 1\n")
        script.chmod(0o755)
    flags = [f"--among=cmd:KEY=hunter2 ./build-{number}.sh" for number in range(1, len(factors) + 1)]
    result = project.llmperf("bisect", *flags, "--json=answer.json")
    assert (result.ret, "hunter2" in result.stdout.str() + result.stderr.str()) == (0, False)
    return result, json.loads((project.path / "answer.json").read_text())["culprits"]


@pytest.mark.slow
def test_the_first_slow_one_of_eight_is_named(project):
    result, culprits = among(project, [1, 1, 1, 1, 1, 1.5, 1.5, 1.5])
    assert culprits == [{"number": 6, "last_good": "./build-5.sh", "first_bad": "./build-6.sh"}]
    result.stdout.fnmatch_lines(
        ["Culprit: number 6 of 8, last good ./build-5.sh, first bad ./build-6.sh", "*regressed*"]
    )


@pytest.mark.slow
def test_one_that_cannot_run_is_skipped(project):
    result, culprits = among(project, [1, None, 1.5])
    assert culprits[0]["between"] == ["./build-2.sh"]
    result.stdout.fnmatch_lines(["  skipped   ./build-2.sh: it cannot run*"])


@pytest.mark.slow
def test_equal_ends_have_no_culprit(project):
    result, culprits = among(project, [1, 2, 1])
    assert not culprits
    result.stdout.fnmatch_lines(["No culprit: ./build-3.sh is no slower than ./build-1.sh."])


@pytest.mark.parametrize("flags", [["--among=a"], ["--among=a", "--among=b", "--good=c"]])
def test_it_takes_two_and_no_other_side(project, flags):
    result = project.llmperf("bisect", *flags)
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*Give --among at least twice*"])
