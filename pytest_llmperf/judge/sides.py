"""What is compared, and how the two sides ran."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median

from pytest_llmperf.judge.interference import cpu_share, delays
from pytest_llmperf.records.formulas import new_length_penalties, speeds_by_depth
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.store.baseline_file import Baseline

# If a new length costs this many times a known one, the engine plans for each length. The time at a depth then depends
# on what ran before it.
_PLANNING = 1.25
_SAME_SHARE_MET = 0.1


@dataclass(frozen=True)
class Sides:
    old: Measurement
    new: Measurement
    paired: bool
    """The old side ran too, and `old.processes[i]` next to `new.processes[i]`. Otherwise it is a baseline."""
    unchanged: bool = False
    """Code and packages are known to be those of the baseline."""

    @cached_property
    def in_turns(self) -> bool:
        """Whether a pair's trials with the same `turn` ran back to back. The slices of a run under load never do."""
        is_even = self.paired and len(self.old.processes) == len(self.new.processes) and self.new.kind != "load"
        return is_even and all(trial.turn is not None for side in (self.old, self.new) for trial in side.trials)

    @cached_property
    def depths(self) -> frozenset[int]:
        """The depths of a sweep that every worker reached, less those that a test warmed up on one side only."""
        reached = (frozenset(speeds_by_depth([each])) for each in (*self.old.processes, *self.new.processes))
        depths, penalties = frozenset.intersection(*reached), new_length_penalties(self.old.processes)
        if not penalties or median(penalties) <= _PLANNING:
            return depths
        old, new = (
            {trial.depth: trial.met_before / len(trial.waits_us) for trial in side.processes[-1].trials}
            for side in (self.old, self.new)
        )
        return frozenset(depth for depth in depths if abs(new[depth] - old[depth]) <= _SAME_SHARE_MET)

    @cached_property
    def on_cpu(self) -> float:
        """The share of its time that the old side spent on the CPU."""
        return cpu_share(self.old.processes)

    @cached_property
    def delays(self) -> tuple[list[float], list[float]]:
        """How much each worker may have been slowed, by its counters.

        Empty for pairs that took turns, which are slowed alike, and for pairs under load, which causes such waits.
        """
        is_alike = self.in_turns or (self.paired and self.new.kind == "load")
        return ([], []) if is_alike else delays(self.old.processes, self.new.processes)

    def carried(self, name: str) -> float:
        """The factor by which earlier updates have already raised the old side's cost."""
        return self.old.carried.get(name, 1.0) if isinstance(self.old, Baseline) else 1.0
