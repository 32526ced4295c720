"""How many trials to take: few on a calm machine with a clear answer, more or later ones otherwise."""

import time
from collections.abc import Callable, Sequence
from statistics import median

from pytest_llmperf.records.samples import Trial

DEFAULT_BUDGET_S = 10.0

# Fewer give no median that one hiccup cannot move.
_FEWEST_TRIALS = 3
_BASELINE_TRIALS = 10
# Every look is another chance of a false alarm, so there are three. The last also bounds a file's size.
_LOOKS_AT = (5, 10, 15)
# The first look counts only if its trials span more than one moment of the machine, and lie this close together.
# On noisy recordings, five trials raised false alarms where ten raised none.
_SHORTEST_LOOK_S = 0.25
_STEADY_SPREAD = 1.10
# A spell that outlasts this many trials for each one wanted is the machine's way, and not worth the whole budget.
_PATIENCE = 4

_MOST_WARMUPS = 8
_WARMUP_BUDGET_S = 2.0
# A trial that beats the best one before it by more than this is still warming up.
_SETTLED = 0.95

# On a calm host the probe stays within 10% of its best; in a slow spell it takes 1.3 to 2 times as long.
_SLOW_PROBE = 1.25
# A share of the trial's time that is too small to matter: in the run queue, or on the CPU at all.
_SMALL_SHARE = 0.1


def warm_up(run_trial: Callable[[], Trial], *, count: int | None, least_tokens: int = 0) -> int:
    """Runs trials after the first call until their times stop falling, or exactly `count`. Returns how many.

    `least_tokens` is how many an engine must generate to reach its steady state.
    """
    if count is not None:
        for _ in range(count):
            run_trial()
        return count
    times_s: list[float] = []
    tokens = 0
    while tokens < least_tokens or not _is_warm(times_s):
        trial = run_trial()
        times_s.append(_seconds(trial))
        tokens += len(trial.waits_us)
    return len(times_s)


def take_trials(
    run_trial: Callable[[], Trial],
    *,
    count: int | None,
    budget_s: float,
    is_clear: Callable[[Sequence[Trial]], bool] | None,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[tuple[Trial, ...], int]:
    """The trials to keep, in order, and how many more were dropped because they fell in a slow spell.

    `count` asks for exactly so many. `is_clear` says whether some trials settle the verdict, and is `None` when a
    baseline is recorded. `budget_s` bounds the time for trials beyond the first three.
    """
    if count is not None:
        return tuple(run_trial() for _ in range(count)), 0
    trials = [run_trial() for _ in range(_FEWEST_TRIALS)]
    started_s = clock()

    def has_time() -> bool:
        return clock() - started_s + median(map(_seconds, trials)) <= budget_s

    def take(wanted: int, *, calm: bool) -> None:
        while len(_calm(trials) if calm else trials) < wanted and len(trials) < _PATIENCE * wanted and has_time():
            trials.append(run_trial())

    for wanted in _LOOKS_AT if is_clear else (_BASELINE_TRIALS,):
        take(wanted, calm=False)
        kept = _keep(trials, wanted)
        # A clear answer needs no waiting, however slow the spell.
        if is_clear and _is_worth_a_look(kept) and is_clear(kept):
            break
        if wanted >= _BASELINE_TRIALS:
            take(wanted, calm=True)
            kept = _keep(trials, wanted)
        if not has_time():
            break
    return kept, len(trials) - len(kept)


def take_turns(
    run_trial: Callable[[int], Trial], sides: int, *, count: int | None, budget_s: float
) -> list[list[Trial]]:
    """Rounds of one trial for each side, which is given by its index. None is dropped, so that rounds stay whole."""
    trials: list[list[Trial]] = [[] for _ in range(sides)]
    spent_s = 0.0
    for number in range(count or _BASELINE_TRIALS):
        if (
            count is None
            and number >= _FEWEST_TRIALS
            and spent_s / number * (number + 1 - _FEWEST_TRIALS) > sides * budget_s
        ):
            break
        # Forwards, then backwards, so that neither a drift nor the side that ran just before favours any.
        for side in range(sides)[:: -1 if number % 2 else 1]:
            trials[side].append(run_trial(side))
            spent_s += _seconds(trials[side][-1])
    return trials


def _is_warm(times_s: Sequence[float]) -> bool:
    if len(times_s) >= _MOST_WARMUPS or sum(times_s) >= _WARMUP_BUDGET_S:
        return True
    return len(times_s) > 1 and times_s[-1] >= _SETTLED * min(times_s[:-1])


def _is_worth_a_look(trials: Sequence[Trial]) -> bool:
    if len(trials) > _LOOKS_AT[0]:
        return True
    times_s = [_seconds(trial) for trial in trials]
    is_steady = max(times_s) <= _STEADY_SPREAD * min(times_s) and len(_calm(trials)) == len(trials)
    return is_steady and sum(times_s) >= _SHORTEST_LOOK_S


def _calm(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial, excess in zip(trials, _disturbance(trials), strict=True) if excess <= 1]


def _keep(trials: Sequence[Trial], wanted: int) -> tuple[Trial, ...]:
    """The calmest trials, in the order in which they ran."""
    calmest = sorted(range(len(trials)), key=_disturbance(trials).__getitem__)[:wanted]
    return tuple(trials[index] for index in sorted(calmest))


def _disturbance(trials: Sequence[Trial]) -> list[float]:
    """For each trial, how much worse the machine was than at its best; above 1 is a slow spell.

    Only witnesses count. Dropping a trial for its own time would hide code that is slow now and then.
    """
    usual_us = max(1.0, median(sum(trial.waits_us) for trial in trials))
    queued = [(trial.queued_us or 0) / usual_us for trial in trials]
    least_queued = min(queued)
    scores = [(share - least_queued) / _SMALL_SHARE for share in queued]
    probes = [trial.probe_us or 0 for trial in trials]
    if not all(probes) or all(trial.cpu_us is not None and trial.cpu_us < _SMALL_SHARE * usual_us for trial in trials):
        return scores
    best = sorted(probes)[1]  # The very best can be a moment of turbo that never comes back.
    return [max(score, (probe / best - 1) / (_SLOW_PROBE - 1)) for score, probe in zip(scores, probes, strict=True)]


def _seconds(trial: Trial) -> float:
    return sum(trial.waits_us) / 1e6
