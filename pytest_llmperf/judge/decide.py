"""A measurement's verdict, and whether more workers could make it surer.

The stored baseline is tried first. If that leaves doubt, or a time looks changed, the baseline's code runs beside the
new code, and those pairs decide. `rule.py` judges each of the two comparisons.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import asdict, replace

from pytest_llmperf.judge import answers, comparability, renewal
from pytest_llmperf.judge.machine_state import is_as_it_was
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.judge.rule import looks_worse
from pytest_llmperf.machine.source import changed_variables
from pytest_llmperf.records.answers import CHANGED
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Record, Trial
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import Outcome, Paired
from pytest_llmperf.store.baseline_file import Baseline

# After another worker's turn the caches are cold. On an H100 the first token came up to 2 ms later.
_TURN_US = 3_000

OldCode = Literal["never", "if needed", "always"]
Wish = Literal["old code", "workers"]
"""What to run next: workers of both sides ("old code"), or of the new side alone ("workers")."""


class Table(Record, frozen=True):
    """One measurement, from all workers so far."""

    tolerances: dict[str, float]
    alone: Measurement | None = None
    """The new side's workers that ran without an old side."""
    new: Measurement | None = None
    """The new side's workers that ran in pairs."""
    old: Measurement | None = None
    """Their partners on the old side, in the same order."""
    lost_old: bool = False
    """A worker of the old side gave no times."""

    @property
    def latest(self) -> Measurement | None:
        return self.new or self.alone


@dataclass(frozen=True)
class OldSide:
    name: str = ""
    runs: bool = True
    obstacle: str | None = None
    """Why it cannot run, or why it can prove a regression but never a pass."""


@dataclass(frozen=True)
class Evidence:
    stored: Outcome | None
    """The outcome against the stored times. `None` if the user has named an old side."""
    baseline: Baseline | None = None
    """The baseline whose code the old side runs. It may be another machine's."""
    old_side: OldSide | None = None
    """`None` until the runner has tried to build one."""


class Decided(NamedTuple):
    outcome: Outcome
    wants: tuple[Wish, ...] = ()
    """In order of preference. The runner grants the first that it still can."""


def decide(table: Table, evidence: Evidence, tolerances: Tolerances, *, records: bool, old_code: OldCode) -> Decided:
    stored, baseline, old_side = evidence.stored, evidence.baseline, evidence.old_side
    more_alone: tuple[Wish, ...] = ("workers",) if stored and stored.needs_more and not records else ()
    if old_side is None:
        assert stored is not None
        is_wanted = old_code != "never" and _needs_old_code(stored, baseline, records, is_asked=old_code == "always")
        return Decided(stored, ("old code", *more_alone) if is_wanted else more_alone)
    both = both_sides(table, tolerances, old_side.name, baseline) if old_side.runs and not table.lost_old else None
    is_open = old_side.runs and not table.lost_old and (both is None or both.needs_more)
    more_of_both: tuple[Wish, ...] = ("old code",) if is_open else ()
    if both and both.verdict == "regressed":  # An obstacle can only hide a slowdown, so this stands despite one.
        return Decided(both)
    if both is None or old_side.obstacle:
        lone: tuple[Wish, ...] = ("workers",) if stored and table.alone is None else more_alone
        assert table.latest is not None
        outcome = stored or both or judge(table.latest, None, tolerances)
        return Decided(_uncleared(outcome, old_side, stored, old_code), (*more_of_both, *lone))
    if stored and baseline and stored.reason != CHANGED and (shared := _shared_slowdown(table, stored, baseline)):
        lone = ("workers",) if table.alone is None else ()
        return Decided(shared, lone if shared.verdict == "regressed" else (*lone, *more_of_both))
    if baseline and (names := changed_variables(baseline.source, both.measurement.source)):
        both = _noted(both, f"Both sides ran with the current {some(names)}, not with the baseline's.")
    return Decided(both, more_of_both)


def both_sides(table: Table, tolerances: Tolerances, against: str, baseline: Baseline | None) -> Outcome | None:
    """The outcome of the pairs. A loss that the baseline carries counts against the new side here too."""
    if not (table.old and table.new):
        return None
    old = Baseline(**asdict(table.old), carried=baseline.carried if baseline else {})
    outcome = judge(table.new, old, tolerances, paired=True)
    return replace(outcome, paired=Paired(len(old.processes), against)) if outcome.reference else outcome


def against_its_baseline(table: Table, baseline: Baseline, tolerances: Tolerances) -> Outcome:
    """The old side's times against the stored times of the same code.

    Taking turns delays the first token. If no worker ran alone to show by how much, `_TURN_US` is subtracted.
    """
    assert table.old is not None

    def sooner(trial: Trial) -> Trial:
        first, *rest = trial.waits_us
        return trial if trial.turn is None else replace(trial, waits_us=(max(first - _TURN_US, first // 2), *rest))

    processes = tuple(replace(each, trials=tuple(map(sooner, each.trials))) for each in table.old.processes)
    return judge(table.old if table.alone else replace(table.old, processes=processes), baseline, tolerances)


def _needs_old_code(stored: Outcome, baseline: Baseline | None, records: bool, *, is_asked: bool) -> bool:
    """Whether to run the baseline's code.

    Memory, errors and answers repeat, so they need no confirmation. A changed time does, however sure it looks.
    """
    if baseline is None:
        return False
    if stored.reason == CHANGED:
        return answers.may_follow_the_clock(baseline, stored.measurement)
    times = [METRICS[name].is_timing for name, each in stored.metrics.items() if each.verdict == stored.verdict]
    if (stored.reason == "slower" and all(times)) or (stored.verdict == "improved" and any(times)):
        return True
    if records:  # An update replaces a noisy baseline only once pairs have ruled out a slowdown.
        return stored.verdict == "inconclusive" and renewal.is_steadier(stored.measurement, baseline, stored.tolerances)
    if stored.verdict == "regressed":
        return is_asked or bool(comparability.other_hardware(baseline, stored.measurement))
    is_compared = is_asked and stored.verdict in ("pass", "improved")
    return is_compared or stored.verdict == "inconclusive" or stored.reason == comparability.RECOUNTED


def _uncleared(outcome: Outcome, old_side: OldSide, stored: Outcome | None, old_code: OldCode) -> Outcome:
    """The outcome when the pairs gave no verdict, or an obstacle keeps them from giving a pass."""
    is_green = outcome.verdict in ("pass", "improved")
    if old_side.obstacle is None or (is_green and stored and old_code != "always"):
        return outcome
    if stored is None:
        message = (
            f"No regression shows between the two sides, but {old_side.obstacle}" if is_green else old_side.obstacle
        )
        is_unguarded = is_green or outcome.verdict == "new"
        return (
            replace(outcome, verdict="inconclusive", reason="no_old_side", message=message) if is_unguarded else outcome
        )
    if is_green:
        outcome = replace(
            outcome,
            verdict="inconclusive",
            reason="no_old_side",
            message="The old and the new code could not be compared.",
        )
    return _noted(outcome, f"Running the baseline's code cannot rule out a regression: {old_side.obstacle}")


def _shared_slowdown(table: Table, stored: Outcome, baseline: Baseline) -> Outcome | None:
    """The outcome if both sides are slower than the stored times, on the baseline's own machine. Otherwise `None`.

    The cause is then something that they share, such as a variable. Taking turns can cost a little by itself, so the
    worker that ran alone must look slower too, and one of the two comparisons must be sure.
    """
    old, new = table.old, table.new
    if not (old and new and stored.reference and looks_worse(stored.metrics)) or comparability.other_hardware(
        baseline, new
    ):
        return None
    then = against_its_baseline(table, baseline, stored.tolerances)
    if not (looks_worse(then.metrics) and (then.reason in ("slower", "unconfirmed") or stored.verdict == "regressed")):
        return None
    now = stored if stored.verdict == "regressed" else judge(new, baseline, stored.tolerances)
    could_name_none = baseline.source is None or baseline.source.variables is None
    has_cause = changed_variables(baseline.source, new.source) or could_name_none
    if now.verdict == "regressed" and has_cause and is_as_it_was(baseline.processes, new.processes):
        return _noted(now, "The baseline's own code is as slow now, so both sides share the cause.")
    message = (
        "The new code is no slower than the baseline's own code, but both are now slower than the recorded times. "
        "Suspect the machine, a variable or a system library."
    )
    return replace(now, verdict="inconclusive", reason="both_slower", message=message, needs_more=False)


def _noted(outcome: Outcome, note: str) -> Outcome:
    return replace(outcome, notes=(*outcome.notes, note))
