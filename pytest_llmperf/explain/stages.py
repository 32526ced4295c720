"""The stages that a pipeline marked, and which of them grew."""

from collections.abc import Iterator, Sequence
from statistics import median

from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.units import duration
from pytest_llmperf.records.verdicts import Figure

# A stage is named if it grew by this share of itself, and by this share of what the one that grew most did.
_LEAST_GROWTH, _LEAST_PART = 0.05, 0.25
_FLOOR_S = 1e-3


def seconds(processes: Sequence[Process]) -> dict[str, float]:
    """Medians, in the order in which the stages began."""
    trials = [trial for process in processes for trial in process.trials]
    names = dict.fromkeys(name for trial in trials for name in trial.stages_us)
    return {name: median(trial.stages_us.get(name, 0) for trial in trials) / 1e6 for name in names}


def figures(run: Sequence[Process], baseline: Sequence[Process]) -> dict[str, Figure]:
    new, old = seconds(run), seconds(baseline)
    return {name: Figure(new.get(name), old.get(name)) for name in new | old}


def grown(stages: dict[str, Figure]) -> Iterator[str]:
    """Where the baseline marked none, there is nothing to say."""
    if all(stage.baseline is None for stage in stages.values()):
        return
    gains = {name: (stage.value or 0) - (stage.baseline or 0) for name, stage in stages.items()}
    for name in sorted(gains, key=gains.__getitem__, reverse=True):
        before, after = stages[name].baseline, stages[name].value or 0
        if gains[name] > max(_FLOOR_S, _LEAST_GROWTH * (before or 0), _LEAST_PART * max(gains.values())):
            was = "new," if before is None else f"{duration(before * 1e6)} ->"
            yield f"stage {name}: {was} {duration(after * 1e6)}"
