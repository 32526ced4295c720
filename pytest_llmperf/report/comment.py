"""The comment on a pull request: only what needs a look."""

from pytest_llmperf.report import markdown, wording
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.store.run_file import Run

# GitHub takes 65,536 characters, and the action adds a link.
_MOST_BYTES = 60_000
_GREEN = ("pass", "improved", "unaffected")


def render(run: Run) -> str:
    """Empty if all is green."""
    outcomes = wording.urgent_first(run.tests)
    unsettled = [each for each in outcomes if each.verdict not in _GREEN]
    explained = {each.id for each in unsettled}
    failures = {
        each: "This test failed for a reason other than a regression. See the job's log."
        for each in run.failed
        if each not in explained
    }
    if not (unsettled or failures):
        return ""
    blocks = markdown.blocks(unsettled, outcomes, explain, failures)
    return markdown.cut_to(_MOST_BYTES, [markdown.heading(outcomes, failures), *blocks])
