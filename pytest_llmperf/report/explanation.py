"""One outcome in words: what got worse, how sure that is, why, and what to do."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_llmperf.environments.indexes import redacted
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.records.measurement import LOG_LINE
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import counted, figure, percent, some
from pytest_llmperf.records.verdicts import CodeChange, MetricVerdict, Outcome, PackageChange
from pytest_llmperf.report import changes
from pytest_llmperf.report.diagnosis import diagnosis
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.verdict.messages import shown_ratio

_NAMED_PACKAGES, _NAMED_FILES = 3, 5
_SAME_CHANGE = 0.02


def explain(outcome: Outcome, steps: Sequence[str] = ()) -> str:
    rows = [*evidence(outcome), *(("next" if index == 0 else "", step) for index, step in enumerate(steps))]
    return block(headline(outcome), rows)


def block(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(map(printable, [heading, *(f"  {title:<10}{text}" for title, text in rows)]))


def headline(outcome: Outcome) -> str:
    prefix = "" if outcome.name is None else f"{outcome.name}: "
    if outcome.reason != "out_of_memory" and (moved := changes.moved(outcome)):
        return prefix + _change(moved[0], outcome)
    return f"{prefix}{outcome.verdict} ({outcome.reason}): {outcome.message.partition(LOG_LINE)[0]}"


def next_steps(outcome: Outcome, settings: Settings) -> list[str]:
    """The commands that settle this verdict in a pytest project."""
    test, flag = shlex.quote(outcome.id), _flags(settings)
    accept = f'llmperf accept {test} --reason "..."'
    if settings.against not in ((), ("baseline",)) and not settings.update:
        words = ("cmd:..." if word.startswith("cmd:") else redacted(word) for word in settings.against)
        good = " ".join(shlex.quote(f"--good={word}") for word in words)
        return [f"llmperf bisect {test} {good}"] if outcome.verdict == "regressed" and outcome.changed else []
    if outcome.verdict in ("new", "stale", "improved"):
        return [f"pytest --llmperf-update{flag} {test}"]
    if outcome.verdict == "inconclusive":
        return [f"pytest --llmperf{flag} {test}   (again, once the machine is quiet)", f"{accept}   (if it stays so)"]
    if outcome.verdict == "regressed":
        return [f"llmperf bisect {test}{flag}", accept] if outcome.changed else [accept]
    return [f"pytest --llmperf{flag} {test}   (once that is fixed)"] if outcome.verdict == "invalid" else []


def explain_new(outcomes: Sequence[Outcome], settings: Settings) -> str:
    """For several that are new for one reason, and have nothing else to say."""
    heading = f"{len(outcomes):,} measurements are new ({outcomes[0].reason}): {outcomes[0].message}"
    return block(heading, [("next", f"pytest --llmperf-update{_flags(settings)}")])


def printable(text: str) -> str:
    """A name from a test or a file cannot break the line or drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def evidence(outcome: Outcome) -> Iterator[tuple[str, str]]:
    for line in outcome.message.split(LOG_LINE)[1:]:
        yield "log", line
    for name in changes.moved(outcome)[outcome.reason != "out_of_memory" :]:
        yield "also", _change(name, outcome)
    if prompts := changes.slower_prompts(outcome):
        yield "prompts", prompts
    if outcome.reason == "more_work":
        yield "sure", outcome.message
    for cause in outcome.causes:
        yield "cause", cause
    yield from compared(outcome)
    if outcome.machine_state and outcome.verdict not in ("new", "stale"):
        yield "machine", outcome.machine_state
    if outcome.verdict == "regressed":
        yield from diagnosis(outcome, faults_only=True)
    if outcome.measurement.trace and outcome.verdict in ("regressed", "inconclusive"):
        yield "trace", f"{outcome.measurement.trace}  (opens in ui.perfetto.dev)"
    for note in outcome.notes:
        yield "note", note


def compared(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """The two sides, and what differs between them."""
    code, paired = outcome.code or CodeChange(None, None, None), outcome.paired
    commits = f"commit {(code.old_commit or 'unknown')[:8]} -> {(code.new_commit or 'unknown')[:8]}"
    sides = [f"{counted(paired.pairs, 'pair')} against {paired.against}"] if paired else []
    if sides := sides + ([commits] if code.old_commit or code.new_commit else []):
        yield "compared", "; ".join(sides)
    if code.files:
        yield "files", some(code.files, _NAMED_FILES)
    if outcome.changed:
        yield "changed", _packages(outcome.changed)
    elif outcome.changed is not None and outcome.verdict == "regressed" and not code.files:
        own_code = "your own code, " if code.files is None else ""
        yield "changed", f"no package, so look at {own_code}the model's files and the driver"


def _flags(settings: Settings) -> str:
    """Those that say where the baselines are."""
    flags = f" --llmperf-machine={settings.machine}" if settings.machine else ""
    if (folder := Path(settings.baselines)) != Path(settings.root, "baselines"):
        flags += f" --llmperf-baselines={shlex.quote(shown(folder))}"
    return flags


def _change(name: str, outcome: Outcome) -> str:
    metric, unit = changes.on_show(outcome, name), outcome.measurement.unit
    assert metric is not None
    figures = f"{figure(name, metric.baseline, unit)} -> {figure(name, metric.value, unit)}"
    figures = " ".join(filter(None, [figures, changes.place(outcome, name)]))
    return f"{name} {metric.verdict}: {figures}  ({_certainty(name, metric)})"


def _certainty(name: str, metric: MetricVerdict) -> str:
    is_rate, change = METRICS[name].unit == "rate", metric.change or 0
    seen = shown_ratio(name, metric) - 1
    if METRICS[name].unit == "share":
        return f"tolerance {percent(metric.tolerance or 0, signed=False)} of all requests"
    if metric.change is None:
        return f"over {figure(name, METRICS[name].floor)} {METRICS[name].comparatives[metric.verdict == 'regressed']}"
    parts = [percent(seen) + (f" time per {METRICS[name].each}" if is_rate else "")]
    # The rule allows for the machine and for what a baseline carries, and the interval is around its estimate.
    if abs(seen - change) > _SAME_CHANGE * (1 + seen):
        parts.append(f"judged as {percent(change)}")
    if metric.interval and metric.interval[0] != metric.interval[1]:
        parts.append(f"interval {percent(metric.interval[0])} to {percent(metric.interval[1])}")
    return ", ".join([*parts, f"tolerance {percent(metric.tolerance or 0, signed=False)}"])


def _packages(changed: Sequence[PackageChange]) -> str:
    named = [f"{each.package} {each.old or 'absent'} -> {each.new or 'absent'}" for each in changed[:_NAMED_PACKAGES]]
    more = len(changed) - len(named)
    return ", ".join(named) + (f", and {more} more package{'s' if more > 1 else ''}" if more else "")
