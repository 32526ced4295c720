"""The verdict on a sweep, by either rule. docs/method.md explains it.

Points are never judged one by one. The whole curve is, and so are the few stretches of it that stand out.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.judge import curve
from pytest_llmperf.judge.judgement import badness, figures
from pytest_llmperf.judge.readings import Floats
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.metrics import Tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict

Stretch = tuple[int, int]
"""The first and the last depth."""

_SPEED = "tokens_per_second"
# Stretches are sought this far beyond the tolerance, so that a long, mild one cannot hide a short, steep one.
_LEVELS = (0.0, 0.1, 0.4)


def judge(
    baseline: Sequence[Process],
    run: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float],
    depths: Sequence[int],
    changes: Floats,
    judge_stretch: Callable[[Sequence[int], Tolerances], Judgement],
) -> Judgement:
    """`changes` holds the logarithm of the run's cost over the baseline's, at each of the `depths`."""
    if not depths:
        nothing = "The two curves have no depth in common at which they can be compared."
        return Judgement(verdict="inconclusive", reason="nothing_to_compare", message=nothing, metrics={})
    if _SPEED not in tolerances:  # The other figures can fail a sweep, but not clear it.
        rest = judge_stretch(depths, tolerances)
        if rest.verdict != "regressed":
            nothing = "The speeds of the two curves cannot be compared. Measure the old one again, as the new one was."
            rest = replace(rest, verdict="inconclusive", reason="nothing_to_compare", message=nothing, suspect=False)
        return _with_reach(replace(rest, metrics=_of_whole_sweeps(rest.metrics, baseline, run)), baseline, run)
    suspects = _suspect_stretches(changes + math.log(carried.get(_SPEED, 1.0)), math.log1p(tolerances[_SPEED]))
    stretches = [depths[part] for part in suspects]
    whole = judge_stretch(depths, tolerances)
    speed_only = {_SPEED: tolerances[_SPEED]}
    judged = [(whole if each == depths else judge_stretch(each, speed_only), each) for each in stretches]
    # Of equally bad verdicts the first counts: the widest stretch, which says where it starts.
    chosen, where = max([*judged, (whole, depths)], key=lambda each: badness(each[0]))
    metrics = _of_whole_sweeps(whole.metrics | {_SPEED: chosen.metrics[_SPEED]}, baseline, run)
    place = f"{place_of((where[0], where[-1]), depths[-1]).capitalize()}: " if where != depths else ""
    judgement = replace(chosen, message=place + chosen.message, metrics=metrics, machine_state=whole.machine_state)
    worse = (where[0], where[-1]) if metrics[_SPEED].verdict == "regressed" else None
    return _with_reach(replace(judgement, worse=worse), baseline, run)


def place_of(stretch: Stretch, deepest: int) -> str:
    first, last = stretch
    if first == last:
        return f"at depth {first:,}"
    return f"from depth {first:,}" + ("" if last == deepest else f" to {last:,}")


def scatter(changes: Floats) -> float:
    """The standard deviation of a point, from the steps between neighbours. 0 if they are too few to show it."""
    steps = np.diff(changes)
    return float(np.median(np.abs(steps - np.median(steps)))) / 0.954 if steps.size > 2 else 0.0


def _of_whole_sweeps(
    verdicts: Mapping[str, MetricVerdict], baseline: Sequence[Process], run: Sequence[Process]
) -> dict[str, MetricVerdict]:
    """Those are the figures on show."""
    return {
        name: replace(verdicts[name], value=shown.value, baseline=shown.baseline, position=shown.position)
        for name, shown in figures("sweep", baseline, run).items()
    }


def _suspect_stretches(changes: Floats, gate: float) -> Iterator[slice]:
    """Those that are beyond the gate by more than the best of so many chances would be."""
    seen = []
    for level in _LEVELS:
        part = _largest_sum(changes - gate - level)
        count = part.stop - part.start
        if count and part not in seen:
            seen.append(part)
            if changes[part].mean() - gate > scatter(changes) * math.sqrt(2 * math.log(changes.size) / count):
                yield part


def _largest_sum(values: Floats) -> slice:
    sums = np.concatenate([[0.0], np.cumsum(values)])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(int(sums[: stop + 1].argmin()), stop)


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
