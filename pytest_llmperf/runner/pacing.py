"""How many trials to take: few on a calm machine with a clear answer, more or later ones otherwise."""

import time
from collections.abc import Callable, Collection, Generator, Sequence
from statistics import median

from pytest_llmperf.records.samples import Trial

# Fewer give no median that one hiccup cannot move.
_FEWEST_TRIALS = 3
_BASELINE_TRIALS = 10
# Every look is another chance of a false alarm, so there are two. The last also bounds a file's size.
# Ten trials meet one slow call in four, 94 times in 100.
_LOOKS_AT = (10, 15)
_DEFAULT_BUDGET_S = 10.0
# Where so many trials take this long, it is worth asking whether the rest can be spared.
_ENOUGH_DEAR_TRIALS, _DEAR_S = 5, 2.0
# A spell that outlasts this many trials for each one wanted is the machine's way, and not worth the whole budget.
_PATIENCE = 4

# On a calm host the probe stays within 10% of its best; in a slow spell it takes 1.3 to 2 times as long.
_SLOW_PROBE = 1.25
# A share of the trial's time that is too small to matter: in the run queue, or on the CPU at all.
_SMALL_SHARE = 0.1


def alone(
    *,
    count: int | None,
    budget_s: float | None,
    is_clear: Callable[[Sequence[Trial]], bool] | None,
    may_end_early: Callable[[Sequence[Trial]], bool] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Generator[bool, Trial, Collection[int]]:
    """Yields for each trial that it wants, and is sent that trial. It yields True where a look may follow.

    Returns the places of the trials to drop, because they fell in a slow spell. `count` asks for exactly so many.
    `is_clear` says whether some trials settle the verdict, and is `None` when a baseline is recorded. `budget_s`
    bounds the time for trials beyond the first three. Where the user gave none, a check reaches its first look, unless
    its trials are dear and it `may_end_early`.
    """
    trials: list[Trial] = []
    for _ in range(count or _FEWEST_TRIALS):
        trials.append((yield False))
    if count:
        return ()
    started_s = clock()

    def has_time() -> bool:
        must_go_on = budget_s is None and is_clear is not None and len(trials) < _LOOKS_AT[0]
        return must_go_on or clock() - started_s + median(trial.seconds for trial in trials) <= _seconds(budget_s)

    def take(wanted: int, *, calm: bool) -> Generator[bool, Trial]:
        while len(_calm(trials) if calm else trials) < wanted and len(trials) < _PATIENCE * wanted and has_time():
            trials.append((yield bool(is_clear) and len(trials) + 1 >= wanted))

    yield from take(_ENOUGH_DEAR_TRIALS if may_end_early else 0, calm=False)
    if may_end_early and sum(trial.seconds for trial in trials) > _DEAR_S and may_end_early(trials):
        return ()
    for wanted in _LOOKS_AT if is_clear else (_BASELINE_TRIALS,):
        yield from take(wanted, calm=False)
        dropped = _most_disturbed(trials, wanted)
        kept = [trial for place, trial in enumerate(trials) if place not in dropped]
        # A clear answer needs no waiting, however slow the spell.
        if is_clear and is_clear(kept):
            break
        yield from take(wanted, calm=True)
        dropped = _most_disturbed(trials, wanted)
        if not has_time():
            break
    return dropped


def wants_another_turn(
    sides: Sequence[Sequence[Trial]],
    *,
    count: int | None,
    budget_s: float | None,
    noisy: bool | None = None,
    prompts: int = 0,
) -> bool:
    """For sides that take turns, each of which has the budget. No trial is dropped, so that turns stay whole.

    `noisy` says of a pair whether more turns would still sharpen it. So many `prompts` take whole rounds.
    """
    turns, each = max(map(len, sides)), max(prompts, 1)
    # A verdict takes two pairs, and the sides of a `compare()` can have one from a single process.
    fewest = _FEWEST_TRIALS if budget_s is not None else _LOOKS_AT[0] if noisy is None else _LOOKS_AT[0] // 2
    if count or turns < fewest or turns % each:
        return not count or turns < count * each
    turn_s = sum(trial.seconds for trials in sides for trial in trials) / turns
    wanted = turns < _FEWEST_TRIALS * each or (turns < _BASELINE_TRIALS if noisy is None else noisy)
    return wanted and turn_s * (turns + each - max(_FEWEST_TRIALS, each)) <= len(sides) * _seconds(budget_s)


def _seconds(budget_s: float | None) -> float:
    return _DEFAULT_BUDGET_S if budget_s is None else budget_s


def _calm(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial, excess in zip(trials, _disturbance(trials), strict=True) if excess <= 1]


def _most_disturbed(trials: Sequence[Trial], wanted: int) -> set[int]:
    """The places of all but the calmest."""
    return set(sorted(range(len(trials)), key=_disturbance(trials).__getitem__)[wanted:])


def _disturbance(trials: Sequence[Trial]) -> list[float]:
    """For each trial, how much worse the machine was than at its best; above 1 is a slow spell.

    Only the machine's signals count. Dropping a trial for its own time would hide code that is slow now and then.
    """
    usual_us = max(1.0, median(trial.whole_us for trial in trials))
    queued = [(trial.queued_us or 0) / max(trial.whole_us, 1) for trial in trials]
    least_queued = min(queued)
    scores = [(share - least_queued) / _SMALL_SHARE for share in queued]
    probes = [trial.probe_us or 0 for trial in trials]
    if not all(probes) or all(trial.cpu_us is not None and trial.cpu_us < _SMALL_SHARE * usual_us for trial in trials):
        return scores
    best = sorted(probes)[1]  # The very best can be a moment of turbo that never comes back.
    return [max(score, (probe / best - 1) / (_SLOW_PROBE - 1)) for score, probe in zip(scores, probes, strict=True)]
