"""From a confirmed slowdown to confirmed culprits."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from pytest_llmperf.bisect import step
from pytest_llmperf.bisect.answers import Answer, Culprit
from pytest_llmperf.bisect.scale import Scale
from pytest_llmperf.bisect.search import Boundary, find_boundaries
from pytest_llmperf.bisect.search_runner import SearchRunner, Steps
from pytest_llmperf.explain import differences
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.records.work import PHASES
from pytest_llmperf.runner.comparison import Comparison

_MOST_SEARCHES = 6
# Releases tried beyond what bisection needs, to see a slowdown that went away: so many, or for so long.
_FEWEST_SPARE_STEPS, _MOST_SPARE_STEPS = 6, 40
_SPARE_S = 75
# Of the whole slowdown, the least that is worth a search of its own.
_NOTABLE_REST = 0.15
_MOST_OF_IT = 0.6


def trace(runner: SearchRunner, good: Packages, bad: Packages, comparison: Comparison, answer: Answer) -> None:
    """Another search follows for a test that the culprit does not explain, and for what it leaves of the slowdown."""
    waiting = [(good, bad, comparison, comparison.regressed)]
    for _ in range(_MOST_SEARCHES):
        if not waiting:
            return
        good, bad, comparison, regressed = waiting.pop(0)
        scale = Scale.of(comparison, regressed)
        boundaries, outcomes = _search(runner, scale, good, bad, [outcome.key for outcome in regressed])
        explained = {scale.outcome.key, *(outcome.key for outcome in outcomes)}
        if others := [outcome for outcome in regressed if outcome.key not in explained]:
            waiting.append((good, bad, comparison, others))
        if not outcomes:
            answer.suspects += [change for boundary in boundaries for change in boundary.changes]
        elif all(
            [boundary.changes for boundary in boundaries] != [boundary.changes for boundary in each.boundaries]
            for each in answer.culprits
        ):
            python, root = runner.session.builder.environments.interpreter.version, runner.session.settings.root
            blamed = (
                None if scale.follows_answers else _blamed(runner, boundaries[-1], scale.fast, outcomes[0].measurement)
            )
            answer.culprits.append(
                Culprit(boundaries, outcomes, dict(runner.reasons), runner.unlisted, python, root, blamed)
            )
            if scale.place_of(outcomes[0]) < 1 - _NOTABLE_REST:
                waiting += _rests(runner, scale, [(good, boundaries[0].fast), (boundaries[-1].slow, bad)])


def _blamed(runner: SearchRunner, boundary: Boundary, fast: Measurement, slow: Measurement) -> str | None:
    """No run can separate packages that move only together, but the counted work shows whose modules grew."""
    if not (fast.work and slow.work and boundary.changes[1:]):
        return None
    catalogue, owners = runner.session.builder.environments.catalogue, dict[str, str]()
    for change in boundary.changes:
        paths = catalogue.get(change.package, change.new).paths if change.new else ()
        owners |= {re.split("[/.]", path)[0]: change.package for path in paths}
    growth = defaultdict[str | None, float](float)
    for phase in PHASES:
        steps = len(slow.trials[0].waits_us) - 1 if phase == "decode" else 1
        for row in differences.grown(fast.work.modules, slow.work.modules, phase, least=0):
            growth[owners.get(row.name.partition(".")[0])] += steps * row.amount
    return next((name for name, amount in growth.items() if amount > _MOST_OF_IT * sum(growth.values())), None)


def _search(
    runner: SearchRunner, scale: Scale, good: Packages, bad: Packages, keys: Collection[Key]
) -> tuple[list[Boundary], list[Outcome]]:
    """The boundaries and what regressed across them, which is nothing if they could not be confirmed."""
    lead = scale.outcome.key
    spare = min(_MOST_SPARE_STEPS, max(_FEWEST_SPARE_STEPS, int(_SPARE_S / (runner.session.step_s or _SPARE_S))))
    boundaries: list[Boundary] = []
    for quick in (True, False):
        boundaries = find_boundaries(Steps(runner, scale, good, bad, quick), good, bad, spare)
        confirmed = [
            _regressed(runner, boundary, scale, keys if boundary is boundaries[-1] else [lead])
            for boundary in boundaries
        ]
        if all(confirmed):
            return boundaries, confirmed[-1]
        runner.session.progress(
            "the suspected release was not confirmed, so "
            + ("searching again with more processes" if quick else "trying a wider range of releases")
        )
    # A slowdown that crept in over several releases shows only across them.
    for wider in boundaries[0].wider if len(boundaries) == 1 else ():
        if outcomes := _regressed(runner, wider, scale, keys):
            return [wider], outcomes
    return boundaries, []


def _regressed(runner: SearchRunner, boundary: Boundary, scale: Scale, keys: Collection[Key]) -> list[Outcome]:
    """What regresses across a boundary, led by the measurement that the search follows. Empty if that one does not."""
    lead = scale.outcome.key
    comparison = runner.confirm(boundary.fast, boundary.slow, keys, first_pairs=step.first_pairs([scale.outcome]))
    found = sorted(comparison.regressed, key=lambda outcome: outcome.key != lead)
    return found if found and found[0].key == lead else []


def _rests(
    runner: SearchRunner, scale: Scale, ranges: Iterable[tuple[Packages, Packages]]
) -> Iterator[tuple[Packages, Packages, Comparison, list[Outcome]]]:
    """The ranges that hold a further slowdown. A comparison ends as soon as the slowdown looks too small."""
    for old, new in ranges:
        if old != new:
            found = runner.confirm(old, new, [scale.outcome.key], lambda each: scale.place_of(each) >= _NOTABLE_REST)
            if found.regressed:
                yield old, new, found, found.regressed
