"""Output that the baseline had and the run lacks. A broken pipeline is fast, and must not pass because of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from pytest_llmperf.judge.curve import out_of_memory_at
from pytest_llmperf.judge.machine_state import worst_interference
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records import parts
from pytest_llmperf.records.formulas import (
    answer_length,
    answer_time,
    decode_waits_us,
    requests_and_failures,
    speeds_by_depth,
)
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import Tolerances, value
from pytest_llmperf.records.samples import Trial, by_prompt
from pytest_llmperf.records.units import counted

REASON = "output_lost"
_NEARLY_ALL = 0.9
_FEWEST_TRIALS = 3
# An answer is a loop if less than this share of its phrases are new.
_A_LOOP = 0.25
# Output that streamed for less than this can arrive as one burst by chance.
_SURE_PACE_US = 5_000
_AT_ONCE = "The output now comes all at once, so it has no decode speed. Look for buffering, or an error."
_NO_MEMORY = (
    "peak_memory_bytes is in the baseline, but can no longer be measured. "
    "Check that the model still runs, or keep the change with `llmperf accept`."
)


@dataclass(frozen=True)
class Loss:
    reason: str
    message: str
    doubt: str | None = None
    """The reason code, if the code may not be to blame."""


def of_output(sides: Sides) -> Loss | None:
    old, new = sides.old, sides.new
    if not (message := output(old, new)):
        return None
    is_sure = min(map(_samples, (old, new))) >= _FEWEST_TRIALS and len(new.processes) > sides.paired
    # A client that had to wait for a core finds the whole answer buffered, as if it had come at once.
    is_late_reader = message == _AT_ONCE and not sides.paired and "cpu_contended" in worst_interference(new.processes)
    return Loss(REASON, message, None if is_sure and not is_late_reader else "unconfirmed")


def of_reach(sides: Sides) -> Loss | None:
    """A sweep that runs out of memory sooner."""
    before, now = out_of_memory_at(sides.old.processes), out_of_memory_at(sides.new.processes)
    if now is None or (before is not None and before <= now) or not sides.depths:
        return None
    reached = max(speeds_by_depth(sides.old.processes))
    message = f"Memory ran out at depth {now:,}, and the baseline reached {reached:,}."
    if any(process.health and process.health.gpu_users for process in sides.new.processes):
        return Loss("out_of_memory", f"{message} Another program uses the GPU.", "gpu_shared")
    return Loss("out_of_memory", message)


def of_peak_memory(sides: Sides, tolerances: Tolerances) -> str | None:
    name = "peak_memory_bytes"
    is_lost = name in tolerances and sides.new.declared and value(name, sides.old) and value(name, sides.new) is None
    return _NO_MEMORY if is_lost else None


def answer(old: Measurement, new: Measurement) -> str | None:
    was, now = old.answers, new.answers
    if not (was and now):
        return None
    if now.is_empty and not was.is_empty:
        return "The call now returns nothing. Look for an error that is swallowed."
    if was.variety and now.variety and now.variety[1] < _A_LOOP and was.variety[0] > 2 * _A_LOOP:
        return "Every answer has turned into a loop of the same words. Check the output."
    return None


def stream(old: Measurement, new: Measurement) -> str | None:
    """Whether a stream has become a finished value. A one-item stream in an old baseline was a call already."""
    if (old.kind, new.kind) == ("stream", "call") and old.declared == new.declared and value("token_gap_s", old):
        return "The call now returns a finished value instead of a stream. Look for buffering, or an error."
    return None


def output(old: Measurement, new: Measurement) -> str | None:
    before, now, unit = old.trials, new.trials, new.unit.removesuffix("s")
    if new.kind == "load":
        return _under_load(old, new)
    if new.kind != "stream":
        return stream(old, new)
    if shrunk := next((pair for pair in _by_prompt(old, new) if _has_shrunk(*pair)), None):
        was, count = (round(median(len(trial.waits_us) for trial in trials)) for trials in shrunk)
        place = shrunk[1][0].prompt
        which = "" if place is None else f" for {parts.noun(new)} {parts.numbers(new)[place]}"
        return f"The output{which} has shrunk to {counted(count, unit)}, from {was:,}. Check that it is complete."
    had_answer = _nearly_all(before, lambda trial: answer_time(old.processes[0], trial) is not None)
    if had_answer and now[0].reasoning is not None and value("answer_s", new) is None:
        return f"The answer no longer comes: reasoning takes all {counted(len(now[0].waits_us), unit)}."
    had_pace = _nearly_all(before, lambda trial: sum(decode_waits_us(trial)) > _SURE_PACE_US)
    if had_pace and value("tokens_per_second", new) is None:
        return _AT_ONCE
    return None


def _under_load(old: Measurement, new: Measurement) -> str | None:
    was, now = answer_length(old.processes), answer_length(new.processes)
    if 2 * now < was and was > 1:
        return f"The mean answer has shrunk to {now:,.0f} {new.unit}, from {was:,.0f}. Check that it is complete."
    pace = value("tokens_per_second", old)
    if pace and was / pace > _SURE_PACE_US / 1e6 and value("tokens_per_second", new) is None and new.declared:
        return _AT_ONCE
    return None


def _by_prompt(old: Measurement, new: Measurement) -> list[tuple[list[Trial], list[Trial]]]:
    before, now = by_prompt(old.trials), by_prompt(new.trials)
    # A sampled answer can be short by chance.
    fewest = _FEWEST_TRIALS if new.prompts else 1
    return [(before[each], now[each]) for each in now if min(len(before.get(each, ())), len(now[each])) >= fewest]


def _has_shrunk(before: Sequence[Trial], now: Sequence[Trial]) -> bool:
    """The longest output is under half of the shortest before. Text counts by its characters."""
    if all(trial.characters for trial in (*before, *now)):
        return 2 * max(each.characters or 0 for each in now) < min(each.characters or 0 for each in before)
    return 2 * max(len(each.waits_us) for each in now) < min(len(each.waits_us) for each in before)


def _samples(measurement: Measurement) -> int:
    return requests_and_failures(measurement.processes)[0] or len(measurement.trials)


def _nearly_all(trials: Sequence[Trial], holds: Callable[[Trial], bool]) -> bool:
    return sum(map(holds, trials)) >= _NEARLY_ALL * len(trials)
