"""Running trials until their times stop falling."""

from collections.abc import Callable, Sequence

from pytest_llmperf.records.samples import Trial

_MOST_WARMUPS = 8
_WARMUP_BUDGET_S = 1.0
# A trial that beats the best one before it by more than this is still warming up.
_SETTLED = 0.95
# A first call that took at most this many times a warm one had nothing to warm up.
_ALREADY_WARM = 1.15


def is_warm_already(first_call: Trial, steady_s: float | None, least_tokens: int) -> bool:
    """Whether the first call was as fast as another worker's warm trial. Asked only where a trial is expensive."""
    if steady_s is None or steady_s < _WARMUP_BUDGET_S or len(first_call.waits_us) < least_tokens:
        return False
    return first_call.seconds <= _ALREADY_WARM * steady_s


def warm_up(
    run_trial: Callable[[], Trial], *, count: int | None, least_tokens: int = 0, steady_s: float | None = None
) -> int:
    """Runs trials after the first call until their times stop falling, or exactly `count`. Returns how many.

    `least_tokens` is how many an engine must generate to reach its steady state, and `steady_s` a sibling's warm time.
    """
    if count is not None:
        for _ in range(count):
            run_trial()
        return count
    times_s: list[float] = []
    tokens = 0
    while tokens < least_tokens or not _is_warm(times_s, steady_s):
        trial = run_trial()
        times_s.append(trial.seconds)
        tokens += len(trial.waits_us)
    return len(times_s)


def _is_warm(times_s: Sequence[float], steady_s: float | None) -> bool:
    if len(times_s) >= _MOST_WARMUPS or sum(times_s) >= _WARMUP_BUDGET_S:
        return True
    if times_s and steady_s and _SETTLED * times_s[-1] <= steady_s:
        return True
    return len(times_s) > 1 and times_s[-1] >= _SETTLED * min(times_s[:-1])
