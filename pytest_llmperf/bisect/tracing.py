"""From a confirmed slowdown to confirmed culprits."""

from collections.abc import Collection

from pytest_llmperf.bisect.ab.alternating import Comparison
from pytest_llmperf.bisect.answers import Answer, Finding
from pytest_llmperf.bisect.laboratory import CONFIRMING_STEPS, Laboratory, Steps
from pytest_llmperf.bisect.search import Edge, find_edges
from pytest_llmperf.bisect.steering import Scale, plainness
from pytest_llmperf.records.measurement import Key, Packages
from pytest_llmperf.records.verdicts import Outcome

_MOST_SEARCHES = 6
# Releases tried beyond what bisection needs, to see a slowdown that went away: so many, or for so long.
_FEWEST_SPARE_STEPS, _MOST_SPARE_STEPS = 6, 40
_SPARE_S = 75
# Of the whole slowdown, the least that is worth a search of its own.
_NOTABLE_REST = 0.15


def trace(laboratory: Laboratory, good: Packages, bad: Packages, comparison: Comparison, answer: Answer) -> None:
    """Another search follows for a test that the culprit does not explain, and for what it leaves of the slowdown."""
    waiting = [(good, bad, comparison, comparison.regressed)]
    for _ in range(_MOST_SEARCHES):
        if not waiting:
            return
        good, bad, comparison, regressed = waiting.pop(0)
        lead = max(regressed, key=lambda outcome: max(map(plainness, outcome.metrics.values())))
        fast = comparison.old.get(lead.key)
        assert fast is not None
        scale = Scale(lead, fast)
        edges, outcomes = _search(laboratory, scale, good, bad, [outcome.key for outcome in regressed])
        explained = {lead.key, *(outcome.key for outcome in outcomes)}
        if others := [outcome for outcome in regressed if outcome.key not in explained]:
            waiting.append((good, bad, comparison, others))
        if not outcomes:
            answer.suspects += [change for edge in edges for change in edge.changes]
        elif all([edge.changes for edge in edges] != [edge.changes for edge in each.edges] for each in answer.findings):
            suite, python = comparison.new.samples[0].suite, laboratory.session.environments.interpreter.version
            answer.findings.append(
                Finding(
                    edges, outcomes, dict(laboratory.reasons), laboratory.unlisted, python, suite.root if suite else "."
                )
            )
            for old, new in ((good, edges[0].fast), (edges[-1].slow, bad)):
                if rest := _rest(laboratory, scale, old, new):
                    waiting.append((old, new, rest, rest.regressed))


def _search(
    laboratory: Laboratory, scale: Scale, good: Packages, bad: Packages, keys: Collection[Key]
) -> tuple[list[Edge], list[Outcome]]:
    """The edges and what regressed across them, which is nothing if they could not be confirmed."""
    lead = scale.outcome.key
    spare = min(_MOST_SPARE_STEPS, max(_FEWEST_SPARE_STEPS, int(_SPARE_S / (laboratory.session.process_s or _SPARE_S))))
    edges: list[Edge] = []
    for hasty in (True, False):
        edges = find_edges(Steps(laboratory, scale, good, bad, hasty), good, bad, spare)
        confirmed = [_regressed(laboratory, edge, lead, keys if edge is edges[-1] else [lead]) for edge in edges]
        if all(confirmed):
            return edges, confirmed[-1]
        laboratory.session.progress(
            "the last pair is not confirmed, so "
            + ("searching again, with more processes" if hasty else "trying a wider one")
        )
    # A slowdown that crept in over several releases shows only across them.
    for wider in edges[0].wider if len(edges) == 1 else ():
        if outcomes := _regressed(laboratory, wider, lead, keys):
            return [wider], outcomes
    return edges, []


def _regressed(laboratory: Laboratory, edge: Edge, lead: Key, keys: Collection[Key]) -> list[Outcome]:
    """The lead first, and nothing without it."""
    laboratory.steps_left = CONFIRMING_STEPS
    found = sorted(laboratory.confirm(edge.fast, edge.slow, keys).regressed, key=lambda outcome: outcome.key != lead)
    return found if found and found[0].key == lead else []


def _rest(laboratory: Laboratory, scale: Scale, old: Packages, new: Packages) -> Comparison | None:
    """A further slowdown, if the processes so far suggest one and fresh ones confirm it."""
    key = scale.outcome.key
    before, after = laboratory.tally(old).get(key), laboratory.tally(new).get(key)
    if old == new or before is None or after is None:
        return None
    place, low, _ = scale.by_time(after, before)
    if place < _NOTABLE_REST or low <= 0:
        return None
    laboratory.steps_left = CONFIRMING_STEPS
    comparison = laboratory.confirm(old, new, [key])
    return comparison if comparison.regressed else None
