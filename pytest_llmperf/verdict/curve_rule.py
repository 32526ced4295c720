"""The verdict on a sweep. docs/verdicts.md explains it.

Points are never judged one by one. The whole curve is, and so are the few stretches of it that stand out, each by the
ordinary rule, with its windows as the trials.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.records.metrics import Tolerances, speeds_by_depth
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import BEST_TO_WORST, Judgement
from pytest_llmperf.verdict import curve, rule, windows
from pytest_llmperf.verdict.readings import Floats

Stretch = tuple[int, int]
"""The first and the last depth."""

_SPEED = "tokens_per_second"
# Stretches are sought this far beyond the tolerance, so that a long, mild one cannot hide a short, steep one.
_LEVELS = (0.0, 0.1, 0.4)
# A stretch that took this long has met many moments of the machine, as several short processes would have.
_OUTLASTS_SPELLS_US = 300e6


def judge(
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float],
    *,
    drifts: bool = False,
) -> tuple[Judgement, Stretch | None]:
    """The judgement, and the stretch that regressed."""
    old, new = speeds_by_depth(baseline), speeds_by_depth(run)
    depths = windows.comparable_depths(baseline, run)
    if not depths:
        nothing = "The two curves have no depth in common at which they can be compared."
        return Judgement(verdict="inconclusive", reason="nothing_to_compare", message=nothing, metrics={}), None
    changes = np.log([carried.get(_SPEED, 1.0) * old[depth] / new[depth] for depth in depths])
    stretches = [depths[part] for part in _suspect_stretches(changes, math.log1p(tolerances[_SPEED]))]
    judge_stretch = partial(_judge_stretch, baseline, run, carried=carried, drifts=drifts)
    whole = judge_stretch(depths, tolerances)
    speed_only = {_SPEED: tolerances[_SPEED]}
    judged = [(whole if each == depths else judge_stretch(each, speed_only), each) for each in stretches]
    # Of equally bad verdicts the first counts: the widest stretch, which says where it starts.
    chosen, where = max([*judged, (whole, depths)], key=lambda each: _badness(each[0]))
    # The windows were scaled to be judged, so the figures on show come from the sweeps themselves.
    verdicts = whole.metrics | {_SPEED: chosen.metrics[_SPEED]}
    metrics = {
        name: replace(verdicts[name], value=shown.value, baseline=shown.baseline, position=shown.position)
        for name, shown in rule.figures("sweep", baseline, run).items()
    }
    place = f"{place_of((where[0], where[-1]), depths[-1]).capitalize()}: " if where != depths else ""
    judgement = replace(chosen, message=place + chosen.message, metrics=metrics, machine_state=whole.machine_state)
    worse = (where[0], where[-1]) if metrics[_SPEED].verdict == "regressed" else None
    return _with_reach(judgement, baseline, run), worse


def place_of(stretch: Stretch, deepest: int) -> str:
    first, last = stretch
    if first == last:
        return f"at depth {first:,}"
    return f"from depth {first:,}" + ("" if last == deepest else f" to {last:,}")


def _suspect_stretches(changes: Floats, gate: float) -> Iterator[slice]:
    """Those that are beyond the gate by more than the best of so many chances would be."""
    steps = np.diff(changes)
    scatter = float(np.median(np.abs(steps - np.median(steps)))) / 0.954 if steps.size > 2 else 0.0
    seen = []
    for level in _LEVELS:
        part = _largest_sum(changes - gate - level)
        count = part.stop - part.start
        if count and part not in seen:
            seen.append(part)
            if changes[part].mean() - gate > scatter * math.sqrt(2 * math.log(changes.size) / count):
                yield part


def _largest_sum(values: Floats) -> slice:
    sums = np.concatenate([[0.0], np.cumsum(values)])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(int(sums[: stop + 1].argmin()), stop)


def _judge_stretch(
    baseline: Sequence[Process],
    run: Sequence[Process],
    depths: Sequence[int],
    tolerances: Tolerances,
    carried: Mapping[str, float],
    drifts: bool,
) -> Judgement:
    speeds = speeds_by_depth(baseline)
    new = windows.as_trials(run, depths, speeds)
    lasted_us = sum(sum(trial.waits_us) for process in new for trial in process.trials)
    old = windows.as_trials(baseline, depths, speeds)
    confirmed = lasted_us >= _OUTLASTS_SPELLS_US
    return rule.judge(old, new, tolerances, carried, kind="sweep", confirmed=confirmed, drifts=drifts)


def _badness(judgement: Judgement) -> int:
    """A curve is improved only if no stretch of it is in doubt."""
    return 0 if judgement.verdict == "improved" else BEST_TO_WORST.index(judgement.verdict) + 1


def _with_reach(judgement: Judgement, baseline: Sequence[Process], run: Sequence[Process]) -> Judgement:
    """Running out of memory sooner is a regression, unless another program may have taken it."""
    before, now = curve.out_of_memory_at(baseline), curve.out_of_memory_at(run)
    if now is None or (before is not None and before <= now):
        return judgement
    message = f"Memory ran out at depth {now:,}, and the baseline reached {max(speeds_by_depth(baseline)):,}."
    if not any(process.health and process.health.gpu_users for process in run):
        return replace(judgement, verdict="regressed", reason="out_of_memory", message=message, suspect=False)
    if judgement.verdict == "regressed":
        return judgement
    message += " Another program uses the GPU."
    return replace(judgement, verdict="inconclusive", reason="gpu_shared", message=message, suspect=True)
