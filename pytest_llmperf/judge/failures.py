"""The verdict on `error_rate`, by either rule. Failures come in bunches, and one bunch proves nothing."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_llmperf.records.formulas import requests_and_failures
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import MetricVerdict

METRIC = "error_rate"
# The chance that as many of all failures would fall to the run by luck. Between these two it is in doubt.
_BY_LUCK, _NO_SIGN = 0.01, 0.25
# A share of all requests that no bunch explains.
_BEYOND_A_BUNCH = 0.25


def judge(shown: MetricVerdict, baseline: Sequence[Process], run: Sequence[Process]) -> MetricVerdict:
    allowed = (shown.baseline or 0) + (shown.tolerance or 0)
    (of_old, before), (of_new, now) = requests_and_failures(baseline), requests_and_failures(run)
    chance = _at_least(now, before + now, of_new / (of_old + of_new)) if now > allowed * of_new else 1.0
    if (before and chance > _NO_SIGN) or now <= allowed * of_new:
        return replace(shown, verdict="pass", reason="within_tolerance")
    failing = sum(
        failures > allowed * requests for requests, failures in (requests_and_failures([each]) for each in run)
    )
    slices = [trial.under_load for process in run for trial in process.trials if trial.under_load]
    is_spread = failing > 1 or sum(bool(each.failed) for each in slices) > 2 or now > _BEYOND_A_BUNCH * of_new
    if chance < _BY_LUCK and is_spread:
        return replace(shown, verdict="regressed", reason="more_errors")
    return replace(shown, verdict="inconclusive", reason="unconfirmed")


def _at_least(count: int, of: int, chance: float) -> float:
    """The binomial tail."""

    def exactly(each: int) -> float:
        ways = math.lgamma(of + 1) - math.lgamma(each + 1) - math.lgamma(of - each + 1)
        return math.exp(ways + each * math.log(chance) + (of - each) * math.log1p(-chance))

    return math.fsum(map(exactly, range(count, min(of, count + 10_000) + 1))) if count > of * chance else 1.0
