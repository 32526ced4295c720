"""What a pytest run is for, and how its verdicts are put into a test's reports."""

from collections.abc import Sequence

import pytest

from pytest_llmperf.environments.specs import BASELINE
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import exports
from pytest_llmperf.report.explanation import below_a_traceback, explain, headline
from pytest_llmperf.report.lines import printable
from pytest_llmperf.runner.attempt import Word
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.messages import Decision
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.settings import Settings


def plan_of(config: pytest.Config, settings: Settings) -> Plan:
    if config.getoption("llmperf_against") and settings.update:
        raise pytest.UsageError("--llmperf-against records nothing. Leave out either that flag or --llmperf-update.")
    against = () if settings.update else settings.against
    if against and settings.in_process:
        raise pytest.UsageError(
            "--llmperf-against needs a process for each side. Leave out --llmperf-in-process and --pdb."
        )
    if against:
        return Plan(settings, old_code="always" if against == (BASELINE,) else "never")
    confirms = settings.confirm and not settings.in_process
    return Plan(settings, records=settings.update, old_code="if needed" if confirms else "never")


def worded(config: pytest.Config, settings: Settings, baselines: Baselines) -> Word:
    verbose = config.getoption("verbose", 0) > 0

    def word(outcomes: Sequence[Outcome], failing: Sequence[Outcome]) -> Decision:
        doubts = [each for each in outcomes if each.verdict == "inconclusive"]
        doubts = [each for each in doubts if not (settings.update and baselines.to_record(each))]
        return Decision(
            inconclusive=printable(headline(doubts[0])) if doubts and not failing else None,
            failure="\n\n".join(explain(each, settings, verbose=verbose) for each in failing) or None,
            section="\n".join(below_a_traceback(each, settings, verbose=verbose) for each in outcomes),
            properties=tuple(pair for each in outcomes for pair in exports.junit_properties(each)),
        )

    return word
