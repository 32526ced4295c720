"""The verdict on several prompts, by either rule. docs/method.md explains it.

For each metric, trials are scaled until all prompts cost the same in the baseline, so that their mix is no noise.
The whole set is judged, and so is the part of it that stands out most.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, pairwise
from statistics import fmean, median

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.judge.decision import Gate
from pytest_llmperf.judge.interference import cpu_share
from pytest_llmperf.judge.judgement import badness, deciding, figures
from pytest_llmperf.judge.messages import finding
from pytest_llmperf.judge.readings import deviation
from pytest_llmperf.judge.turns import cost_of
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process, Trial, probe_ms
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict, SlowerPrompts

Rule = Callable[[Measurement, Measurement, Tolerances], Judgement]
"""From the old side, the new side and the gates."""
Costs = dict[int, list[float]]
"""By prompt, the logarithm of each trial's cost."""

# A part that stands out by this share of what chance could give is worth another process.
_SUSPECT = 0.75
# The standard deviation of a median, over that of a mean; and of a normal variable, over its median distance.
_OF_A_MEDIAN, _OF_A_DISTANCE = 1.25, 1.48
_LEAST_JITTER = 0.005


def judge(old: Measurement, new: Measurement, tolerances: Tolerances, rule: Rule) -> Judgement:
    metrics, judged, slower = figures(new.kind, old.processes, new.processes), {}, {}
    for name, tolerance in tolerances.items():
        gate = {name: tolerance}
        judgement = rule(*levelled(name, old, new), gate)
        if METRICS[name].of_trial and (found := _standing_out(name, old, new, tolerance)):
            places, is_sure = found
            before, after = only(old, places), only(new, places)
            part = rule(*levelled(name, before, after), gate)
            part = part if is_sure or part.verdict != "regressed" else _unconfirmed(part, name, new.kind)
            is_as_bad = is_sure and part.verdict == judgement.verdict and part.verdict in ("regressed", "inconclusive")
            if badness(part) > badness(judgement) or is_as_bad:
                judgement = replace(part, message=f"On {len(places)} of {len(new.prompts)} prompts: {part.message}")
                now, was = (METRICS[name].value(side.processes) or 0 for side in (after, before))
                slower[name] = SlowerPrompts(tuple(sorted(places)), now, was)
        if (verdict := judgement.metrics[name]).verdict:
            judged[name] = judgement
            metrics[name] = replace(verdict, value=metrics[name].value, baseline=metrics[name].baseline)
    if not (lead := deciding(metrics)):
        return rule(old, new, {})
    suspect = judged[lead].verdict == "inconclusive" and any(each.suspect for each in judged.values())
    return replace(judged[lead], metrics=metrics, suspect=suspect, slower_prompts=slower)


def only(measurement: Measurement, places: Collection[int]) -> Measurement:
    parts = ((each, tuple(trial for trial in each.trials if trial.prompt in places)) for each in measurement.processes)
    return replace(measurement, processes=tuple(replace(each, trials=trials) for each, trials in parts if trials))


def figure_of_each(name: str, measurement: Measurement) -> tuple[float | None, ...]:
    """In the order of its prompts."""
    costs = _by_prompt(name, measurement) if measurement.prompts else {}
    power = -1 if METRICS[name].unit == "rate" else 1
    places = range(len(measurement.prompts))
    return tuple(math.exp(power * median(costs[place])) if place in costs else None for place in places)


def of_longest(measurement: Measurement) -> Measurement:
    """The trials of the prompt whose work is counted."""
    characters = [count for _, count in measurement.prompts]
    return only(measurement, [characters.index(max(characters))]) if characters else measurement


def levelled(name: str, old: Measurement, new: Measurement) -> tuple[Measurement, Measurement]:
    """Both, scaled by what brings each prompt of the old side to their common cost."""
    if not new.prompts or METRICS[name].unit == "bytes":
        return old, new
    basis = name if METRICS[name].of_trial else "tokens_per_second" if name == "token_gap_s" else "latency_s"
    levels = {place: median(costs) for place, costs in _costs(basis, old)[0].items()}
    common = fmean(levels.values() or [0.0])
    factors: dict[int | None, float] = {place: math.exp(common - level) for place, level in levels.items()}

    def scaled(process: Process) -> Process:
        return replace(process, trials=tuple(_scaled(each, factors.get(each.prompt, 1.0)) for each in process.trials))

    before, after = (replace(side, processes=tuple(map(scaled, side.processes))) for side in (old, new))
    return before, after


def _scaled(trial: Trial, factor: float) -> Trial:
    times = {name: getattr(trial, name) for name in ("cpu_us", "queued_us", "inferred_us", "tail_us")}
    return replace(
        trial,
        waits_us=tuple([round(wait * factor) for wait in trial.waits_us]),
        **{name: round(time * factor) for name, time in times.items() if time},
    )


def _costs(name: str, *sides: Measurement) -> list[Costs]:
    """A slow spell meets only some of the prompts. So the probe is allowed for, where that steadies their costs."""
    ways = [[_by_prompt(name, side) for side in sides]]
    if (usual_ms := probe_ms(sides[0].processes)) and all(trial.probe_us for side in sides for trial in side.trials):
        ways.append([_by_prompt(name, side, cpu_share(sides[0].processes), 1e3 * usual_ms) for side in sides])
    return min(ways, key=lambda way: sum(deviation([np.array(costs)]) for side in way for costs in side.values()))


def _by_prompt(name: str, side: Measurement, share: float = 0.0, usual_probe_us: float = 1.0) -> Costs:
    formula, costs = METRICS[name].of_trial, Costs()
    for process in side.processes:
        for trial in process.trials:
            if formula and trial.prompt is not None and (value := formula(process, trial)) is not None:
                host = share * math.log((trial.probe_us or usual_probe_us) / usual_probe_us)
                costs.setdefault(trial.prompt, []).append(math.log(cost_of(name, value)) - host)
    return costs


def _standing_out(name: str, old: Measurement, new: Measurement, tolerance: float) -> tuple[list[int], bool] | None:
    """Prompts that are worse than the gate and than the rest, and whether chance could not have picked as bad ones."""
    before, after = _costs(name, old, new)
    changes = {place: median(after[place]) - median(costs) for place, costs in before.items() if place in after}
    if len(changes) < 2:
        return None
    usual = max(0.0, sorted(changes.values())[(len(changes) - 1) // 2])
    levels = {place: median(before[place]) for place in changes}
    excess = {
        place: change - usual - Gate.around(name, math.exp(levels[place]), tolerance).worse
        for place, change in changes.items()
    }
    error, count = _error(name, before, after), len(changes)

    def score(part: Sequence[int], choices: int) -> float:
        """Over what the best of so many choices reaches by chance."""
        return sum(map(excess.__getitem__, part)) / math.sqrt(len(part)) / error / math.sqrt(2 * math.log(choices))

    worst_first, dearest_first = (sorted(changes, key=each.__getitem__, reverse=True) for each in (excess, levels))
    parts = [(worst_first[:size], math.comb(count, size)) for size in range(1, count // 2 + 1)]
    parts += [(order[:size], 2 * count) for order in (dearest_first, dearest_first[::-1]) for size in range(1, count)]
    best, part = max((score(*each), each[0]) for each in parts)
    if best < _SUSPECT:
        return None
    named = {place for place in changes if score([place], count) > 1} | {each for each in part if excess[each] > 0}
    return sorted(named), best > 1


def _error(name: str, *sides: Mapping[int, Sequence[float]]) -> float:
    """Of one prompt's change, going by the steps between trials of the same prompt."""
    steps = [[abs(a - b) for costs in side.values() for a, b in pairwise(costs)] for side in sides]
    either = [*chain(*steps)]
    variance = 0.0
    for side, its_steps in zip(sides, steps, strict=True):
        seen = its_steps or either
        jitter = _OF_A_DISTANCE * median(seen) / math.sqrt(2) if seen else METRICS[name].assumed_jitter
        variance += (_OF_A_MEDIAN * max(jitter, _LEAST_JITTER)) ** 2 / median(map(len, side.values()))
    return math.sqrt(variance)


def _unconfirmed(judgement: Judgement, name: str, kind: Kind | None) -> Judgement:
    metric: MetricVerdict = replace(judgement.metrics[name], verdict="inconclusive", reason="unconfirmed")
    message = f"{finding(name, kind, metric)}, but among so many prompts that can be chance."
    return replace(
        judgement, verdict="inconclusive", reason="unconfirmed", message=message, metrics={name: metric}, suspect=True
    )
