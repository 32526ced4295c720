"""What a pair of processes says about one metric: the new side's cost over the old side's, turn by turn."""

import math
from collections.abc import Sequence
from statistics import median

from msgspec.structs import replace

from pytest_llmperf.judge.interference import cpu_share
from pytest_llmperf.judge.pairs import Pair
from pytest_llmperf.judge.readings import ONE_MICROSECOND, TRIALS_FOR_JITTER
from pytest_llmperf.records.formulas import Formula, longest_gap, unseen_penalties
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process, probe_ms

# Threads that wait for each other can be queued for longer, in sum, than the trial lasts.
_LEAST_UNQUEUED = 0.01
# A process has only two trials at new lengths, and a slow spell can end between one and its repeat.
_PENALTY_JITTER = 0.2


def pairs(
    name: str, old: Sequence[Process], new: Sequence[Process], *, unqueued: bool = False, least_jitter: float = 0.0
) -> list[Pair]:
    """Those in which both sides know the metric. `unqueued` leaves out the wait for a core."""
    found = []
    old_formula, new_formula = _formula(name, old), _formula(name, new)
    for before, after in zip(old, new, strict=False):
        if old_formula and new_formula:
            in_turns = all(trial.turn is not None for trial in (*before.trials, *after.trials))
            costs = [
                _costs(name, process, formula, in_turns=in_turns, unqueued=unqueued)
                for process, formula in ((before, old_formula), (after, new_formula))
            ]
            ratios = (
                _of_runs(*costs)
                if before.under_load
                else [costs[1][turn] - cost for turn, cost in costs[0].items() if turn in costs[1]]
            )
        else:
            in_turns, was, now = False, METRICS[name].value([before]), METRICS[name].value([after])
            ratios = [] if was is None or now is None else [math.log(cost_of(name, now) / cost_of(name, was))]
        if ratios:
            assumed = METRICS[name].assumed_jitter if len(ratios) < TRIALS_FOR_JITTER else 0.0
            host = 0.0 if in_turns else _host_change(before, after)
            found.append(Pair.of(ratios, in_turns=in_turns, least_jitter=least_jitter or assumed, host=host))
    return found


def penalty_pairs(old: Sequence[Process], new: Sequence[Process]) -> list[Pair]:
    """Of what a new length costs over a known one. A trial and its repeat met one moment, as the sides of a turn do."""
    found = []
    for before, after in zip(old, new, strict=False):
        penalties = zip(unseen_penalties([before]), unseen_penalties([after]), strict=False)
        if ratios := [math.log(now / was) for was, now in penalties]:
            found.append(Pair.of(ratios, in_turns=True, least_jitter=_PENALTY_JITTER))
    return found


def as_counted(process: Process) -> Process:
    """Without the wait for a core that is only inferred."""
    trials = (
        replace(each, queued_us=max(0, (each.queued_us or 0) - each.inferred_us), inferred_us=0)
        if each.inferred_us
        else each
        for each in process.trials
    )
    return replace(process, trials=tuple(trials))


def cost_of(name: str, value: float) -> float:
    """For a rate, the time per token. Never zero."""
    value = max(value, ONE_MICROSECOND)
    return 1 / value if METRICS[name].unit == "rate" else value


def _of_runs(old: dict[object, float], new: dict[object, float]) -> list[float]:
    """Under load, the old side's slices tell the machine's noise. The new side's may be uneven by its own fault."""
    if not (old and new):
        return []
    centre, change = median(old.values()), median(new.values()) - median(old.values())
    steps = sorted(math.sqrt(2) * (cost - centre) for cost in old.values())
    return [change + (step - mirrored) / 2 for step, mirrored in zip(steps, reversed(steps), strict=True)]


def _host_change(old: Process, new: Process) -> float:
    was, now = probe_ms([old]), probe_ms([new])
    return cpu_share([old]) * math.log(now / was) if was and now else 0.0


def _formula(name: str, side: Sequence[Process]) -> Formula | None:
    """`None` for a metric that a process has only once."""
    if name != "token_gap_s":
        return METRICS[name].of_trial
    # A trial's own longest wait is mostly noise, so each is read where its side waits longest.
    position = longest_gap(side)[1] or math.inf
    return lambda _, trial: trial.waits_us[int(position) - 1] / 1e6 if len(trial.waits_us) >= position else None


def _costs(name: str, process: Process, formula: Formula, *, in_turns: bool, unqueued: bool) -> dict[object, float]:
    """Logarithms, by turn. Without turns, a trial goes with the one at the same depth or in the same place."""
    costs: dict[object, float] = {}
    for index, trial in enumerate(process.trials):
        if (value := formula(process, trial)) is not None:
            queued = (trial.queued_us or 0) / max(1, trial.whole_us) if unqueued else 0.0
            turn = trial.depth if trial.depth is not None else trial.turn if in_turns else index
            costs[turn] = math.log(cost_of(name, value) * max(1 - queued, _LEAST_UNQUEUED))
    return costs
