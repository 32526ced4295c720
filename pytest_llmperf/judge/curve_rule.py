"""The stored rule for a sweep, with its windows as the trials."""

from collections.abc import Mapping, Sequence

import numpy as np

from pytest_llmperf.judge import rule, stretches, windows
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.metrics import Tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement

# A stretch that took this long has met many moments of the machine, as several short processes would have.
_OUTLASTS_SPELLS_US = 300e6


def judge(
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float],
    *,
    drifts: bool = False,
    unchanged: bool = False,
) -> Judgement:
    was, now = speeds_by_depth(baseline), speeds_by_depth(run)

    def judge_stretch(part: Sequence[int], its_tolerances: Tolerances) -> Judgement:
        old, new = windows.as_trials(baseline, part, was), windows.as_trials(run, part, was)
        confirmed = sum(sum(trial.waits_us) for process in new for trial in process.trials) >= _OUTLASTS_SPELLS_US
        return rule.judge(
            old, new, its_tolerances, carried, kind="sweep", confirmed=confirmed, drifts=drifts, unchanged=unchanged
        )

    depths = windows.comparable_depths(baseline, run)
    changes = np.log([was[depth] / now[depth] for depth in depths])
    return stretches.judge(baseline, run, tolerances, carried, depths, changes, judge_stretch)
