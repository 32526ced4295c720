"""Unless the stored times are surely fine or nothing has changed, the old code is run too, and pairs decide."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.environments.builds import Build
from pytest_llmperf.judge import comparability, renewal
from pytest_llmperf.judge.decide import looks_worse
from pytest_llmperf.judge.machine_state import is_as_it_was
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine.source import changed_variables
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import MetricVerdict, Outcome
from pytest_llmperf.runner import obstacles, unguarded
from pytest_llmperf.runner.comparison import Against
from pytest_llmperf.runner.goals import Check, Next, Update
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.old_sides import OldSides, Rebuilt
from pytest_llmperf.runner.series import Series, judge_pairs
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline

# Doubts that further processes may turn into a sure slowdown. Pairs would miss one that both sides share.
_OF_FEW_PROCESSES = ("unconfirmed", "near_tolerance", "too_noisy")
_NOTHING_CHANGED = "it is the code that just ran. Suspect the machine, a variable or a system library."


@dataclass
class _Attempt:
    """To settle one measurement."""

    rebuilt: Rebuilt | None
    obstacle: str | None = None
    """Why pairs cannot run, or cannot clear it."""
    is_setup: bool = False
    """The obstacle is the user's to mend."""
    wants_pair: bool = False


class ConfirmedUpdate(Update):
    """It asks for pairs to confirm a time, and where they let it replace a baseline that was recorded in noise."""

    def __init__(self, settings: Settings, *, asked: bool = False) -> None:
        """If the user has `asked` for pairs, the stored times decide nothing."""
        super().__init__(settings)
        self._asked = asked
        self._installed: Packages = {}
        self._move_to(self.host)

    def _move_to(self, host: Host) -> None:
        super()._move_to(host)
        build = Build(self.settings.build, Path(self.settings.root))
        self.old_sides = OldSides(Path(self.settings.root), self.store, host, build, asked=self._asked)
        self._attempts: dict[Key, _Attempt] = {}

    @property
    def most_pairs(self) -> int:
        return max(self.settings.processes or Against.usual_processes, 2)

    def judge(self, series: Series, packages: Packages) -> Outcome:
        self._installed = packages
        if series.alone is None or series.latest.problem:
            return super().judge(series, packages)
        stored = super().judge(Series(series.tolerances, series.alone), packages)
        attempt = self._attempts.get(stored.key)
        if attempt is None or attempt.rebuilt is None or not (series.old or series.lost_old):
            return self._explained(stored)
        paired = self._by_pairs(attempt, attempt.rebuilt, series, stored)
        if paired is None or (paired.verdict == "inconclusive" and stored.reason == "more_work"):
            return self._explained(stored)
        return replace(paired, measurement=series.alone) if self.settings.update else paired

    def takes(self, key: Key, old: Side) -> bool:
        attempt = self._attempts.get(key)
        return bool(attempt and attempt.wants_pair and attempt.rebuilt and attempt.rebuilt.side is old)

    def wants_count(self, outcome: Outcome) -> bool:
        return outcome.key in self._attempts or super().wants_count(outcome)

    def decide(self, outcomes: Sequence[Outcome], number: int) -> Next:
        doubts = [each for each in outcomes if self._is_doubt(each) or each.key in self._attempts]
        has_failed = any(
            self.fails(each) and (each.paired or each not in doubts) and not each.suspect for each in outcomes
        )
        if has_failed and not self._asked:
            return Next(outcomes)
        begun = any(each.key in self._attempts for each in outcomes)
        if not begun and self._wants_stored(outcomes, number):
            return Next(outcomes, again=True)
        for outcome in doubts:
            attempt = self._attempts[outcome.key] = self._attempts.get(outcome.key) or self._begin(outcome)
            if attempt.wants_pair and attempt.rebuilt:
                return Next(outcomes, again=True, old=attempt.rebuilt.side)
        outcomes = [self._explained(each) for each in outcomes]
        return Next(outcomes, again=self.wants_more([each for each in outcomes if not each.paired], number))

    def fails(self, outcome: Outcome) -> bool:
        attempt = self._attempts.get(outcome.key)
        is_unguarded = (
            attempt and attempt.is_setup and not outcome.paired and outcome.verdict in ("inconclusive", "new")
        )
        return super().fails(outcome) or bool(is_unguarded and (self.settings.strict or self._asked))

    def progress(self, number: int, tests: Sequence[str], pairs: int | None) -> str | None:
        if pairs is None:
            return super().progress(number, tests, pairs)
        return f"running the baseline's code too: pair {pairs} of at most {self.most_pairs}, for {len(tests)} in doubt"

    def _is_doubt(self, outcome: Outcome) -> bool:
        if _is_sure_of_a_time(outcome):
            return bool(self.references(outcome.measurement))
        baseline = self._reference(outcome) if outcome.verdict == "inconclusive" else None
        return baseline is not None and renewal.is_steadier(outcome.measurement, baseline, outcome.tolerances)

    def _wants_stored(self, outcomes: Sequence[Outcome], number: int) -> bool:
        return self.wants_more(outcomes, number)

    def _reference(self, outcome: Outcome) -> Baseline | None:
        """This machine's baseline, or else the one of the same work that was committed last."""
        alike = self.references(outcome.measurement)
        return self.old_sides.last_committed(alike) if alike[1:] else next(iter(alike), None)

    def _begin(self, outcome: Outcome) -> _Attempt:
        baseline = self._reference(outcome)
        if baseline is None:
            return _Attempt(None, "the baselines of other machines are for other work. Record one.")
        try:
            rebuilt = self.old_sides.rebuild(baseline, outcome.measurement, self._installed)
        except InputError as error:
            return _Attempt(None, str(error), is_setup=True)
        attempt, run = _Attempt(rebuilt), outcome.measurement
        self._note_obstacle(attempt, next(rebuilt.shared_changes(run, run if rebuilt.built.is_todays else None), None))
        is_timed = outcome.reference is not None and outcome.reason != "nothing_to_compare"
        if is_timed and not (attempt.obstacle or self._asked) and rebuilt.is_repeated_by(run):
            attempt.obstacle = _NOTHING_CHANGED
        # With an obstacle pairs can only give red, which takes a difference between the sides.
        is_futile = attempt.obstacle and (rebuilt.built.is_todays or outcome.reason == "more_work")
        attempt.wants_pair = not is_futile
        return attempt

    def _by_pairs(self, attempt: _Attempt, rebuilt: Rebuilt, series: Series, stored: Outcome) -> Outcome | None:
        """`None` if they leave it to the stored times."""
        if series.lost_old or not (series.old and series.new):
            why = rebuilt.side.account.why_not(stored.id).strip().splitlines()
            attempt.obstacle = attempt.obstacle or (
                f"the old side could not run the test: {' '.join(dict.fromkeys([why[0], why[-1].strip()]))}"
            )
            attempt.is_setup, attempt.wants_pair = True, False
            return None
        baseline = rebuilt.baseline
        outcome = judge_pairs(series, stored.tolerances, rebuilt.name, carried=baseline.carried)
        outcome = replace(outcome, **self.evidence(baseline, stored.measurement, self._installed))
        if outcome.code and rebuilt.built.code.checkout.commit:
            outcome = replace(outcome, code=replace(outcome.code, old_commit=rebuilt.built.code.checkout.commit))
        attempt.wants_pair = outcome.suspect and len(series.old.processes) < self.most_pairs
        found = [
            *obstacles.not_old(rebuilt.side, series.old, series.new, self._installed),
            *rebuilt.shared_changes(series.new, series.old),
        ]
        if not (baseline.source and baseline.source.whole_tree):
            found += obstacles.unchecked_builds(rebuilt.side, series.old, self.settings.baselines, baseline.source)
        self._note_obstacle(attempt, next(iter(found), None))
        if rebuilt.built.unchecked and not attempt.obstacle and _is_beyond_the_gate(stored, baseline):
            attempt.obstacle = (
                f"{rebuilt.built.unchecked}, and the times are beyond the tolerance. "
                "Compare with a commit that you trust: pytest --llmperf-against=git:REF"
            )
        if outcome.verdict == "regressed" or attempt.obstacle:
            return outcome if outcome.verdict == "regressed" else None
        if shared := _shared_slowdown(baseline, stored, series.old, series.new):
            attempt.wants_pair &= shared.verdict != "regressed"
            return replace(shared, changed=outcome.changed, code=outcome.code)
        if names := changed_variables(baseline.source, series.new.source):
            note = f"Both sides ran with today's {some(names)}, which the baseline had otherwise."
            return replace(outcome, notes=(*outcome.notes, note))
        return outcome

    def _note_obstacle(self, attempt: _Attempt, obstacle: str | None) -> None:
        attempt.obstacle = obstacle
        attempt.is_setup = bool(obstacle and attempt.rebuilt and attempt.rebuilt.built.code.strays)

    def _explained(self, outcome: Outcome) -> Outcome:
        attempt = self._attempts.get(outcome.key)
        if attempt is None or attempt.obstacle is None or outcome.paired:
            return outcome
        if attempt.obstacle == _NOTHING_CHANGED and outcome.verdict == "regressed":
            return outcome
        note = f"Running the baseline's code cannot settle it: {attempt.obstacle}"
        if outcome.verdict in ("pass", "improved"):
            if not self._asked:
                return outcome
            outcome = replace(outcome, verdict="inconclusive", reason="no_old_side", message="No pair gave a verdict.")
        return replace(outcome, notes=tuple(dict.fromkeys((*outcome.notes, note))))


class ConfirmedCheck(ConfirmedUpdate, Check):
    def may_end_early(self, outcome: Outcome) -> bool:
        """Also where pairs will decide, whatever further trials show."""
        is_left_to_pairs = self._asked or (outcome.reason == "host_drifts" and not outcome.suspect)
        return is_left_to_pairs or super().may_end_early(outcome)

    def _is_doubt(self, outcome: Outcome) -> bool:
        if self._asked and outcome.verdict in ("pass", "improved", "regressed"):
            return True
        if (
            outcome.verdict == "inconclusive"
            or outcome.reason == comparability.RECOUNTED
            or _is_sure_of_a_time(outcome)
        ):
            return True
        run = outcome.measurement
        own = self.baselines(run.key, run.machine)[0] if outcome.verdict == "regressed" else None
        return bool(own and comparability.other_hardware(own, run))

    def _wants_stored(self, outcomes: Sequence[Outcome], number: int) -> bool:
        metrics = (metric for outcome in outcomes if outcome.suspect for metric in outcome.metrics.values())
        return any(map(_may_turn_red, metrics)) and not self._asked and number < self.most_processes


def _is_sure_of_a_time(outcome: Outcome) -> bool:
    """Memory, errors and lost output repeat, and need no second round."""
    sure = [METRICS[name].is_timing for name, each in outcome.metrics.items() if each.verdict == outcome.verdict]
    if outcome.verdict == "regressed":
        return outcome.reason in ("slower", "more_work") and all(sure)
    return outcome.verdict == "improved" and any(sure)


def _shared_slowdown(baseline: Baseline, stored: Outcome, old: Measurement, new: Measurement) -> Outcome | None:
    """If on the baseline's own machine its own code is slower than it was, an input that both sides share is.

    Taking turns can cost a little by itself, so the process that ran alone must look slower too. One must be sure.
    """
    if not (stored.reference and looks_worse(stored.metrics)) or comparability.other_hardware(baseline, new):
        return None
    then = judge(old, baseline, stored.tolerances)
    is_sure = then.reason in ("slower", "unconfirmed", "more_work") or stored.verdict == "regressed"
    if not (is_sure and looks_worse(then.metrics)):
        return None
    now = stored if stored.verdict == "regressed" else judge(new, baseline, stored.tolerances)
    could_name_none = baseline.source is None or baseline.source.variables is None
    has_cause = changed_variables(baseline.source, new.source) or could_name_none
    if now.verdict == "regressed" and has_cause and is_as_it_was(baseline.processes, new.processes):
        return replace(
            now, notes=(*now.notes, "The baseline's own code is as slow now, so the cause is one that both share.")
        )
    message = (
        "It is no slower than the baseline's own code, but that is now slower than it was recorded. "
        "Suspect the machine, a variable or a system library."
    )
    return replace(now, verdict="inconclusive", reason="both_slower", message=message, suspect=False)


def _may_turn_red(metric: MetricVerdict) -> bool:
    """Further processes take at most a third off the least slowdown that shows, so half of that is out of reach."""
    least = max(metric.tolerance or 0, (metric.detectable or 0) / 2)
    return metric.reason in _OF_FEW_PROCESSES and (metric.change or 0) > least


def _is_beyond_the_gate(stored: Outcome, baseline: Baseline) -> bool:
    """By the figures as they are, whatever the machine may have added."""
    outcome = judge(stored.measurement, baseline, stored.tolerances)
    if outcome.verdict == "stale":
        outcome = unguarded.before_replacing(outcome, baseline)
    return bool(looks_worse(outcome.metrics))
