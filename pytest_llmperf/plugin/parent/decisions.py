"""What a pytest run is for, and how its verdicts are put into a test's reports."""

from collections.abc import Sequence

import pytest

from pytest_llmperf.environments.specs import BASELINE
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import exports
from pytest_llmperf.report.explanation import below_a_traceback, explain, headline
from pytest_llmperf.report.lines import printable
from pytest_llmperf.runner.confirm import ConfirmedCheck, ConfirmedUpdate
from pytest_llmperf.runner.goals import Check, Update
from pytest_llmperf.runner.messages import Decision
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.steering import Word


def goal_of(config: pytest.Config, settings: Settings) -> Update:
    """For a SPEC other than `baseline`, it is replaced once the old side is built."""
    if config.getoption("llmperf_against") and settings.update:
        raise pytest.UsageError(
            "--llmperf-against judges and records nothing. Leave out one of it and --llmperf-update."
        )
    against = () if settings.update else settings.against
    if against and settings.in_process:
        raise pytest.UsageError(
            "--llmperf-against needs a process for each side. Leave out --llmperf-in-process and --pdb."
        )
    if settings.in_process or not (settings.confirm or against == (BASELINE,)):
        return Update(settings) if settings.update else Check(settings)
    confirmed = ConfirmedUpdate if settings.update else ConfirmedCheck
    return confirmed(settings, asked=against == (BASELINE,))


def worded(config: pytest.Config, goal: Update) -> Word:
    settings, verbose = goal.settings, config.getoption("verbose", 0) > 0

    def word(outcomes: Sequence[Outcome], failing: Sequence[Outcome]) -> Decision:
        doubts = [each for each in outcomes if each.verdict == "inconclusive"]
        doubts = [each for each in doubts if not (settings.update and goal.to_record(each))]
        return Decision(
            inconclusive=printable(headline(doubts[0])) if doubts and not failing else None,
            failure="\n\n".join(explain(each, settings, verbose=verbose) for each in failing) or None,
            section="\n".join(below_a_traceback(each, settings, verbose=verbose) for each in outcomes),
            properties=tuple(pair for each in outcomes for pair in exports.junit_properties(each)),
        )

    return word
