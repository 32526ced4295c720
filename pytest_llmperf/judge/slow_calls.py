"""The verdict on `slow_calls_s`, by either rule.

One slow call proves nothing, however slow. So they are counted, and must be surely more common than in the baseline.
A process is first brought to the baseline's usual pace, since the other metrics judge that.
"""

import math
from collections.abc import Sequence
from itertools import chain, groupby

from msgspec.structs import replace

from pytest_llmperf.judge import unexplained
from pytest_llmperf.judge.decision import NOTABLE_HOST
from pytest_llmperf.judge.interference import new_interference
from pytest_llmperf.judge.readings import ONE_MICROSECOND
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Health, Process
from pytest_llmperf.records.slow_calls import slowest_quarter, unexplained_s, usual
from pytest_llmperf.records.verdicts import MetricVerdict, Verdict

METRIC = "slow_calls_s"
# The chance that as many slow calls would fall to the run's side by luck; or as few, if one in four were slow.
_BY_LUCK, _BY_GOOD_LUCK = 0.02, 0.05
# A slow spell of the machine that no signal shows is one streak, in one process.
_FEWEST_STREAKS, _FEWEST_PROCESSES = 3, 2
# Beyond so many, a share of the calls is as good as their chance.
_MANY = 500


def judge(
    shown: MetricVerdict, baseline: Sequence[Process], run: Sequence[Process], carried: float, *, paired: bool
) -> MetricVerdict:
    old, new = ([unexplained_s(process) for process in side] for side in (baseline, run))
    level = max(slowest_quarter([*chain(*old)]), ONE_MICROSECOND)
    pace = max(usual([*chain(*old)]), ONE_MICROSECOND)
    old, new = (
        [[time * factor / max(1.0, usual(times) / pace) for time in times] for times in side]
        for side, factor in ((old, 1.0), (new, carried))
    )
    limit = level + max(level * (shown.tolerance or 0), METRICS[METRIC].floor)
    now = slowest_quarter([*chain(*new)])
    verdict: Verdict = "pass"
    reason = "within_tolerance"
    if now > limit:
        were_slow, are_slow = ([[time > limit for time in times] for times in side] for side in (old, new))
        if not _are_more_common(were_slow, are_slow):
            verdict, reason = (verdict, reason) if _are_rare([*chain(*are_slow)]) else ("inconclusive", "unconfirmed")
        elif not paired and _may_be_a_neighbour(baseline, run, now / level):
            verdict, reason = "inconclusive", "too_noisy"
        else:
            verdict, reason = "regressed", "slower"
    # What passes is luck, and no loss for a baseline to carry.
    change = None if verdict == "pass" else now / level - 1
    return replace(shown, verdict=verdict, reason=reason, change=change, detectable=limit / level - 1)


def _are_more_common(old: Sequence[Sequence[bool]], new: Sequence[Sequence[bool]]) -> bool:
    """By Fisher's exact test."""
    streaks = [sum(is_slow for is_slow, _ in groupby(process)) for process in new]
    if sum(streaks) < _FEWEST_STREAKS or sum(map(bool, streaks)) < _FEWEST_PROCESSES:
        return False
    (before, of_old), (now, of_new) = _counted([*chain(*old)]), _counted([*chain(*new)])
    slow = before + now
    ways = sum(math.comb(of_new, count) * math.comb(of_old, slow - count) for count in range(now, slow + 1))
    return ways / math.comb(of_old + of_new, slow) < _BY_LUCK


def _are_rare(calls: Sequence[bool]) -> bool:
    slow, count = _counted(calls)
    return sum(math.comb(count, each) * 0.25**each * 0.75 ** (count - each) for each in range(slow + 1)) < _BY_GOOD_LUCK


def _counted(calls: Sequence[bool]) -> tuple[int, int]:
    count = min(len(calls), _MANY)
    return round(sum(calls) * count / len(calls)), count


def _may_be_a_neighbour(baseline: Sequence[Process], run: Sequence[Process], factor: float) -> bool:
    """Nothing shows which trials another program on the GPU slowed, and in a container not even that it is there.

    Nor which ones a worse host slowed, in time that no counter explains.
    """
    if unexplained.delays(baseline, run)[0] > NOTABLE_HOST and math.log(factor) < unexplained.MOST_DELAY:
        return True
    healths = [process.health or Health() for process in run]
    is_unwatched = any(health.gpu_throttle is not None and health.gpu_users != 0 for health in healths)
    return is_unwatched or any(new_interference(run, baseline))
