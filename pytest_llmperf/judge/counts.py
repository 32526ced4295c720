"""The metrics that are counted rather than timed, such as memory, failed requests and slow calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from statistics import median

from pytest_llmperf.judge.allowances import MOST_UNEXPLAINED, unexplained_delay
from pytest_llmperf.judge.gate import ONE_MICROSECOND, Gate, share
from pytest_llmperf.judge.interference import new_interference
from pytest_llmperf.judge.machine_state import NOTABLE_HOST
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records import parts
from pytest_llmperf.records.formulas import new_length_penalties, requests_and_failures
from pytest_llmperf.records.metrics import METRICS, value
from pytest_llmperf.records.samples import IN_A_SERVER, Health, Process
from pytest_llmperf.records.slow_calls import slowest_quarter, unexplained_s, usual

ERRORS, SLOW_CALLS, NEW_LENGTHS = "error_rate", "slow_calls_s", "unseen_tokens_per_second"

# Which pages a server touches depends on how it happened to batch its requests. llama-server's varied by 7%.
_SERVER_SPREAD = 0.10
# Significance levels: failures, or slow calls, are a regression only if chance would give so many less often.
_ERRORS_BY_LUCK, _SLOW_BY_LUCK = 0.01, 0.02
# To pass, slow calls must be rarer than one in four with this confidence.
_SURELY_RARE = 0.95
# Failures and slow calls come in streaks. One streak proves nothing, unless it covers over a quarter of the requests.
_FEWEST_STREAKS, _QUARTER = 3, 0.25
# Counts are scaled down to this many calls, at which the observed share is as good as the true one.
_MANY = 500
# A slow period of the host that ended between a new length and its repeat has given a ratio of 2. A single worker must
# exceed that.
_BEYOND_A_SLOW_PERIOD = 2.5


@dataclass(frozen=True)
class Count:
    """The result for one counted metric. Changes are shares here, as in a report: 0.1 is 10% worse."""

    is_worse: bool = False
    is_better: bool = False
    doubt: str | None = None
    """The reason code, if `is_worse` may be due to chance."""
    change: float | None = None
    interval: tuple[float, float] | None = None
    detectable: float | None = None


def is_counted(name: str) -> bool:
    return METRICS[name].unit == "bytes" or bool(METRICS[name].noise) or name in (ERRORS, SLOW_CALLS, NEW_LENGTHS)


def count(name: str, sides: Sides, tolerance: float) -> Count | None:
    """`None` where the sides cannot be compared."""
    if name == SLOW_CALLS:
        return _slow_calls(sides, tolerance)
    was, now = value(name, sides.old), value(name, sides.new)
    if was is None or now is None or not METRICS[name].is_comparable(sides.old, sides.new):
        return None
    if METRICS[name].noise:
        return _in_each_worker(name, sides, was, now, tolerance)
    if name == ERRORS:
        return _errors(sides.old.processes, sides.new.processes, was + tolerance)
    if name == NEW_LENGTHS:
        return _new_lengths(sides, was, now, tolerance)
    return _memory(name, sides, max(was, 1), max(now, 1), tolerance)


def _memory(name: str, sides: Sides, was: float, now: float, tolerance: float) -> Count:
    """Memory repeats exactly between processes, so it is compared with the gate directly. A server's gets more room."""
    old, new = sides.old.processes, sides.new.processes
    sources = {each.memory.source for each in (*old, *new) if each.memory}
    # If the old side's growth took longer to level off than the new side had time for, the new growth proves nothing.
    levelled_after = max((each.kept_calls for each in old if each.kept_bytes == 0), default=0)
    if name == "kept_bytes" and 0 < max(each.kept_calls for each in new) <= levelled_after:
        return Count()
    spread = _SERVER_SPREAD * (name == "peak_memory_bytes" and any(each.startswith(IN_A_SERVER) for each in sources))
    change, gate = math.log(now / was * sides.carried(name)), Gate.around(name, was, tolerance + spread)
    beyond = change > gate.worse, change < -gate.better
    if not METRICS[name].tolerance and was <= METRICS[name].floor:  # A percentage of almost zero would mislead.
        return Count(*beyond)
    return Count(*beyond, None, share(change), (share(change - spread), share(change + spread)), share(gate.worse))


def _in_each_worker(name: str, sides: Sides, was: float, now: float, tolerance: float) -> Count:
    """For a figure that each worker gives once.

    A real cost shows in all workers, so the new side's lower quartile must exceed the old side's upper quartile.
    """
    row = METRICS[name]

    def quartile(processes: Sequence[Process], sign: int) -> float:
        known = ((figure, each) for each in processes if (figure := row.value([each])) is not None)
        ends = sorted((figure + sign * row.noise(each) for figure, each in known if row.noise), reverse=sign > 0)
        return ends[len(ends) // 4]

    old, new = sides.old.processes, sides.new.processes
    most_before, least_now = quartile(old, 1), quartile(new, -1) * sides.carried(name)
    is_worse = least_now > most_before + max(tolerance * most_before, row.floor)
    doubt = None if len(new) > 1 else "unconfirmed"
    # A change within the gate is noise. It is not reported, so that no update carries it as a loss.
    change = now * sides.carried(name) / was - 1 if is_worse and was > row.floor else None
    return Count(is_worse, doubt=doubt, change=change)


def _errors(old: Sequence[Process], new: Sequence[Process], allowed: float) -> Count:
    """A regression if failures exceed the `allowed` share, and neither chance nor one streak explains that."""
    (of_old, before), (of_new, now) = requests_and_failures(old), requests_and_failures(new)
    if now <= allowed * of_new:
        return Count()
    chance = _at_least(now, before + now, of_new / (of_old + of_new))
    if before and chance > _QUARTER:
        return Count()
    workers = sum(failed > allowed * sent for sent, failed in (requests_and_failures([each]) for each in new))
    slices = sum(bool(trial.under_load and trial.under_load.failed) for each in new for trial in each.trials)
    is_spread = workers > 1 or slices >= _FEWEST_STREAKS or now > _QUARTER * of_new
    return Count(is_worse=True, doubt=None if is_spread and chance < _ERRORS_BY_LUCK else "unconfirmed")


def _slow_calls(sides: Sides, tolerance: float) -> Count:
    """One slow call proves nothing, however slow. Slow calls must be significantly more common than on the old side."""
    old, new = ([unexplained_s(each) for each in side.processes] for side in parts.levelled(sides.old, sides.new))
    level, pace = (max(figure([*chain(*old)]), ONE_MICROSECOND) for figure in (slowest_quarter, usual))
    old, new = _at_pace(old, pace, 1.0), _at_pace(new, pace, sides.carried(SLOW_CALLS))
    limit, now = level + max(level * tolerance, METRICS[SLOW_CALLS].floor), slowest_quarter([*chain(*new)])
    were_slow, are_slow = ([[time > limit for time in times] for times in side] for side in (old, new))
    doubt = None
    if now <= limit or not _are_more_common(were_slow, are_slow):
        slow, calls = _scaled_down([*chain(*are_slow)])
        if now <= limit or _at_least(slow + 1, calls, _QUARTER) > _SURELY_RARE:
            return Count(detectable=limit / level - 1)  # With no `change`, so that no update carries noise as a loss.
        doubt = "unconfirmed"
    elif not sides.paired and _may_be_a_neighbour(sides.old.processes, sides.new.processes, now / level):
        doubt = "too_noisy"
    return Count(is_worse=True, doubt=doubt, change=now / level - 1, detectable=limit / level - 1)


def _at_pace(side: Sequence[Sequence[float]], pace: float, factor: float) -> list[list[float]]:
    """Scales each worker down to the old side's usual time, since other metrics judge an even slowdown.

    A worker with few trials is scaled by the usual time of its whole side.
    """
    of_side = usual([*chain(*side)])
    slowness = [max(1.0, (usual(times) if len(times) >= 4 else of_side) / pace) for times in side]
    return [[time * factor / its for time in times] for times, its in zip(side, slowness, strict=True)]


def _are_more_common(old: Sequence[Sequence[bool]], new: Sequence[Sequence[bool]]) -> bool:
    """Fisher's exact test. The slow calls must also come in several streaks, and in several workers."""
    streaks = [sum(is_slow for is_slow, _ in groupby(worker)) for worker in new]
    if sum(streaks) < _FEWEST_STREAKS or sum(map(bool, streaks)) < 2:
        return False
    (before, of_old), (now, of_new) = _scaled_down([*chain(*old)]), _scaled_down([*chain(*new)])
    slow = before + now
    ways = sum(math.comb(of_new, each) * math.comb(of_old, slow - each) for each in range(now, slow + 1))
    return ways / math.comb(of_old + of_new, slow) < _SLOW_BY_LUCK


def _scaled_down(calls: Sequence[bool]) -> tuple[int, int]:
    kept = min(len(calls), _MANY)
    return round(sum(calls) * kept / len(calls)), kept


def _may_be_a_neighbour(baseline: Sequence[Process], run: Sequence[Process], factor: float) -> bool:
    """Whether a busier host or another program on the GPU may explain slow calls.

    No counter says which trials those hit, and inside a container other programs on the GPU cannot be seen.
    """
    if unexplained_delay(run, baseline, new_is_first=True) > NOTABLE_HOST and math.log(factor) < MOST_UNEXPLAINED:
        return True
    healths = [process.health or Health() for process in run]
    is_unwatched = any(health.gpu_throttle is not None and health.gpu_users != 0 for health in healths)
    return is_unwatched or any(new_interference(run, baseline))


def _new_lengths(sides: Sides, was: float, now: float, tolerance: float) -> Count | None:
    """Judges the penalty for a sequence length that the process has not met: its time over that of a repeat.

    The two run a moment apart, so the machine's speed cancels. A busy neighbour may hit only one of them, so a sure
    result must also hold without the wait for a core.
    """
    before, after = sides.old.processes, sides.new.processes
    old, new = new_length_penalties(before), new_length_penalties(after)
    if not (old and new and was and now):
        return None
    # A real penalty shows in every trial, so the lower quartile decides a regression, and the upper one a gain.
    carried, quartile = sides.carried(NEW_LENGTHS), len(new) // 4
    low = carried * new[quartile] / median(old)
    least = carried * new_length_penalties(after, "least")[quartile] / median(new_length_penalties(before, "most"))
    most = carried * new_length_penalties(after, "most")[-1 - quartile] / median(new_length_penalties(before, "least"))
    gate = 1 + max(tolerance, METRICS[NEW_LENGTHS].floor * was / before[0].batch_size)
    # The penalty also grows when known lengths get faster, so the time itself must have moved too.
    slowness = carried * was / now
    sure = 1.0 if sum(bool(each.unseen) for each in after) > 1 else _BEYOND_A_SLOW_PERIOD
    return Count(
        is_worse=min(low, slowness) > gate,
        is_better=max(most, slowness) < 1 / gate and most < 1 / sure,
        doubt=None if least > max(gate, sure) else "unconfirmed",
        change=carried * median(new) / median(old) - 1,
        interval=(least - 1, most - 1),
        detectable=gate - 1,
    )


def _at_least(count: int, of: int, chance: float) -> float:
    """The probability of `count` or more successes in `of` draws. Terms far into the tail are too small to add."""

    def exactly(each: int) -> float:
        ways = math.lgamma(of + 1) - math.lgamma(each + 1) - math.lgamma(of - each + 1)
        return math.exp(ways + each * math.log(chance) + (of - each) * math.log1p(-chance))

    return math.fsum(map(exactly, range(count, min(of, count + 10_000) + 1)))
