"""One outcome in words: first what happened, then why, and last what to do."""

from collections.abc import Sequence

from pytest_llmperf.records.formulas import requests_and_failures
from pytest_llmperf.records.measurement import LOG_LINE
from pytest_llmperf.records.parts import noun
from pytest_llmperf.records.units import counted, percent, relative, some
from pytest_llmperf.records.verdicts import CodeChange, Outcome, PackageChange
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.advice import next_step
from pytest_llmperf.report.diagnosis import findings, speed_limit
from pytest_llmperf.report.lines import Rows, block
from pytest_llmperf.runner.settings import Settings

_NAMED_PACKAGES, _NAMED_FILES, _FIRST_CAUSES = 3, 5, 3
# Beyond a tenfold slowdown, the size says no more.
_ANY_SLOWDOWN = 9


def explain(outcome: Outcome, settings: Settings | None = None, *, verbose: bool = False) -> str:
    """`settings` are those of the run, where they are known."""
    return block(headline(outcome), [*evidence(outcome, verbose=verbose), *_next(outcome, settings)])


def below_a_traceback(outcome: Outcome, settings: Settings, *, verbose: bool) -> str:
    """For an invalid measurement only the next step, since the exception has already said why."""
    if outcome.verdict == "invalid":
        return block("", _next(outcome, settings)).strip("\n")
    return explain(outcome, settings, verbose=verbose)


def remarks(outcome: Outcome, settings: Settings | None, *, verbose: bool) -> str:
    """For a terminal, where the table says enough of most passes."""
    if not outcome.is_quiet or verbose:
        return explain(outcome, settings, verbose=verbose)
    rows = [*(compared(outcome) if outcome.paired else ()), *(("note", note) for note in outcome.notes)]
    return block("", rows).strip("\n")


def headline(outcome: Outcome) -> str:
    prefix = "" if outcome.name is None else f"{outcome.name}: "
    if name := changes.foremost(outcome):
        return f"{prefix}{outcome.verdict}: {changes.sentence(outcome, name)}"
    return f"{prefix}{outcome.verdict} ({outcome.reason}): {outcome.message.partition(LOG_LINE)[0]}"


def evidence(outcome: Outcome, *, verbose: bool = False) -> Rows:
    for line in outcome.message.split(LOG_LINE)[1:]:
        yield "log", line
    for line in outcome.answers if outcome.answers_changed or verbose else ():
        if not any(line in each for each in (outcome.message, *outcome.notes)):
            yield "answers", line
    for name in changes.further(outcome):
        yield "also", changes.sentence(outcome, name)
    if prompts := changes.slower_prompts(outcome):
        yield f"{noun(outcome.measurement)}s", prompts
    yield from _unseen(outcome)
    for cause in outcome.causes[: None if verbose else _FIRST_CAUSES]:
        yield "cause", cause
    yield from compared(outcome)
    if outcome.verdict == "regressed":
        yield from findings(outcome, faults_only=True)
    if verbose:
        yield from _detail(outcome)
    for note in outcome.notes:
        yield "note", note


def compared(outcome: Outcome) -> Rows:
    """The two sides, and what differs between them."""
    files = outcome.code.files if outcome.code else None
    if text := _sides(outcome):
        yield "compared", text
    if files:
        yield "files", some(files, _NAMED_FILES)
    if outcome.changed:
        yield "changed", _packages(outcome.changed)
    elif outcome.changed is not None and outcome.verdict == "regressed" and files is None:
        yield "changed", "no package. Look at your code, the model's files and the driver."
    elif outcome.changed is not None and outcome.verdict == "regressed" and not files:
        yield "changed", "no package and no file. Look at the model, variables and driver."


def _next(outcome: Outcome, settings: Settings | None) -> Rows:
    if step := next_step(outcome, settings):
        yield "next", step


def _sides(outcome: Outcome) -> str:
    """Such as "3 pairs against git:main; commit 1a2b3c4d -> 5e6f7a8b"."""
    code, paired = outcome.code or CodeChange(None, None, None), outcome.paired
    commits = " -> ".join(dict.fromkeys((each or "unknown")[:8] for each in (code.old_commit, code.new_commit)))
    parts = [f"{counted(paired.pairs, 'pair')} against {paired.against}"] if paired else []
    return "; ".join(parts + ([f"commit {commits}"] if code.old_commit or code.new_commit else []))


def _unseen(outcome: Outcome) -> Rows:
    for name in changes.in_question(outcome) if outcome.verdict == "inconclusive" else ():
        if (least := outcome.metrics[name].detectable) and outcome.reason != "unconfirmed":
            size = "of any size" if least >= _ANY_SLOWDOWN else f"of up to {percent(least)}"
            yield "risk", f"A slowdown {size} could go unseen in this run ({wording.heading(name, [outcome])})."


def _detail(outcome: Outcome) -> Rows:
    for name in changes.in_question(outcome):
        metric = outcome.metrics[name]
        parts = [changes.sentence(outcome, name)] if outcome.verdict == "inconclusive" else []
        if metric.interval and metric.interval[0] != metric.interval[1]:
            parts.append("confidence interval " + " to ".join(relative(1 + end, name) for end in metric.interval))
        yield "judged", f"{name}: {', '.join([*parts, f'tolerance {percent(metric.tolerance or 0)}'])}"
    if processes := outcome.measurement.processes:
        requests, dropped = requests_and_failures(processes)[0], sum(each.dropped for each in processes)
        taken = counted(requests, "request") if requests else counted(len(outcome.measurement.trials), "trial")
        aside = f"; {dropped:,} more were set aside while the machine was busy" if dropped else ""
        yield "timed", f"{taken} in {counted(len(processes), 'process')}{aside}"
    if outcome.machine_state:
        yield "machine", outcome.machine_state
    if outcome.verdict == "regressed":
        yield from speed_limit(outcome)
    if outcome.measurement.trace and outcome.verdict in ("regressed", "inconclusive"):
        yield "trace", f"{outcome.measurement.trace}  (opens in ui.perfetto.dev)"


def _packages(changed: Sequence[PackageChange]) -> str:
    named, more = map(wording.move, changed[:_NAMED_PACKAGES]), len(changed[_NAMED_PACKAGES:])
    return ", ".join(named) + (f", and {counted(more, 'more package')}" if more else "")
