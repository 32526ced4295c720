"""A check of a slow model spares trials only where nothing that it runs has changed, and it is no slower."""

import pytest

from support import paced_backend

SUITE = """
    @pytest.mark.llmperf(model="slow", backend="paced", options={"pace": 4}, prompt_tokens=8, new_tokens=16)
    def test_model(llmperf):
        llmperf.measure()

    def test_callable(llmperf):
        llmperf.measure(lambda: stream(gap_s=0.04))
"""


@pytest.mark.parametrize(
    ("edit", "variables", "verdict", "trials"),
    [("", {}, "pass", 5), ("    EDITED = 1", {}, "pass", 10), ("", {"SLOWER": "slow"}, "regressed", 10)],
    ids=["unchanged", "changed code", "slower"],
)
def test_trials_of_a_check(project, edit, variables, verdict, trials):
    paced_backend.install(project)
    project.write(SUITE)
    project.update().assert_outcomes(passed=2)
    project.write(SUITE + edit)

    project.check(**variables)

    first = [len(entry["measurement"]["processes"][0]["trials"]) for entry in project.entries]
    assert (project.verdicts, first) == ([verdict, "pass"], [trials, 10])
