"""A check of a slow model spares trials only where nothing that it runs has changed, and it is no slower."""

import pytest

from support import paced_backend

pytestmark = pytest.mark.slow

SUITE = """
    OPTIONS = {"pace": 4, "counts_memory": True}

    @pytest.mark.llmperf(model="slow", backend="paced", options=OPTIONS, prompt_tokens=8, new_tokens=16)
    def test_model(llmperf):
        llmperf.measure()

    def test_callable(llmperf):
        llmperf.measure(lambda: stream(gap_s=0.04))
"""


@pytest.mark.parametrize(
    ("edit", "variables", "verdict", "trials"),
    [
        pytest.param("", {}, "pass", 5, id="unchanged"),
        pytest.param("    EDITED = 1", {}, "pass", 10, id="changed code"),
        pytest.param("", {"ATTENTION": "eager"}, "pass", 10, id="changed setting"),
        pytest.param("", {"SLOWER": "slow"}, "regressed", 10, id="slower"),
    ],
)
def test_trials_of_a_check(project, edit, variables, verdict, trials):
    paced_backend.install(project)
    project.write(SUITE)
    project.update(ATTENTION="flash").assert_outcomes(passed=2)
    project.write(SUITE + edit)

    project.check(**{"ATTENTION": "flash"} | variables)

    first = [len(entry["measurement"]["processes"][0]["trials"]) for entry in project.entries]
    assert (project.verdicts, first) == ([verdict, "pass"], [trials, 10])
