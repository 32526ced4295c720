"""`llmperf ab` obeys each of the plugin's flags, or refuses it."""

import json
import re

import pytest

TWO_TESTS = """
    @pytest.mark.parametrize("name", "ab")
    def test_chat(llmperf, name):
        llmperf.measure(stream)
"""
OBEYED = {
    "",
    "strict",
    "fail-inconclusive",
    "baselines",
    "machine",
    "tolerance",
    "processes",
    "budget",
    "timeout",
    "shard",
    "json",
    "build",
}
REFUSED = {"update", "changed", "in-process", "against", "confirm"}


def ab(project, *flags, **variables):
    return project.llmperf("ab", "--old=cmd:env OLD=1", "--llmperf-json=run.json", *flags, **variables)


def test_no_flag_is_forgotten_here(project):
    flags = re.findall(r"^  --llmperf-?([a-z-]*)", project.pytest("--help").stdout.str(), re.MULTILINE)
    assert set(flags) == OBEYED | REFUSED


@pytest.mark.parametrize("flag", sorted(REFUSED))
def test_a_flag_is_refused(project, flag):
    result = ab(project, f"--llmperf-{flag}")
    assert (result.ret, project.workers) == (2, 0)
    result.stderr.fnmatch_lines([f"*does not take --llmperf-{flag}. *"])


@pytest.mark.slow
def test_the_flags_that_say_what_is_measured(project):
    project.write(TWO_TESTS)
    flags = ["shard=2/2", "processes=1", "machine=rig", "tolerance=7%", "budget=0", "baselines=elsewhere"]

    assert ab(project, "--llmperf", *(f"--llmperf-{flag}" for flag in flags)).ret == 0

    (entry,) = json.loads((project.path / "run.json").read_text())["tests"]
    (process,) = entry["measurement"]["processes"]
    assert (entry["id"], entry["measurement"]["machine"]["name"]) == ("test_app.py::test_chat[b]", "rig")
    assert (entry["tolerances"]["ttft_s"], len(process["trials"])) == (0.07, 3)


@pytest.mark.slow
def test_doubt_fails_only_if_asked(project):
    project.write("def test_chat(llmperf): llmperf.measure(lambda: stream(0.1 if 'OLD' in os.environ else 0.112))")
    flags = "--llmperf-processes=1", "--llmperf-budget=0"
    assert (ab(project, *flags).ret, project.verdicts) == (0, ["inconclusive"])
    assert ab(project, *flags, "--llmperf-fail-inconclusive").ret == 1


@pytest.mark.slow
def test_strict_fails_what_only_the_new_side_measures(project):
    project.write("""
        def test_chat(llmperf):
            llmperf.measure(stream)
            "OLD" in os.environ or llmperf.measure(stream, name="added")
    """)
    assert (ab(project, "--processes=1").ret, project.verdicts[1]) == (0, "new")
    assert ab(project, "--processes=1", "--llmperf-strict").ret == 1


@pytest.mark.slow
def test_the_time_out(project):
    project.write("import time\ndef test_chat(llmperf): llmperf.measure(lambda: time.sleep(120))")
    ab(project, "--llmperf-timeout=0.2").stderr.fnmatch_lines(["*timed out after 0.2 s*"])


@pytest.mark.slow
def test_it_goes_on_after_a_cuda_fault(project):
    project.write("""
        from pytest_llmperf.backends.pytorch import devices
        def test_faults(llmperf):
            def synchronize():
                raise RuntimeError("CUDA error: device-side assert triggered")
            devices.synchronize = synchronize
            synchronize()
        def test_after(llmperf):
            llmperf.measure(stream)
    """)
    result = ab(project, "--processes=1")
    assert [each["id"] for each in project.entries] == ["test_app.py::test_after"]
    result.stdout.fnmatch_lines(["*test_faults did not pass on the new side:", "*device-side assert*"])
