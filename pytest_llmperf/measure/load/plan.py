"""The arguments of `under_load()`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pytest_llmperf.records.errors import InputError, unknown_name
from pytest_llmperf.records.limits import (
    MAX_LEVELS,
    MAX_RATE,
    MAX_REQUESTS,
    MAX_USERS,
    MAX_WAIT_US,
    positive_number,
    whole_number,
)
from pytest_llmperf.records.load import SLO_METRICS
from pytest_llmperf.records.measurement import Level

__tracebackhide__ = True

ALONE = 3
"""This many requests are sent one at a time before the load starts."""
_DEFAULT_BUDGET_S = 10.0
# With a failure rate of 5%, 40 requests include a failure in 87% of runs.
_FEWEST_REQUESTS = 40
_FEWEST_EACH = 3
_RAMP_SHARE = 0.1


@dataclass(frozen=True)
class LoadPlan:
    level: Level
    requests: int | None
    """The number of counted requests. By default, as many as fit in the budget."""
    slo: Mapping[str, float]
    budget_s: float
    length: float = 1
    """The mean number of requests in an arrival, which may be a whole conversation. The methods count arrivals."""
    longest: int = 1

    @property
    def arrivals_per_second(self) -> float:
        return (self.level.rate or 0) / self.length

    def fewest(self, prompts: int) -> int:
        if self.requests:
            return math.ceil(self.requests / self.length)
        in_budget = round(self.arrivals_per_second * self.budget_s)
        for_each = math.ceil(_FEWEST_EACH / self.length) * max(self.level.users or 0, prompts)
        count = max(math.ceil(_FEWEST_REQUESTS / self.length), for_each, in_budget)
        return min(count + -count % prompts, self.most)

    @property
    def most(self) -> int:
        return int(MAX_REQUESTS / self.length)

    def ramp(self, requests: int) -> int:
        """The number of uncounted arrivals that bring the load up."""
        return self.level.users or max(2, round(_RAMP_SHARE * requests))

    def most_sent(self, warmup: int | None) -> int:
        """Requests in one process, given `requests`. Each user also sends one to keep the load up until the end."""
        first_tries = ALONE + 1
        alone = first_tries + (ALONE - 1 if warmup is None else warmup)
        counted = self.fewest(1)
        return alone + self.longest * (self.ramp(counted) + counted + max((self.level.users or 0) - 1, 0))

    @property
    def declared(self) -> dict[str, Any]:
        given = {"users": self.level.users, "rate": self.level.rate, "requests": self.requests, "slo": dict(self.slo)}
        return {name: value for name, value in given.items() if value}


def parse(
    users: object, rate: object, requests: object, slo: object, name: str | None, budget_s: float | None
) -> list[LoadPlan]:
    """A plan for each level of load, the lightest first."""
    if (users is None) == (rate is None):
        raise InputError(
            "Give users= for a number of concurrent users, or rate= for requests per second, but not both."
        )
    given = rate if users is None else users
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    values = list(islice(given, MAX_LEVELS + 1)) if isinstance(given, Iterable) and is_list else [given]
    if not 0 < len(values) <= MAX_LEVELS:
        raise InputError(f"A list in users= or rate= must have 1 to {MAX_LEVELS} values.")
    curve = (name or "") if is_list else None
    if users is None:
        rates = {positive_number("rate", each, most=MAX_RATE) for each in values}
        levels = [Level(rate=each, curve=curve) for each in sorted(rates)]
    else:
        crowds = {whole_number("users", each, most=MAX_USERS) for each in values}
        levels = [Level(users=each, curve=curve) for each in sorted(crowds)]
    count = None if requests is None else whole_number("requests", requests, most=MAX_REQUESTS)
    plans = [LoadPlan(level, count, _slo(slo), _DEFAULT_BUDGET_S if budget_s is None else budget_s) for level in levels]
    if (lightest := levels[0].rate) and plans[0].fewest(1) / lightest > MAX_WAIT_US / 1e6:
        raise InputError(f"At a rate of {lightest:g}, the run would last over a day. Raise rate=, or lower requests=.")
    return plans


def _slo(given: object) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError('slo must be a dict such as {"ttft_s": 0.5}.')
    for name in given.keys() - SLO_METRICS:
        raise unknown_name("metric in slo:", str(name), SLO_METRICS)
    return {name: positive_number(f"{name} in slo", limit, most=10**6) for name, limit in sorted(given.items())}
