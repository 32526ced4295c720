"""The verdict on `unseen_tokens_per_second`.

It has few trials, but each has a twin: the same lengths again, a moment later. Their ratio, the penalty, is free of
the machine's speed. Only the penalty is judged here, since `tokens_per_second` covers the rest.
"""

from collections.abc import Sequence
from statistics import median

from msgspec.structs import replace

from pytest_llmperf.records.formulas import unseen_penalties
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import MetricVerdict, Verdict

METRIC = "unseen_tokens_per_second"
# A slow spell that ends between twins has been seen to give a ratio of 2. One process counts only beyond that.
_BEYOND_A_SPELL = 2.5


def judge(shown: MetricVerdict, baseline: Sequence[Process], run: Sequence[Process], carried: float) -> MetricVerdict:
    old, new = unseen_penalties(baseline), sorted(unseen_penalties(run))
    if not (old and new and shown.value and shown.baseline):
        return shown
    # A real penalty shows in every pair, so the quartile that is least in its favour decides.
    low, high = (carried * new[index] / median(old) for index in (len(new) // 4, -1 - len(new) // 4))
    gate = 1 + max(shown.tolerance or 0, METRICS[METRIC].floor * shown.baseline / baseline[0].batch_size)
    seen = carried * shown.baseline / shown.value
    verdict: Verdict = "pass"
    reason = "within_tolerance"
    if min(low, seen) > gate:
        sure = len(run) > 1 or low > _BEYOND_A_SPELL
        verdict, reason = ("regressed", "slower") if sure else ("inconclusive", "unconfirmed")
    elif max(high, seen) < 1 / gate and (len(run) > 1 or high < 1 / _BEYOND_A_SPELL):
        verdict, reason = "improved", "faster"
    change = carried * median(new) / median(old) - 1
    return replace(shown, verdict=verdict, reason=reason, change=change, detectable=gate - 1)
