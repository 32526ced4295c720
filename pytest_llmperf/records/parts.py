"""The parts of a measurement: a set's prompts, a conversation's exchanges or a sweep's depths.

A part is known by its depth, or else by its place in `Measurement.prompts`.
"""

from collections.abc import Collection, Iterable, Sequence
from statistics import geometric_mean, median, median_low

from msgspec.structs import replace

from pytest_llmperf.records.formulas import decode_speed, known_median
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Exchange, Process, Trial, by_prompt


def noun(measurement: Measurement) -> str:
    return "depth" if measurement.is_sweep else "exchange" if measurement.conversations else "prompt"


def numbers(measurement: Measurement) -> list[str]:
    """The number of each prompt or exchange, as the user counts them."""
    conversations = measurement.conversations
    return [
        f"{message:,} of conversation {number:,}" if conversations[1:] else f"{message:,}"
        for number, length in conversations
        for message in range(1, length + 1)
    ] or [f"{number:,}" for number, _ in measurement.prompts]


def where(measurement: Measurement, members: Sequence[int], deepest: int = 0) -> str:
    """Such as "from depth 4,000", "at exchange 3" or "on 2 of 20 prompts". The members are in rising order."""
    first, last, word = members[0], members[-1], noun(measurement)
    if len(measurement.conversations) == 1 and last - first == len(members) - 1:
        first, last, deepest = first + 1, last + 1, len(measurement.prompts)
    elif not measurement.is_sweep:
        return f"on {len(members)} of {len(measurement.prompts)} {word}s"
    if first == last:
        return f"at {word} {first:,}"
    return f"from {word} {first:,}" + ("" if last == deepest else f" to {last:,}")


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


def exchanges(measurement: Measurement) -> tuple[Exchange, ...]:
    """Of its conversations, one after another."""
    found: list[list[Exchange]] = [[] for _ in numbers(measurement)] if measurement.conversations else []
    for process in measurement.processes if found else ():
        for place, exchange in enumerate(process.exchanges[: len(found)]):
            found[place].append(exchange)
        for trial in (each for each in process.trials if measurement.prompts and each.prompt is not None):
            times = trial.waits_us[0] / 1e6, decode_speed(process, trial)
            found[trial.prompt or 0].append(Exchange(*times, trial.prompt_tokens, trial.reused_tokens))
    return tuple(map(usual_exchange, found))


def usual_exchange(repeats: Sequence[Exchange]) -> Exchange:
    def usual(counts: Iterable[int | None]) -> int | None:
        known = [each for each in counts if each is not None]
        return median_low(known) if known else None

    return Exchange(
        known_median(each.ttft_s for each in repeats),
        known_median(each.tokens_per_second for each in repeats),
        usual(each.prompt_tokens for each in repeats),
        usual(each.reused_tokens for each in repeats),
    )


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
