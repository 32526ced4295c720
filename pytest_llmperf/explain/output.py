"""Causes that lie in the output itself: its length, its reasoning, how it is chunked, and calls that are slow."""

from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from statistics import median

from pytest_llmperf.records.formulas import answer_length, bunches
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.records.units import duration

_LONGER, _OTHER_CHUNKS, _OTHER_ITEMS = 1.1, 1.04, 1.25
# So many times as many tokens at once as ever came before, and at least so many, were held back.
_BUFFERED = 4
_LEAST_TAIL_US = 1_000


def changes(old: Measurement, new: Measurement, metrics: Collection[str]) -> Iterator[str]:
    """For the `metrics` that are surely worse."""
    if new.is_sweep:
        return
    if "slow_calls_s" in metrics:
        yield _slow_calls(new)
    if "new_input_s" in metrics:
        yield "new inputs: only the first call on each prompt is slower, as when each shape is compiled or cached"
    if (now := answer_length(new.processes)) > _LONGER * (was := answer_length(old.processes)):
        yield f"output: {was:,.0f} -> {now:,.0f} {new.unit}"
    yield from _reasoning(old, new)
    if (found := _medians(old, new, lambda trial: trial.tail_us)) and found[1] > _LONGER * found[0] + _LEAST_TAIL_US:
        yield f"after the last token: {duration(found[0])} -> {duration(found[1])}"
    if (found := _medians(old, new, lambda trial: max(bunches(trial)))) and found[1] >= _BUFFERED * found[0]:
        yield _buffering(new)
    found = _medians(old, new, lambda trial: trial.chunks and len(trial.waits_us) / trial.chunks)
    if found and max(found) > _OTHER_CHUNKS * min(found):
        yield f"tokens in a chunk: {found[0]:.2f} -> {found[1]:.2f}"
    if resized := other_items(old, new):
        yield resized


def other_items(old: Measurement, new: Measurement) -> str | None:
    """If the text is now cut into items or chunks of another size, so that their rates do not compare."""
    found = _medians(old, new, lambda trial: trial.characters and trial.characters / len(trial.waits_us))
    if found and max(found) > _OTHER_ITEMS * min(found):
        return f"characters in {'a chunk' if new.unit == 'chunks' else 'an item'}: {found[0]:.1f} -> {found[1]:.1f}"
    return None


def _is_shared_out(run: Measurement) -> bool:
    """A server gives only the sum of its tokens, so how many each chunk held is then an estimate, and no cause."""
    return run.unit == "tokens" and any(trial.chunks not in (None, len(trial.waits_us)) for trial in run.trials)


def _reasoning(old: Measurement, new: Measurement) -> Iterator[str]:
    found, unit = _medians(old, new, lambda trial: trial.reasoning), new.unit
    if found and found[1] > _LONGER * found[0] and (_is_shared_out(old) or _is_shared_out(new)):
        found, unit = _medians(old, new, _chunks_of_reasoning), "chunks"
    if found and found[1] > _LONGER * found[0]:
        yield f"reasoning: {found[0]:,.0f} -> {found[1]:,.0f} {unit} before the answer"


def _chunks_of_reasoning(trial: Trial) -> int | None:
    """Those that came together count as one."""
    return trial.reasoning and sum(end <= trial.reasoning for end in accumulate(bunches(trial)))


def _buffering(run: Measurement) -> str:
    trial = sorted(run.trials, key=lambda each: max(bunches(each)))[len(run.trials) // 2]
    sizes = bunches(trial)
    before = sum(sizes[: sizes.index(max(sizes))])
    if _is_shared_out(run):
        return f"buffering: output is held back for {duration(trial.waits_us[before])}, and then comes at once"
    return f"buffering: {max(sizes):,} {run.unit} are held back and come at once, from number {before + 1:,} on"


def _slow_calls(run: Measurement) -> str:
    trials = sorted(run.trials, key=lambda trial: trial.whole_us)
    usual, slowest = trials[len(trials) // 4], trials[-1]
    slow = [trial for trial in trials if 2 * trial.whole_us >= usual.whole_us + trials[-len(trials) // 8].whole_us]
    is_early = 2 * (slowest.waits_us[0] - usual.waits_us[0]) > slowest.whole_us - usual.whole_us
    return (
        f"the tail: {len(slow):,} of {len(trials):,} calls take {duration(median(each.whole_us for each in slow))}, "
        f"and the usual one {duration(usual.whole_us)}"
        + (f"; they wait {'before' if is_early else 'after'} the first token" if run.kind == "stream" else "")
    )


def _medians(old: Measurement, new: Measurement, of: Callable[[Trial], float | None]) -> tuple[float, float] | None:
    before, after = ([each for each in map(of, side.trials) if each is not None] for side in (old, new))
    return (median(before), median(after)) if before and after else None
