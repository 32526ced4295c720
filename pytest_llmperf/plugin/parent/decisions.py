"""What a pytest run is for, and how its verdicts are put into a test's reports."""

from collections.abc import Sequence

from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import exports
from pytest_llmperf.report.explanation import explain, next_steps
from pytest_llmperf.runner.goals import Check, Update
from pytest_llmperf.runner.messages import Decision
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.steering import Word


def goal_of(settings: Settings) -> Update:
    return Update(settings) if settings.update else Check(settings)


def worded(settings: Settings) -> Word:
    def word(outcomes: Sequence[Outcome], failing: Sequence[Outcome]) -> Decision:
        return Decision(
            failure="\n\n".join(explain(each, next_steps(each, settings)) for each in failing) or None,
            section="\n".join(explain(each) for each in outcomes if each.verdict != "invalid"),
            properties=tuple(pair for each in outcomes for pair in exports.junit_properties(each)),
        )

    return word
