"""One step of a search: one worker if its answers or its work tell the ends apart, and else a comparison of times."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pytest_llmperf.bisect.answers import TOO_NOISY
from pytest_llmperf.bisect.scale import Scale
from pytest_llmperf.judge import answers
from pytest_llmperf.judge.figures import is_gross
from pytest_llmperf.records.answers import CHANGED
from pytest_llmperf.records.measurement import Key
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.comparison import Comparison
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import SideLog

# Workers of each side in a quick step. A careful step may take twice as many.
_MOST_WORKERS = 4
# The time for turns beyond the minimum. A large slowdown needs no more, and starting workers takes far longer.
_QUICK_BUDGET_S = 0.5

Run = Callable[[Plan, bool], Comparison]
"""Runs the side that is being tried. Its second argument says whether the good side runs too."""


def take(settings: Settings, scale: Scale, run: Run, *, quick: bool) -> bool | str:
    """Whether the side is slow, or why there is no answer."""
    key = scale.outcome.key
    if scale.follows_answers or (quick and scale.has_telling_work):
        if not (counted := (comparison := run(counting(settings, scale), False)).new_of(key)):
            return _cannot_run(comparison.new, key)
        if scale.follows_answers:
            found = answers.compare(scale.fast, counted)
            return found.changed if found.metric else "its answers cannot be compared"
        if (verdict := scale.is_slow_by_work(counted)) is not None:
            return verdict
    most = _MOST_WORKERS * (2 - quick)
    budget_s = _QUICK_BUDGET_S if quick and settings.budget_s is None else settings.budget_s
    plan = Plan(
        replace(settings, processes=min(most, settings.processes or most), budget_s=budget_s),
        uses_baselines=False,
        only=scale.gate,
        first_workers=2 - quick,
        matters=lambda outcome: outcome.key == key and scale.is_slow(outcome, final=False) is None,
    )
    comparison = run(plan, True)
    if not (comparison.old_of(key) and comparison.new_of(key)):
        return _cannot_run(comparison.old if key in comparison.new.measured else comparison.new, key)
    verdict = scale.is_slow(next(each for each in comparison.outcomes if each.key == key), final=True)
    return TOO_NOISY if verdict is None else verdict


def counting(settings: Settings, scale: Scale) -> Plan:
    return Plan(replace(settings, processes=1), records=True, uses_baselines=False, only=scale.gate, trials=1)


def first_pairs(outcomes: Sequence[Outcome]) -> int | None:
    """How many pairs of workers to start with, to confirm the slowdown in these outcomes."""
    if any(each.reason == CHANGED for each in outcomes):
        return 1
    return 2 if any(is_gross(each.metrics) for each in outcomes) else None


def in_words(verdict: bool | str, scale: Scale) -> str:
    words = ("same answers", "other answers") if scale.follows_answers else ("fast", "slow")
    return words[verdict] if isinstance(verdict, bool) else f"skipped, since {verdict}"


def _cannot_run(log: SideLog, key: Key) -> str:
    return f"it cannot run: {log.why_not(key[0]).splitlines()[0]}"
