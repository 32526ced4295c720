"""From a tracer's sites to tables of functions and modules."""

from collections import Counter, defaultdict
from collections.abc import Callable

from pytest_llmperf.measure.work.python_tracer import Function, Site, Tracer
from pytest_llmperf.measure.work.tables import TableBuilder
from pytest_llmperf.records.work import Table

# A share of a function's time that is worth pointing at.
_NOTABLE = 0.15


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
        callers[str(owner)][str(site.caller or "")] += sum(site.elapsed_ns)
    found = {}
    for name, times in insides.items():
        heavy = [inside for inside, time in times.most_common(3) if inside and time >= _NOTABLE * times.total()]
        caller = callers[name].most_common(1)[0][0]
        parts = [f"in {', '.join(heavy)}" if heavy else "", f"called from {caller}" if caller else ""]
        found[name] = "; ".join(filter(None, parts))
    return found


def _owned(tracer: Tracer) -> list[tuple[Function, Site]]:
    """Waiting for a thread that is traced too would count its time twice."""
    return [
        (site.owner, site)
        for site in list(tracer.sites.values())
        if site.owner and not (tracer.threads > 1 and site.inside == "lock.acquire")
    ]
