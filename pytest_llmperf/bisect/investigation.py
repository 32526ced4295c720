"""`llmperf bisect` from start to end: find the two ends, confirm that they differ, and trace the difference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.bisect import step, tracing
from pytest_llmperf.bisect.answers import Answer
from pytest_llmperf.bisect.journal import Journal
from pytest_llmperf.bisect.search_runner import SearchRunner
from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.judge.figures import excess
from pytest_llmperf.machine.packages import changes
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.units import counted
from pytest_llmperf.records.verdicts import Outcome, PackageChange
from pytest_llmperf.runner.comparison import Comparison, ids_of
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_folder import Store


@dataclass
class _End:
    packages: Packages
    left: dict[PackageChange, str] = field(default_factory=dict)
    given: Side | None = None
    """The side as the user described it, where that is more than its packages."""


def investigate(session: Session, good_spec: Spec, bad_spec: Spec) -> Answer:
    bad = _end(session, bad_spec, good_spec, "bad")
    good = _end(session, good_spec, bad_spec, "good") if good_spec.words else None
    question = session.job.args, session.processes, session.tolerance, bad.packages, good and good.packages
    sources = [Path.cwd(), *session.builder.environments.interpreter.other_paths]
    journal = Journal(session.builder.workspace.cache / "searches", question, sources)
    if len(journal):
        session.progress(f"resuming an interrupted search, with the {len(journal)} comparisons that it had made")
    answer = _investigate(SearchRunner(session, journal), good, bad)
    journal.close()
    return answer


def _investigate(runner: SearchRunner, good: _End | None, bad: _End) -> Answer:
    session, environments, stored = runner.session, runner.session.builder.environments, good is None
    tests = session.tests_of(runner.side(bad.packages))
    if not tests:
        raise InputError(f"Nothing was measured on the bad side: {runner.side(bad.packages).log.why_not()}")
    store, doubtful = Store(Path(session.settings.baselines)), list[Outcome]()
    if good is None:
        once = session.plan(settings=replace(session.settings, processes=1, budget_s=session.settings.budget_s or 0.0))
        first = runner.run(once, bad.packages, None, tests, "measuring the bad side", "once")
        recorded, doubtful = _recorded(store, first)
        good, tests = _End(*environments.rebuilt(recorded)), ids_of(each.key for each in doubtful)
    for end in (good, bad):
        environments.resolver.tolerate(end.packages)
    answer = Answer(changes(good.packages, bad.packages), good.left | bad.left)
    if answer.changed:
        comparison = _confirm_ends(runner, good, bad, tests, doubtful, answer)
        answer.ends = comparison.outcomes
        if comparison.regressed:
            tracing.trace(runner, good.packages, bad.packages, comparison, answer)
            return answer
    if good.given or bad.given:
        comparison = session.compare(*(end.given or runner.side(end.packages) for end in (good, bad)))
        comparison.require_both("good", "bad")
        answer.otherwise = [(outcome, comparison.old_of(outcome.key)) for outcome in comparison.outcomes]
        answer.against = "the good side"
    elif stored:
        outcomes = runner.run(
            session.plan(), bad.packages, None, tests, "comparing with the baseline", "stored"
        ).outcomes
        answer.otherwise = [(outcome, _baseline_of(outcome.measurement, store)) for outcome in outcomes]
    return answer


def _end(session: Session, spec: Spec, other: Spec, name: str) -> _End:
    builder = session.builder
    if not (spec.python or spec.ref or spec.prefix):
        return _End(builder.packages(spec, other))
    side = Side(builder.build(spec, other))
    if not session.survey(side, collect=False)[0]:
        raise InputError(f"The {name} side cannot run: {side.log.why_not()}")
    if spec.python and (theirs := Interpreter.at(spec.python)).abi == builder.environments.interpreter.abi:
        builder.environments.catalogue.offer(theirs.distributions.values())
    return _End(*builder.environments.rebuilt(side.log.packages), side)


def _recorded(store: Store, first: Comparison) -> tuple[Packages, list[Outcome]]:
    """The packages of the baseline that the first process is furthest from, and the measurements in doubt."""
    if not first.new.measured:
        raise InputError(f"Nothing was measured on the bad side: {first.new.why_not()}")
    lists: dict[Key, Packages] = {}
    for outcome in first.outcomes:
        baseline = _baseline_of(outcome.measurement, store)
        if baseline and outcome.measurement.processes and (packages := store.packages(baseline.environment)):
            lists[outcome.key] = packages
    if not lists:
        raise InputError(
            f"There is no baseline of these tests in {store.folder} to take the good packages from. "
            "Name a version without the regression, such as: --good transformers==4.52.4"
        )
    outcomes = [outcome for outcome in first.outcomes if outcome.key in lists]
    doubtful = [outcome for outcome in outcomes if outcome.verdict not in ("pass", "improved")] or outcomes
    return lists[max(doubtful, key=lambda each: excess(each.metrics)).key], doubtful


def _baseline_of(measurement: Measurement, store: Store) -> Measurement | None:
    """This machine's baseline, or else that of any other machine."""
    own = measurement.machine and store.find(measurement.key, measurement.machine)
    return own or next(iter(store.on_any_machine(measurement.key)), None)


def _confirm_ends(
    runner: SearchRunner, good: _End, bad: _End, tests: Sequence[str], doubtful: Sequence[Outcome], answer: Answer
) -> Comparison:
    """Where a first process has left some measurements `doubtful`, only those matter."""
    session, keys = runner.session, [each.key for each in doubtful]
    plan = session.plan(
        matters=lambda each: not keys or each.key in keys,
        ends_at_first_red=True,
        first_workers=step.first_pairs(doubtful),
    )

    def confirm() -> Comparison:
        return runner.run(
            plan,
            bad.packages,
            good.packages,
            tests,
            "confirming the bad side against the good side",
            "confirming",
        )

    session.progress(f"checking {counted(len(answer.changed), 'changed package')} with {counted(len(tests), 'test')}")
    comparison = confirm()
    added = [change for change in answer.changed if change.old is None]
    if not comparison.before and added:
        # Today's code may import a package that the good side never had.
        answer.left |= dict.fromkeys(added, "the tests do not run with the added packages taken away")
        good.packages = bad.packages | good.packages
        session.builder.environments.resolver.tolerate(good.packages)
        answer.changed = changes(good.packages, bad.packages)
        if not answer.changed:
            return Comparison()
        comparison = confirm()
    comparison.require_both("good", "bad")
    return comparison
