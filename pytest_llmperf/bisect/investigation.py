"""`llmperf bisect` from start to end: find the two ends, confirm that they differ, and trace the difference."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from pytest_llmperf.bisect import tracing
from pytest_llmperf.bisect.ab.alternating import Comparison, Tally, against_baselines, baseline_of, ids_of
from pytest_llmperf.bisect.ab.protocol import Request
from pytest_llmperf.bisect.ab.session import Session
from pytest_llmperf.bisect.ab.sides import Sample, Side
from pytest_llmperf.bisect.answers import Answer
from pytest_llmperf.bisect.journal import Journal
from pytest_llmperf.bisect.laboratory import CONFIRMING_STEPS, Laboratory
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.machine.packages import changes
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Packages
from pytest_llmperf.records.verdicts import Outcome, PackageChange
from pytest_llmperf.store.baseline_folder import Store

# Before the releases are known: a usual search of them, and its last pair.
_USUAL_STEPS = 14


@dataclass
class _End:
    packages: Packages
    left: dict[PackageChange, str] = field(default_factory=dict)
    given: Side | None = None
    """The side as the user described it, where that is more than its packages."""


def investigate(session: Session, good_spec: Spec, bad_spec: Spec) -> Answer:
    bad = _end(session, bad_spec, good_spec, "bad")
    good = _end(session, good_spec, bad_spec, "good") if good_spec.words else None
    question = session.pytest_args, session.rules, bad.packages, good and good.packages
    sources = [Path.cwd(), *session.environments.interpreter.other_paths]
    journal = Journal(session.workspace.cache / "searches", question, sources)
    if len(journal):
        session.progress(f"resuming an interrupted search, with the {len(journal)} processes that it had measured")
    answer = _investigate(Laboratory(session, journal), good, bad)
    journal.close()
    return answer


def _investigate(laboratory: Laboratory, good: _End | None, bad: _End) -> Answer:
    session = laboratory.session
    first = laboratory.sampler(bad.packages, "measuring the bad side")(Request(count_work=True))
    if not first.measurements or not first.suite:
        raise InputError(f"Nothing was measured on the bad side: {first.why_not()}")
    store, keys = None, list(first.measurements)
    if good is None:
        store = Store(Path(first.suite.baselines))
        recorded, keys = _recorded(session, store, first)
        good = _End(*session.environments.rebuilt(recorded))
    for end in (good, bad):
        session.environments.resolver.tolerate(end.packages)
    answer = Answer(changes(good.packages, bad.packages), good.left | bad.left)
    if answer.changed:
        comparison = _confirm_ends(laboratory, good, bad, keys, first, answer)
        answer.ends = comparison.outcomes
        if comparison.regressed:
            tracing.trace(laboratory, good.packages, bad.packages, comparison, answer)
            return answer
    if good.given or bad.given:
        old, new = (end.given or session.side_with(end.packages) for end in (good, bad))
        comparison, answer.against = session.compare(old, new, names=("good", "bad")), "the good side"
        comparison.require_both("good", "bad")
        answer.otherwise = [(outcome, comparison.old.get(outcome.key)) for outcome in comparison.outcomes]
    elif store:
        laboratory.steps_left = 2
        sampler, samples = (
            laboratory.sampler(bad.packages, "comparing with the baseline"),
            laboratory.tally(bad.packages).samples,
        )
        outcomes = against_baselines(sampler, list(samples), store, session.rules).outcomes
        answer.otherwise = [(outcome, baseline_of(outcome.measurement, store)) for outcome in outcomes]
    return answer


def _end(session: Session, spec: Spec, other: Spec, name: str) -> _End:
    if not (spec.python or spec.ref or spec.prefix):
        return _End(session.packages(spec, other))
    side = session.side(spec, other)
    survey = session.sample(side, Request(tests=()))
    if survey.suite is None:
        raise InputError(f"The {name} side cannot run: {survey.why_not()}")
    if spec.python and (theirs := Interpreter.at(spec.python)).abi == session.environments.interpreter.abi:
        session.environments.catalogue.offer(theirs.distributions.values())
    return _End(*session.environments.rebuilt(survey.suite.packages), side)


def _recorded(session: Session, store: Store, sample: Sample) -> tuple[Packages, list[Key]]:
    """The packages of the baseline that the sample is furthest from, and the measurements in doubt."""
    lists: dict[Key, Packages] = {}
    for key, measurement in sample.measurements.items():
        baseline = baseline_of(measurement, store)
        if baseline and (packages := store.packages(baseline.environment)):
            lists[key] = packages
    if not lists:
        raise InputError(
            f"There is no baseline of these tests in {store.folder} to take the good packages from. "
            "Say where it was fast, such as: --good transformers==4.52.4"
        )
    outcomes = [session.rules.judge_stored(Tally([sample]), store, key) for key in lists]
    doubtful = [outcome for outcome in outcomes if outcome.verdict not in ("pass", "improved")] or outcomes
    return lists[max(doubtful, key=_worst_change).key], [outcome.key for outcome in doubtful]


def _worst_change(outcome: Outcome) -> float:
    return max(((each.change or 0) - (each.tolerance or 0) for each in outcome.metrics.values()), default=0)


def _confirm_ends(
    laboratory: Laboratory, good: _End, bad: _End, keys: list[Key], first: Sample, answer: Answer
) -> Comparison:
    def confirm() -> Comparison:
        laboratory.steps_left = CONFIRMING_STEPS + math.ceil(math.log2(len(answer.changed))) + _USUAL_STEPS
        return laboratory.confirm(
            good.packages,
            bad.packages,
            keys,
            titles=("the good side", "the bad side"),
            first_new=first,
            enough=lambda settled: any(outcome.verdict == "regressed" for outcome in settled),
        )

    laboratory.session.progress(f"packages that differ: {len(answer.changed)}; tests to follow: {len(ids_of(keys))}")
    comparison = confirm()
    added = [change for change in answer.changed if change.old is None]
    if not comparison.outcomes and added:
        # Today's code may import a package that the good side never had.
        answer.left |= dict.fromkeys(added, "the tests do not run with the added packages taken away")
        good.packages = bad.packages | good.packages
        laboratory.session.environments.resolver.tolerate(good.packages)
        answer.changed = changes(good.packages, bad.packages)
        if not answer.changed:
            return comparison
        comparison = confirm()
    comparison.require_both("good", "bad")
    return comparison
