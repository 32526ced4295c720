"""The answers of `llmperf doctor`."""

from collections.abc import Iterator
from statistics import quantiles

from pytest_llmperf.judge.machine_state import describe_machine, troubles
from pytest_llmperf.records.measurement import Machine
from pytest_llmperf.records.metrics import metrics_in, value
from pytest_llmperf.records.phases import COUNT_TITLES
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.units import amount, duration, figure, size
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.records.work import Totals
from pytest_llmperf.report.diagnosis import faults, findings, speed_limit
from pytest_llmperf.report.lines import block

# On a calm host the probe stays within this.
_STEADY = 0.10


def of_machine(machine: Machine, driver: str | None, probed: Process) -> str:
    deciles = quantiles([trial.probe_us or 0 for trial in probed.trials] * 2, n=10)
    spread = deciles[-1] / deciles[0] - 1
    problems = troubles((), [probed]) + ([f"its speed varies by {spread:.0%}"] if spread > _STEADY else [])
    gpu = f"{machine.gpu_count} x {machine.gpu}, {machine.gpu_memory_gib} GiB, driver {driver or 'unknown'}"
    rows = [
        ("CPU", f"{machine.cpu}, {machine.cores} usable cores"),
        ("GPU", gpu if machine.gpu else "none found"),
        ("state", describe_machine((), [probed]) or "unknown"),
        ("steady", f"80% of the runs of a fixed CPU task took {duration(deciles[0])} to {duration(deciles[-1])}"),
    ]
    if not problems:
        return block("This machine is fit for timing right now.", rows)
    advice = "Stop other work, or give the runner cores and a GPU of its own. Until then, expect `inconclusive`."
    return block(f"This machine is noisy: {'; '.join(problems)}.", [*rows, ("next", advice)])


def of_model(outcome: Outcome) -> str:
    return block(_answer(outcome), _rows(outcome))


def _answer(outcome: Outcome) -> str:
    if outcome.measurement.kind == "call":
        speed = f"{figure('latency_s', outcome.metrics['latency_s'].value)} a call"
    else:
        speed = figure("tokens_per_second", outcome.metrics["tokens_per_second"].value)
    if faults(outcome):
        return f"{outcome.id} is slower than it should be, at {speed}. See the findings below."
    if outcome.findings:
        return f"{speed} is normal for {outcome.id} on this engine, which leaves most of the GPU unused."
    return f"{speed} is normal for {outcome.id} here: nothing was found that wastes time."


def _rows(outcome: Outcome) -> Iterator[tuple[str, str]]:
    measurement = outcome.measurement
    values = ((name, metric.title, value(name, measurement)) for name, metric in metrics_in("doctor").items())
    yield "speed", ", ".join(f"{title} {figure(name, each)}" for name, title, each in values if each)
    if measurement.setup:
        settings = (f"{name} {each}" for name, each in measurement.setup.settings.items() if name != "build")
        yield "engine", f"{measurement.setup.backend}: {', '.join(settings)}"
        yield from (("warning", warning) for warning in measurement.setup.warnings)
    if measurement.work and (work := _work(measurement.work.decode)):
        yield "a token", work
    if outcome.machine_state:
        yield "machine", outcome.machine_state
    yield from speed_limit(outcome)
    yield from findings(outcome)
    yield from (("note", note) for note in outcome.notes)


def _work(totals: Totals) -> str:
    parts = [f"{amount(count)} {title}" for name, title in COUNT_TITLES.items() if (count := getattr(totals, name))]
    return ", ".join(parts + ([f"{size(totals.allocated_bytes)} allocated"] if totals.allocated_bytes else []))
