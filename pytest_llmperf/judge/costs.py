"""One metric's costs as a table, with a row for each trial and a column for each reading."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.judge.gate import ONE_MICROSECOND
from pytest_llmperf.judge.readings import Floats, Reading, read
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.formulas import Formula, longest_gap
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process, Trial

Integers = NDArray[np.int64]
Rows = NDArray[np.bool_]

_TRIALS_FOR_AGEING = 30


@dataclass(frozen=True)
class Costs:
    """Rows are sorted by side, worker and trial. Costs are logarithms, and only their differences have meaning."""

    is_new: Rows
    worker: Integers
    turn: Integers
    part: Integers
    """The prompt or the depth."""
    quarter: Integers
    """Which quarter of its worker's trials the row is in, from 0 to 3. Always 0 if there are too few for a trend."""
    probe: Floats
    """The logarithm of the host probe. All zero unless every trial has one."""
    has_probe: bool
    readings: tuple[Reading, ...]
    levels: dict[int, float]
    """For each part, the logarithm of its usual cost on the old side."""
    jitter: float
    """The standard deviation from trial to trial that is assumed where there are too few trials to estimate it."""
    knows_jitter: bool = False
    """`jitter` was measured on more data than these rows, so their variance is not widened for being few."""
    in_turns: bool = False
    """Each row is one turn of a pair of workers, and holds the new cost minus the old."""

    @property
    def level(self) -> float:
        return math.fsum(self.levels.values()) / len(self.levels)

    def only(self, rows: Rows) -> "Costs":
        columns: dict[str, Any] = {
            name: column[rows] for name, column in vars(self).items() if isinstance(column, np.ndarray)
        }
        return replace(self, readings=tuple(replace(each, costs=each.costs[rows]) for each in self.readings), **columns)

    def sides(self) -> list[Rows]:
        return [self.is_new] if self.in_turns else [~self.is_new, self.is_new]

    def spread(self, values: Floats) -> float:
        """The mean absolute deviation from the median, on the side where it is larger."""
        return max(float(np.abs(values[rows] - _median(values[rows])).mean()) for rows in self.sides())


def costs_of(name: str, sides: Sides) -> Costs | None:
    """The table for one metric. `None` if a side has no trial to compare."""
    found = [(is_new, *row) for is_new in (False, True) for row in _rows(name, sides, is_new=is_new)]
    if len({row[0] for row in found}) < 2:
        return None
    is_new, worker, quarter, values, trials = zip(*found, strict=True)
    # The cost of a rate is the time per token.
    clock = np.log(np.maximum(values, ONE_MICROSECOND)) * (-1 if METRICS[name].unit == "rate" else 1)
    probes = [trial.probe_us for trial in trials]
    is_of_trials = METRICS[name].of_trial is not None or name == "token_gap_s"
    table = Costs(
        is_new=np.array(is_new),
        worker=np.array(worker),
        turn=np.array([(trial.turn or 0) if trial.depth is None else trial.depth for trial in trials]),
        part=np.array([(trial.depth or trial.prompt or 0) * is_of_trials for trial in trials]),
        quarter=np.array(quarter),
        probe=np.log(probes) if all(probes) and is_of_trials else np.zeros(len(trials)),
        has_probe=all(probes),
        readings=tuple(read(name, trials, clock, paired=sides.paired, in_turns=sides.in_turns))
        if is_of_trials
        else (Reading(clock),),
        levels={},
        jitter=METRICS[name].assumed_jitter,
    )
    if sides.new.kind == "load" and is_of_trials:
        table = _of_whole_runs(table)
    table = replace(table, levels=medians(table.part[~table.is_new], clock[~table.is_new]))
    table = _levelled(table.only(np.isin(table.part, list(table.levels))), "part")
    if not table.is_new.any():
        return None
    if sides.in_turns and is_of_trials:
        table = _turn_by_turn(table)
        return table if table.is_new.any() else None
    return _with_probe(_levelled(table, "quarter"), sides.on_cpu)


def medians(keys: Integers, values: Floats) -> dict[int, float]:
    order = np.lexsort((values, keys))
    distinct, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    middles = (values[order][starts + (counts - 1) // 2] + values[order][starts + counts // 2]) / 2
    return dict(zip(distinct.tolist(), middles.tolist(), strict=True))


def by_worker(workers: Integers, values: Floats | Integers) -> dict[int, list[float]]:
    """Groups the values by worker. The rows must be those of one side."""
    ends, listed = [0, *(np.flatnonzero(workers[1:] != workers[:-1]) + 1).tolist(), len(workers)], values.tolist()
    return {int(workers[start]): listed[start:stop] for start, stop in pairwise(ends)}


def _rows(name: str, sides: Sides, *, is_new: bool) -> Iterator[tuple[int, int, float, Trial]]:
    side = sides.new if is_new else sides.old
    formula = _at_longest_gap(side.processes) if name == "token_gap_s" else METRICS[name].of_trial
    depths = sides.depths if side.is_sweep else None
    for worker, process in enumerate(side.processes):
        count = len(process.trials)
        # With several prompts, the last quarter must hold each of them.
        is_long = depths is None and count >= max(_TRIALS_FOR_AGEING, 4 * len(side.prompts))
        for place, trial in enumerate(process.trials if formula else process.trials[:1]):
            value = formula(process, trial) if formula else METRICS[name].value([process])
            if value is not None and (depths is None or trial.depth in depths):
                yield worker, is_long * (4 * place // count), value, trial


def _at_longest_gap(side: Sequence[Process]) -> Formula:
    """Reads each trial at the token where its side waits longest. A trial's own longest wait is mostly noise."""
    position = longest_gap(side)[1] or math.inf
    return lambda _, trial: trial.waits_us[int(position) - 1] / 1e6 if len(trial.waits_us) >= position else None


def _levelled(table: Costs, column: str) -> Costs:
    """Subtracts the old side's median for each value of the column.

    Otherwise prompts of different lengths, or calls that slow down over time, would look like noise.
    """
    keys, old = getattr(table, column), ~table.is_new
    if (keys == keys[0]).all():
        return table
    place = np.searchsorted(np.unique(keys[old]), keys, side="right") - 1

    def levelled(costs: Floats) -> Floats:
        return np.asarray(costs - np.array([*medians(keys[old], costs[old]).values()])[place])

    readings = tuple(replace(each, costs=levelled(each.costs)) for each in table.readings)
    return replace(table, readings=readings, probe=levelled(table.probe))


def _of_whole_runs(table: Costs) -> Costs:
    """Gives each slice of a run under load the cost of the whole run, so that a stall counts in full.

    The noise is estimated from the old side's slices only, since uneven slices on the new side may be the regression.
    """
    clock, run = table.readings[0].costs, 2 * table.worker + table.is_new
    of_runs = medians(run, clock)
    whole = np.array([of_runs[each] for each in run.tolist()])
    steps = (clock - whole)[~table.is_new]
    jitter = _beyond_the_pattern(steps, table.worker[~table.is_new]) if steps.any() else table.jitter
    return replace(table, readings=(Reading(whole),), jitter=jitter, knows_jitter=True)


def _beyond_the_pattern(steps: Floats, workers: Integers) -> float:
    """The standard deviation of the slices, less what all workers share, since each sends the same traffic."""
    place = np.arange(len(workers)) - np.searchsorted(workers, workers)
    counts = np.bincount(place)
    if len(steps) < 2 * len(counts):
        return float(np.std(steps))
    rest = steps - (np.bincount(place, steps) / counts)[place]
    return math.sqrt((rest**2).sum() / (len(steps) - len(counts)))


def _turn_by_turn(table: Costs) -> Costs:
    """Subtracts the old cost from the new in each turn. Both met the same state of the machine, so it cancels."""
    places: dict[tuple[int, int], int] = {}
    keys = zip(table.worker.tolist(), table.turn.tolist(), strict=True)
    turn = np.array([places.setdefault(key, len(places)) for key in keys])
    counts = np.array([np.bincount(turn[rows], minlength=len(places)) for rows in table.sides()])
    weights = np.where(table.is_new, 1, -1) / counts[table.is_new.astype(int), turn]
    readings = tuple(
        replace(each, costs=np.bincount(turn, weights * each.costs)[turn], is_quick=False) for each in table.readings
    )
    rows = np.zeros(len(turn), dtype=bool)
    rows[np.flatnonzero(table.is_new)[np.unique(turn[table.is_new], return_index=True)[1]]] = True
    return replace(table, readings=readings, in_turns=True).only(rows & (counts.min(axis=0) > 0)[turn])


def _with_probe(table: Costs, on_cpu: float) -> Costs:
    """Adds readings that are corrected for the host's speed, for sides that did not take turns.

    A cost follows the probe by at most its share of time on the CPU, and by less if it is steadier than the probe.
    """
    if not table.probe.any():
        return table
    readings, of_probe = [], table.spread(table.probe)
    for place, each in enumerate(table.readings):
        follows = min(on_cpu, table.spread(each.costs) / of_probe) if of_probe else on_cpu
        probe = _quickest(table) if each.is_quick else table.probe
        host = follows * (_median(probe[table.is_new]) - _median(probe[~table.is_new]))
        if not each.is_quick:
            readings.append(replace(each, host=host))
        if each.is_quick or not place:
            readings.append(replace(each, costs=each.costs - follows * probe, host=host, less_host=True))
    return replace(table, readings=tuple(readings))


def _quickest(table: Costs) -> Floats:
    """For each row, the lower quartile of its worker's probes."""
    workers = [each for rows in table.sides() for each in by_worker(table.worker[rows], table.probe[rows]).values()]
    return np.repeat([sorted(each)[len(each) // 4] for each in workers], [len(each) for each in workers])


def _median(values: Floats) -> float:
    ordered = np.sort(values)
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
