"""`llmperf bisect --among`: the first slow one of an ordered list of sides, such as the builds of a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from pytest_llmperf.bisect import step
from pytest_llmperf.bisect.scale import Scale
from pytest_llmperf.bisect.search import close_in
from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.comparison import Comparison, ids_of
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.sides import Side


@dataclass
class Among:
    names: Sequence[str]
    ends: Sequence[Outcome]
    """The last side compared with the first."""
    boundary: tuple[int, int] | None = None
    """The places of the last fast one and the first slow one."""
    outcomes: Sequence[Outcome] = ()
    """What regressed across the boundary."""
    skipped: dict[int, str] = field(default_factory=dict)


def search(session: Session, specs: Sequence[Spec]) -> Among:
    names, last = names_of(specs), len(specs) - 1
    side = cache(lambda place: Side(session.builder.build(specs[place], specs[0 if place else last])))
    comparison = session.compare(side(0), side(last))
    comparison.require_both("first", "last")
    answer = Among(names, comparison.outcomes)
    if not comparison.regressed:
        return answer
    scale = Scale.of(comparison, comparison.regressed)
    tests = ids_of([scale.outcome.key])

    def is_slow(place: int, *, quick: bool) -> bool | None:

        def run(plan: Plan, with_good: bool) -> Comparison:
            return session.run(plan, side(place), tests, f"trying {names[place]}", old=side(0) if with_good else None)

        try:
            session.survey(side(place), collect=False)
            verdict = step.take(session.settings, scale, run, quick=quick)
        except InputError as error:
            verdict = f"it cannot run: {error}"
        session.progress(f"{names[place]}: {step.in_words(verdict, scale)}")
        answer.skipped |= {place: verdict} if isinstance(verdict, str) else {}
        return verdict if isinstance(verdict, bool) else None

    def confirmed(low: int, high: int) -> list[Outcome]:
        """Measures again, since the times that led the search to this pair are biased towards confirming it."""
        if (low, high) == (0, last):
            return comparison.regressed
        keys = [each.key for each in comparison.regressed]
        plan = session.plan(matters=lambda each: each.key in keys, first_workers=step.first_pairs([scale.outcome]))
        title = f"confirming {names[high]} against {names[low]}"
        return session.run(plan, side(high), ids_of(keys), title, old=side(low)).regressed

    for quick in (True, False):
        pairs = close_in(partial(is_slow, quick=quick), 0, last)
        # A slowdown that crept in over several shows only across them.
        for pair in pairs[-1:] if quick else reversed(pairs):
            if outcomes := confirmed(*pair):
                answer.boundary, answer.outcomes = pair, outcomes
                return answer
    return answer


def names_of(specs: Sequence[Spec]) -> list[str]:
    """A command is named by the words that the others lack. That also leaves out an API key, which all share."""
    shared = set.intersection(*({*(spec.prefix or ())} for spec in specs))
    own = [" ".join(word for word in spec.prefix or () if word not in shared) for spec in specs]
    return [scrub(words, is_ours=True) or spec.name for words, spec in zip(own, specs, strict=True)]
