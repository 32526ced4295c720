"""Whether a run did the same work as its baseline, and notes on the differences that remain."""

import re
from collections.abc import Iterator, Sequence
from statistics import median

from pytest_llmperf.explain.output import other_items
from pytest_llmperf.judge.interference import cpu_share
from pytest_llmperf.measure import declaration
from pytest_llmperf.measure.callable_subject import MAYBE_A_CACHE
from pytest_llmperf.records.formulas import answer_length, decode_waits_us, speeds_by_depth
from pytest_llmperf.records.measurement import Machine, Measurement, Problem
from pytest_llmperf.records.metrics import METRICS, Tolerances, value
from pytest_llmperf.records.samples import Trial, by_prompt
from pytest_llmperf.records.units import duration, some

OTHER_WORK, RECOUNTED = "declaration_changed", "counting_changed"
# Ratios within which lengths count as equal: of one prompt or output, of a mean under load, and of a shorter mean.
_SAME_LENGTH, _SAME_MEAN, _AS_LONG = 1.1, 1.02, 0.99
# These vary with the order of tests and with the disk's cache, so only a gross change is worth a word.
_STARTS, _MUCH_SLOWER, _NOTABLE_S = ("import_s", "load_s", "first_call_s"), 1.5, 0.1
# A test that is on the CPU for less than this share of its time only waits for a service.
_ONLY_WAITS = 0.1
# Arguments that can be spelled out, or left out, with no change in the work.
_DESCRIBING = (
    "prompt_tokens",
    "new_tokens",
    "batch_size",
    "items",
    "device",
    "backend",
    "context",
    "task",
    "requests",
    "slo",
)


def staleness(baseline: Measurement, run: Measurement) -> Problem | None:
    """Why the baseline cannot be compared with this run, if the test now asks for other work."""
    # Timings from another harness declare nothing.
    if baseline.declared and run.declared and (found := declaration.differences(baseline.declared, run.declared)):
        return _other_work("; ".join(found))
    if baseline.kind != run.kind:
        return Problem(OTHER_WORK, f"The baseline measured a {baseline.kind}, but this run measures a {run.kind}.")
    if len(baseline.prompts) != len(run.prompts):
        return Problem(
            OTHER_WORK, f"The baseline has {len(baseline.prompts)} prompts, but this run has {len(run.prompts)}."
        )
    old, new = baseline.processes[0], run.processes[0]
    if (
        baseline.declared
        and run.declared
        and (old.counting < new.counted_so_since or new.counting < old.counted_so_since)
    ):
        return Problem(
            RECOUNTED, "The baseline was recorded by a release of pytest-llmperf that counted tokens differently."
        )
    return None


def undeclared_staleness(baseline: Measurement, run: Measurement) -> Problem | None:
    """Like `staleness`, for another tool's timings. They declare no workload, so their lengths are compared."""
    if baseline.declared and run.declared:
        return None
    if run.is_sweep:
        lacking = sorted(speeds_by_depth(baseline.processes).keys() - speeds_by_depth(run.processes).keys())
        found = f"the new curve lacks the depths {some(map('{:,}'.format, lacking))}" if lacking else None
    elif run.kind == "load":
        found = "; ".join(_other_lengths(baseline, run))
    else:
        old, new = baseline.processes[0].prompt_tokens, run.processes[0].prompt_tokens
        is_other = old and new and max(old, new) > _SAME_LENGTH * min(old, new)
        found = f"prompt_tokens {old:,} -> {new:,}" if is_other else None
    return _other_work(found) if found else None


def _other_work(difference: str) -> Problem:
    return Problem(OTHER_WORK, f"The baseline is for other work: {difference}.")


def _other_lengths(baseline: Measurement, run: Measurement) -> Iterator[str]:
    """Under load the lengths are means over many requests, and every metric depends on them, so they must be close."""
    old, new = (median(each.prompt_tokens or 0 for each in side.processes) for side in (baseline, run))
    if max(old, new) > max(_SAME_MEAN * min(old, new), min(old, new) + 1):
        yield f"prompt_tokens {old:,.0f} -> {new:,.0f}"
    old, new = _length(baseline), _length(run)
    if max(old, new) > _SAME_MEAN * min(old, new):
        yield f"new_tokens {round(old, 1):,g} -> {round(new, 1):,g}"


def still_comparable(baseline: Measurement, run: Measurement, tolerances: Tolerances) -> Tolerances:
    """The tolerances that still apply to a stale baseline: of metrics that the new workload cannot have worsened."""
    changed = {re.split("[ .]", line)[0] for line in declaration.differences(baseline.declared, run.declared)}
    if baseline.kind != run.kind or not changed.issubset(_DESCRIBING):
        return {}
    old, new = baseline.processes[0], run.processes[0]
    is_same_prompt = old.prompt_tokens == new.prompt_tokens or None in (old.prompt_tokens, new.prompt_tokens)
    setups = [each.setup and (each.setup.backend, each.setup.weight_bytes) for each in (baseline, run)]
    if changed and not (is_same_prompt and old.batch_size == new.batch_size and setups[0] == setups[1]):
        return {}
    if old.counting < new.counted_so_since:  # No new way of counting has moved the last token later.
        return {"latency_s": tolerances["call_s"]} if "call_s" in tolerances and not changed else {}
    if "items" in changed and old.items and new.items:
        return {}
    if run.kind == "load" and "new_tokens" in changed:
        return {}
    is_same_output = "new_tokens" not in changed or _length(baseline) == _length(run)
    return tolerances if is_same_output else {name: each for name, each in tolerances.items() if name == "ttft_s"}


def for_these_items(baseline: Measurement, run: Measurement, tolerances: Tolerances) -> Tolerances:
    """The tolerances, adjusted for output that changed shape. Where a rate would mislead, latency is judged instead."""
    if run.kind == "load" and _length(run) < _AS_LONG * _length(baseline):  # Fewer tokens are then no slowdown.
        return {name: each for name, each in tolerances.items() if name != "output_tokens_per_second"}
    if other_items(baseline, run) and "tokens_per_second" in tolerances:
        rest = dict(tolerances)
        return {"latency_s": rest.pop("tokens_per_second")} | rest
    if run.kind == "stream" and "call_s" in tolerances and _fewer_come_first(baseline, run):
        return {"latency_s": tolerances["call_s"], **tolerances}
    return tolerances


def _fewer_come_first(baseline: Measurement, run: Measurement) -> bool:
    """Whether fewer tokens arrive together with the first one.

    Such tokens are in neither the time to the first token nor the decode speed, so only latency shows their delay.
    """

    def with_first(trials: Sequence[Trial]) -> float:
        return median(len(trial.waits_us) - len(decode_waits_us(trial)) for trial in trials)

    before, now = by_prompt(baseline.trials), by_prompt(run.trials)
    return any(with_first(now[prompt]) < with_first(before[prompt]) for prompt in now.keys() & before.keys())


def other_hardware(baseline: Measurement, run: Measurement) -> list[str]:
    """How the hardware differs from the baseline's, if the work runs on it. One name can cover several machines."""
    server = run.setup and run.setup.server
    calls_out = not server and run.source and run.source.connects and cpu_share(run.processes) < _ONLY_WAITS
    if server == "remote" or calls_out or not (baseline.machine and run.machine):
        return []
    return [each for each in hardware_differences(baseline.machine, run.machine) if not each.startswith("name")]


def hardware_differences(there: Machine, here: Machine) -> list[str]:
    words = {"gpu": "GPU", "gpu_memory_gib": "GPU memory in GiB", "gpu_count": "GPU count", "cpu": "CPU"}
    fields = ["name", "gpu", "cpu", "cores"] + (["gpu_memory_gib", "gpu_count"] if there.gpu and here.gpu else [])
    pairs = {field: (getattr(there, field), getattr(here, field)) for field in fields}
    return [
        f"{words.get(field, field)} ({old or 'none'} there, {new or 'none'} here)"
        for field, (old, new) in pairs.items()
        if old != new
    ]


def standing_notes(baseline: Measurement | None, run: Measurement) -> Sequence[str]:
    """The run's notes, less the warning about a cache if the first call got slower and the repeats no faster."""
    if baseline is None:
        return run.notes
    then, now = (value("first_call_s", side) or 0 for side in (baseline, run))
    starts_slower = 0 < then < now and _first_wait(baseline) < _MUCH_SLOWER * _first_wait(run)
    return [note for note in run.notes if not (starts_slower and note.endswith(MAYBE_A_CACHE))]


def _first_wait(measurement: Measurement) -> float:
    return value("ttft_s", measurement) or value("latency_s", measurement) or 0


def notes(baseline: Measurement, run: Measurement) -> Iterator[str]:
    """What changed although the test asks for the same work. A note never excuses a slowdown."""
    old, new = baseline.processes[0], run.processes[0]
    if not run.is_sweep and old.prompt_tokens and new.prompt_tokens and old.prompt_tokens != new.prompt_tokens:
        yield f"The prompt is now {new.prompt_tokens:,} tokens, and was {old.prompt_tokens:,}."
    models = [side.setup.settings.get("model") for side in (baseline, run) if side.setup and not side.declared]
    if len(set(models) - {None}) > 1:
        yield f"The model is now {models[1]}, and was {models[0]}."
    was, now = _length(baseline), _length(run)
    if abs(now - was) > (_SAME_LENGTH - 1) * was:
        yield f"The output is now {now:,.0f} {new.unit}, and was {was:,.0f}."
    if resized := other_items(baseline, run):
        instead = "" if run.is_sweep else " latency_s is judged instead."
        yield f"The rate of {new.unit} is not judged, since their size changed ({resized}).{instead}"
    if baseline.machine and run.machine and (found := hardware_differences(baseline.machine, run.machine)):
        yield f"The baseline's machine differs in {'; '.join(found)}."
    for name in (each for each in _STARTS if METRICS[each].is_comparable(baseline, run)):
        then, at_present = value(name, baseline), value(name, run)
        slowest = max(METRICS[name].value([process]) or 0 for process in baseline.processes)
        if then is not None and at_present and at_present > _MUCH_SLOWER * slowest + _NOTABLE_S:
            yield f"The {METRICS[name].title} got much slower: {duration(then * 1e6)} -> {duration(at_present * 1e6)}."


def _length(measurement: Measurement) -> float:
    return answer_length(measurement.processes)
