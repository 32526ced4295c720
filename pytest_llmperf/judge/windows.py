"""A sweep's windows as the trials of a plain measurement, so that the ordinary rule can judge them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean, median

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.records.formulas import decode_waits_us, speeds_by_depth, unseen_penalties
from pytest_llmperf.records.samples import Process, Trial

# Fewer windows than this cannot show their jitter, so each is cut into pieces of at least so many tokens.
_FEWEST_TRIALS, _SHORTEST_PIECE = 5, 12
# Where a new length costs this many times a known one, a window's time depends on what ran before it.
_PLANNING = 1.25
_SAME_SHARE_MET = 0.1


def flattened(processes: Sequence[Process]) -> list[Process]:
    """A sweep's processes as those of a plain measurement."""
    depths = comparable_depths(processes, processes)
    return as_trials(processes, depths, speeds_by_depth(processes)) if depths else list(processes)


def as_trials(processes: Sequence[Process], depths: Sequence[int], speeds: Mapping[int, float]) -> list[Process]:
    """The windows at these depths, each scaled as if the curve of `speeds` were flat there."""
    level, wanted = geometric_mean(speeds[depth] for depth in depths), set(depths)
    pieces = math.ceil(_FEWEST_TRIALS / len(depths))
    return [
        replace(
            process,
            trials=tuple(
                piece
                for trial in process.trials
                if trial.depth in wanted
                for piece in _pieces(trial, speeds[trial.depth or 0] / level, pieces)
            ),
        )
        for process in processes
    ]


def comparable_depths(baseline: Sequence[Process], run: Sequence[Process]) -> list[int]:
    depths = set.intersection(*(set(speeds_by_depth([process])) for process in (*baseline, *run)))
    penalties = unseen_penalties(baseline)
    if penalties and median(penalties) > _PLANNING:
        old, new = _shares_met(baseline), _shares_met(run)
        depths = {depth for depth in depths if abs(new[depth] - old[depth]) <= _SAME_SHARE_MET}
    return sorted(depths)


def _shares_met(processes: Sequence[Process]) -> dict[int, float]:
    """Of the last process, since a suspect runs again in other company."""
    return {trial.depth or 0: trial.met_before / len(trial.waits_us) for trial in processes[-1].trials}


def _pieces(trial: Trial, scale: float, most: int) -> Iterator[Trial]:
    waits = np.maximum(np.rint(np.array(decode_waits_us(trial)) * scale), 1).astype(np.int64)
    count = max(1, min(most, waits.size // _SHORTEST_PIECE))
    for part in waits[: waits.size - waits.size % count].reshape(count, -1):
        share = int(part.sum()) / sum(trial.waits_us)
        yield Trial(
            probe_us=trial.probe_us,
            cpu_us=trial.cpu_us and round(trial.cpu_us * share),
            queued_us=trial.queued_us and round(trial.queued_us * share),
            inferred_us=trial.inferred_us and round(trial.inferred_us * share),
            waits_us=(0, *part.tolist()),
        )
