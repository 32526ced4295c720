"""From a tracer's sites to tables of functions and modules, and to a call tree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_llmperf.measure.work.python_tracer import Function, Site, Tracer
from pytest_llmperf.measure.work.tables import TableBuilder
from pytest_llmperf.records.work import Stacks, Table, with_callees

# A share of a function's time that is worth pointing at.
_NOTABLE = 0.15
_MOST_STACKS = 36


def table(tracer: Tracer, decoded_tokens: int, name: Callable[[Function], str]) -> Table:
    builder = TableBuilder(decoded_tokens)
    for owner, site in _owned(tracer):
        for phase in (0, 1):
            builder.add(name(owner), phase, site.elapsed_ns[phase] / 1e3, site.calls[phase])
    return builder.table()


def details(tracer: Tracer) -> dict[str, str]:
    """For each function, such as "in time.sleep; called from app.answer"."""
    insides: defaultdict[str, Counter[str]] = defaultdict(Counter)
    callers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for owner, site in _owned(tracer):
        insides[str(owner)][site.inside] += sum(site.elapsed_ns)
        callers[str(owner)]["".join(map(str, site.stack[-2:-1]))] += sum(site.elapsed_ns)
    found = {}
    for name, times in insides.items():
        heavy = [inside for inside, time in times.most_common(3) if inside and time >= _NOTABLE * times.total()]
        caller = callers[name].most_common(1)[0][0]
        parts = [f"in {', '.join(heavy)}" if heavy else "", f"called from {caller}" if caller else ""]
        found[name] = "; ".join(filter(None, parts))
    return found


def stacks(passes: Sequence[tuple[Tracer, int]]) -> Stacks:
    """From each pass's tracer and decoded tokens. A small function's time goes to its caller."""
    each_pass = [_own_times(*each) for each in passes]
    own = {path: np.min([each.get(path, np.zeros(2)) for each in each_pass], axis=0) for path in each_pass[-1]}
    whole = with_callees(own)
    total = np.maximum(whole.pop((), 1), 1e-9)
    largest = sorted(whole, key=lambda path: (-max(whole[path] / total), len(path)))[:_MOST_STACKS]
    kept = {path: whole[path] - sum(whole[each] for each in largest if each[:-1] == path) for path in sorted(largest)}
    return tuple(
        (len(path) - 1, path[-1], abs(round(first)), abs(round(later))) for path, (first, later) in kept.items()
    )


def _own_times(tracer: Tracer, decoded_tokens: int) -> dict[tuple[str, ...], Any]:
    found: defaultdict[tuple[str, ...], Any] = defaultdict(lambda: np.zeros(2))
    for _, site in _owned(tracer):
        found[tuple(map(str, site.stack))] += np.divide(site.elapsed_ns, (1e3, 1e3 * max(decoded_tokens, 1)))
    return found


def _owned(tracer: Tracer) -> list[tuple[Function, Site]]:
    """Waiting for a thread that is traced too would count its time twice."""
    return [
        (site.owner, site)
        for site in list(tracer.sites.values())
        if site.owner and not (tracer.threads > 1 and site.inside == "lock.acquire")
    ]
