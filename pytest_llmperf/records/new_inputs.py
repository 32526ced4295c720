"""What the first call on each prompt of a set costs beyond the later ones, as when each shape is compiled."""

from collections.abc import Sequence
from statistics import fmean, median

from pytest_llmperf.records.formulas import known_median
from pytest_llmperf.records.samples import Process, Trial, by_prompt

# The first calls come in one round, and a slow period that leaves no sign can add this share to a whole round.
_SLOW_PERIOD = 0.15


def extra_s(processes: Sequence[Process]) -> float | None:
    """The mean over the prompts, since a compiler may give up after a few shapes."""
    extras = ([first - median(later) for first, later in _times_s(each)] for each in processes)
    return known_median(max(fmean(each), 0.0) for each in extras if each)


def noise_s(process: Process) -> float:
    """How much of that the machine may have caused: as much as the later rounds differ among themselves."""
    rounds = [fmean(each) for each in zip(*(later for _, later in _times_s(process)), strict=False)]
    return max(max(rounds) - min(rounds), _SLOW_PERIOD * median(rounds))


def _times_s(process: Process) -> list[tuple[float, list[float]]]:
    later = by_prompt(process.trials) if process.first_calls else {}
    firsts = (each for each in process.first_calls if each.prompt in later)
    return [(_own_s(first), list(map(_own_s, later[first.prompt]))) for first in firsts]


def _own_s(trial: Trial) -> float:
    return max(trial.whole_us - (trial.queued_us or 0), 0) / 1e6
