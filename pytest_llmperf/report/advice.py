"""The one command that fits an outcome."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from pytest_llmperf.environments.specs import BASELINE
from pytest_llmperf.judge import lost
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.records.answers import CHANGED
from pytest_llmperf.records.limits import MAX_PROCESSES
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.settings import Settings

_MOST_FILES = 8
_TIME_AGAIN = "Time both sides again, in turns and in more processes."


def next_step(outcome: Outcome, settings: Settings | None) -> str | None:
    if outcome.measurement.machine is None and settings is None:  # No pytest took these times.
        return _TIME_AGAIN if outcome.verdict == "inconclusive" else None
    settings = settings or _likely_settings(outcome)
    test = shlex.quote(outcome.id)
    if outcome.verdict == "regressed":
        return _for_a_slowdown(outcome, settings, test)
    if outcome.verdict == "inconclusive":
        return _for_doubt(outcome, settings, test)
    if outcome.verdict == "invalid":
        return f"once that is fixed: {_again(settings, test)}"
    return None if outcome.is_quiet or settings.names_old_side else f"{record(settings)} {test}"


def record(settings: Settings) -> str:
    return f"pytest --llmperf-update{_flags(settings)}"


def if_meant(outcomes: Iterable[Outcome], settings: Settings) -> str | None:
    """Said once for a check, and only of slowdowns that are sure."""
    if settings.update or settings.names_old_side or all(each.verdict != "regressed" for each in outcomes):
        return None
    return f"To keep a change that you meant: llmperf accept {_reason(settings)}"


def _for_a_slowdown(outcome: Outcome, settings: Settings, test: str) -> str | None:
    if settings.update:
        return f"llmperf accept {test} {_reason(settings)}"
    code, source = outcome.code, outcome.measurement.source
    changed = {each.package for each in outcome.changed or ()}
    if code and code.files and not (source and changed & set(source.used)):
        if code.old_commit is None:
            return f"Look at what changed in {some(code.files, _MOST_FILES)}."
        files = shlex.join(["--", *code.files]) if len(code.files) <= _MOST_FILES else "--stat"
        is_a_commit = any(word.startswith("git:") for word in settings.new_side)
        commits = filter(None, [code.old_commit, code.new_commit if is_a_commit else None])
        return f"git diff {shlex.join(commit[:8] for commit in commits)} {files}"
    if changed:
        return f"llmperf bisect {test}{_sides(settings, '--good', '--bad')}{_flags(settings)}"
    if settings.names_old_side or (code and code.files == ()):
        if outcome.reason in (CHANGED, lost.REASON):  # The doctor knows nothing of answers.
            return None
        return "on that host: llmperf doctor" if settings.hosts else "llmperf doctor"
    return f"llmperf ab {test} --old=git:GOOD_COMMIT{_hosts(settings)}"


def _for_doubt(outcome: Outcome, settings: Settings, test: str) -> str:
    is_left_alone = not (outcome.paired or settings.names_old_side) and (settings.in_process or not settings.confirm)
    if outcome.reason == "no_old_side" or (outcome.reason == "other_hardware" and not is_left_alone):
        return f"once the old side runs: {_again(settings, test)}"
    if outcome.paired and outcome.needs_more:
        more = min(2 * outcome.paired.pairs, MAX_PROCESSES)
        return f"{_again(settings, test)} --{'' if settings.names_old_side else 'llmperf-'}processes={more}"
    if is_left_alone:
        return f"pytest --llmperf-against={BASELINE}{_flags(settings)} {test}"
    command = f"{record(settings)} {test}" if outcome.reason == "baseline_contended" else _again(settings, test)
    return f"once the machine is quiet: {command}"


def _again(settings: Settings, test: str) -> str:
    if settings.names_old_side:
        return f"llmperf ab {test}{_sides(settings, '--old', '--new')}{_hosts(settings)}"
    flag = "-update" if settings.update else f"-against={BASELINE}" if settings.against else ""
    return f"pytest --llmperf{flag}{_flags(settings)} {test}"


def _sides(settings: Settings, old: str, new: str) -> str:
    """The flags that name the two sides. A `cmd:` prefix is left out, since it may hold a secret."""
    words = [*((old, word) for word in settings.against), *((new, word) for word in settings.new_side)]
    flags = (f"{flag}={'cmd:...' if word.startswith('cmd:') else scrub(word, is_ours=True)}" for flag, word in words)
    return "".join(f" {shlex.quote(flag)}" for flag in flags) if settings.names_old_side else ""


def _flags(settings: Settings) -> str:
    """The flags that say where the baselines are, and where to measure."""
    flags = f" --llmperf-machine={settings.machine}" if settings.machine else ""
    if (folder := Path(settings.baselines)) != Path(settings.root, "baselines"):
        flags += f" --llmperf-baselines={shlex.quote(shown(folder))}"
    return flags + _hosts(settings)


def _hosts(settings: Settings) -> str:
    return settings.hosts.flags if settings.hosts else ""


def _reason(settings: Settings) -> str:
    return '--reason "..."' + (f" --{flags}" if (flags := _hosts(settings)) else "")


def _likely_settings(outcome: Outcome) -> Settings:
    """The settings of the run, as far as its run file shows them."""
    machine, paired = outcome.measurement.machine, outcome.paired
    against = ("SPEC",) if paired and not paired.against.startswith(BASELINE) else ()
    return Settings(root="", baselines="baselines", machine=machine.name if machine else None, against=against)
