"""What a target answered, in a form that holds no text, and how far two such answers lie apart."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from pytest_llmperf.records.samples import Amount, Count, Record

DRIFT, CHANGED = "answer_drift", "answers_changed"
LIKELIEST = 20
"""How many of each step's likeliest tokens are read. It is enough to include the other side's favourites."""
COSTS_A_NAT = 1000

_COMPARED = 5
# Costs are rounded, so a smaller probability of all other tokens is not known.
_LEAST_REST = 1e-3
_LARGEST_DRIFT = 100.0
# Numbers that move by more than this from call to call differ by more than rounding.
_SAME_NUMBERS = 1e-5

Step = Annotated[tuple[Count, ...], Meta(min_length=2)]
"""A token and its cost, for each of the likeliest in order. A cost is the negative logarithm of a probability."""


class Answers(Record, frozen=True, kw_only=True):
    """A part that is unknown, or that varies from call to call, is left empty."""

    source: Literal["text", "ids", "server", "calls"] = "calls"
    """What gave the answers: a model on our text or on made-up ids, a server on our prompts, or the trials."""
    limit: Amount = 0.01
    gated: bool = False
    """A change fails the test."""
    asked: str | None = None
    """A digest of the tokens that our text became."""
    runs: tuple[tuple[Step, ...], ...] = ()
    """The predictions after each prompt."""
    noise: Amount = 0.0
    """Their drift from a repeat in the same process."""
    word_costs: tuple[Count, ...] = ()
    """The cost of each word of our text that the model was forced to generate."""
    numbers: tuple[Annotated[float, Meta(ge=-1e30, le=1e30)], ...] = ()
    """A few projections of all floating-point numbers."""
    digest: str | None = None
    """A digest of the output other than those numbers."""
    variety: tuple[Amount, Amount] | None = None
    """The lowest and the highest share of an answer's phrases that are no repeats."""
    is_empty: bool = False
    """Every call returned nothing."""


def for_a_baseline(answers: Answers) -> Answers:
    return replace(answers, runs=tuple(tuple(step[: 2 * _COMPARED] for step in run) for run in answers.runs))


def in_common(earlier: Answers | None, later: Answers | None) -> Answers | None:
    """What the answers of two calls, or of two workers, agree on. Only one of them asks a model or a server."""
    if not (earlier and later):
        return earlier or later
    ends = [*(earlier.variety or ()), *(later.variety or ())]
    common = replace(earlier, variety=(min(ends), max(ends)) if ends else None)
    if earlier.source != "calls" or later.source != "calls":
        return common
    is_steady = earlier.numbers and later.numbers and _distance(earlier.numbers, later.numbers) < _SAME_NUMBERS
    return replace(
        common,
        numbers=earlier.numbers if is_steady else (),
        digest=earlier.digest if earlier.digest == later.digest else None,
        is_empty=earlier.is_empty and later.is_empty,
    )


def drift(old: Answers, new: Answers) -> float | None:
    """The mean divergence of the predictions in nats, or else the distance of the numbers."""
    if old.source != new.source:
        return None
    if found := [_divergences(*steps) for steps in _steps_after_the_same_tokens(old, new)]:
        return max(0.0, *map(fmean, zip(*found, strict=True)))
    return _distance(old.numbers, new.numbers) if old.numbers and new.numbers else None


def _steps_after_the_same_tokens(old: Answers, new: Answers) -> Iterator[tuple[Step, Step]]:
    """A server cannot be forced, so its answers compare only until they part."""
    for runs in zip(old.runs, new.runs, strict=False):
        for was, now in zip(*runs, strict=False):
            yield was, now
            if old.source == "server" and was[0] != now[0]:
                break


def _divergences(old: Step, new: Step) -> tuple[float, float]:
    """Among the likeliest tokens of both, and of the old side's against all the rest.

    A token that a side does not list is taken to have changed as little as it can have.
    """
    was, now = (dict(zip(step[::2], step[1::2], strict=False)) for step in (old, new))
    tokens = list(dict.fromkeys([*list(was)[:_COMPARED], *list(now)[:_COMPARED]]))
    before, after = (
        [math.exp(-min(own.get(each, max(*own.values(), other.get(each, 0))) / COSTS_A_NAT, 100)) for each in tokens]
        for own, other in ((was, now), (now, was))
    )
    with_rest = ([*side[:_COMPARED], max(1 - sum(side[:_COMPARED]), _LEAST_REST)] for side in (before, after))
    return _divergence(before, after), _divergence(*with_rest)


def _divergence(old: Sequence[float], new: Sequence[float]) -> float:
    """The Kullback-Leibler divergence, with each side scaled to a sum of one."""
    total = sum(old)
    return sum(was * math.log(was / now) for was, now in zip(old, new, strict=True)) / total + math.log(
        sum(new) / total
    )


def _distance(old: Sequence[float], new: Sequence[float]) -> float:
    """One minus the cosine if the vectors have the same norm, and more if they do not."""
    if len(old) != len(new):
        return _LARGEST_DRIFT
    apart, lengths = math.dist(old, new) ** 2, 2 * math.hypot(*old) * math.hypot(*new)
    return apart and (apart / lengths if apart < _LARGEST_DRIFT * lengths else _LARGEST_DRIFT)
