"""A measurement of several prompts, prompt by prompt."""

from collections.abc import Collection
from statistics import geometric_mean, median

from msgspec.structs import replace

from pytest_llmperf.records.formulas import known_median
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process, Trial, by_prompt


def only(measurement: Measurement, places: Collection[int]) -> Measurement:
    parts = ((each, tuple(trial for trial in each.trials if trial.prompt in places)) for each in measurement.processes)
    return replace(measurement, processes=tuple(replace(each, trials=trials) for each, trials in parts if trials))


def figure_of_each(name: str, measurement: Measurement) -> tuple[float | None, ...]:
    """In the order of its prompts."""
    values: dict[int | None, list[float | None]] = {}
    if measurement.prompts and (formula := METRICS[name].of_trial):
        for process in measurement.processes:
            for trial in process.trials:
                values.setdefault(trial.prompt, []).append(formula(process, trial))
    return tuple(known_median(values.get(place, ())) for place in range(len(measurement.prompts)))


def levelled(old: Measurement, new: Measurement) -> tuple[Measurement, Measurement]:
    """Both, scaled so that a call takes as long for each prompt on the old side."""
    if not new.prompts:
        return old, new
    levels = {place: max(1, median(each.whole_us for each in its)) for place, its in by_prompt(old.trials).items()}
    common = geometric_mean(levels.values())

    def scaled(process: Process) -> Process:
        trials = (_scaled(each, common / levels.get(each.prompt, common)) for each in process.trials)
        return replace(process, trials=tuple(trials))

    before, after = (replace(side, processes=tuple(map(scaled, side.processes))) for side in (old, new))
    return before, after


def _scaled(trial: Trial, factor: float) -> Trial:
    times = {name: getattr(trial, name) for name in ("cpu_us", "queued_us", "inferred_us", "tail_us")}
    return replace(
        trial,
        waits_us=tuple([round(wait * factor) for wait in trial.waits_us]),
        **{name: round(time * factor) for name, time in times.items() if time},
    )
