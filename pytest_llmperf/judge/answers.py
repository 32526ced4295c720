"""Whether both sides give the same answers. Answers repeat, so they need no statistics and compare on any hardware."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from msgspec.structs import replace

from pytest_llmperf.records.answers import CHANGED, COSTS_A_NAT, Answers, drift
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.our_text import OPENING, SEQUEL
from pytest_llmperf.records.verdicts import MetricVerdict

# The limit is at least this many times the drift between two repeats on the old side.
_OVER_NOISE = 3
# A trained model needs fewer nats than this for a word of our text, and random weights need far more.
_TRAINED = 8
# One side is said to predict better if it leads by this many standard errors.
_CLEAR = 2
_WORDS_BEFORE = 5
_UNCHECKED = "The answers are not compared, since"


@dataclass(frozen=True)
class Found:
    """The result of comparing the answers of two sides."""

    lines: tuple[str, ...] = ()
    """The first says what was found, and the others give evidence."""
    changed: bool = False
    fails: bool = False
    is_missing: bool = False
    """The answers must stay the same, but only the old side has any to compare."""
    metric: MetricVerdict | None = None
    """`None` if the answers were not compared."""
    causes: tuple[str, ...] = ()


def compare(before: Measurement, after: Measurement) -> Found:
    old, new = before.answers, after.answers
    if new is None:
        return Found((f"{_UNCHECKED} same_answers is False.",) if after.source else ())
    if old is None:
        return Found((f"{_UNCHECKED} the baseline has none. `llmperf accept` with this test's id records them.",))
    size, limit = drift(old, new), max(new.limit, _OVER_NOISE * old.noise)
    has_digests = old.digest and new.digest and old.source == new.source
    if size is None and not has_digests:
        if new.gated and new.source == "calls" != old.source:
            return Found(
                ("The answers cannot be compared: the target no longer answers the built-in sample text.",),
                is_missing=True,
            )
        return Found((f"{_UNCHECKED} a side gives no probabilities and no output that repeats.",))
    has_drifted = size is not None and size > limit
    changed = has_drifted or bool(has_digests and old.digest != new.digest)
    metric = MetricVerdict(value=size, tolerance=limit)
    if new.gated and has_drifted:
        metric = replace(metric, verdict="regressed", reason=CHANGED)
    elif new.gated and size is not None:
        metric = replace(metric, verdict="pass", reason="within_tolerance")
    figures = f"a drift of {size or 0:.2g}{' nats' * bool(new.runs)}, against a limit of {limit:.2g}"
    if not changed:
        return Found((f"The answers are the same{f': {figures}' * (size is not None)}.",), metric=metric)
    summary = f"The answers changed: {figures if has_drifted else 'the same input now gives other output'}."
    causes = ("prompt: the sample text becomes other tokens, so the tokenizer or the chat template changed",)
    lines = (summary, *_evidence(old, new))
    return Found(lines, True, new.gated, metric=metric, causes=causes * (old.asked != new.asked))


def may_follow_the_clock(before: Measurement, after: Measurement) -> bool:
    """Whether the answers may differ only because a prompt or a chat template holds the date.

    Only the old code, run now, can tell that from a real change.
    """
    old, new = before.answers, after.answers
    return bool(old and new and (old.asked != new.asked or new.source == "calls" or old.digest != new.digest))


def between_variants(first: Measurement, other: Measurement) -> float | None:
    """The drift between two variants of a `compare()`, if they have the same vocabulary."""
    old, new = first.answers, other.answers
    return drift(old, new) if old and new and old.asked == new.asked and len(old.numbers) == len(new.numbers) else None


def _evidence(old: Answers, new: Answers) -> Iterator[str]:
    was, now = ([cost / COSTS_A_NAT for cost in side.word_costs[: len(SEQUEL)]] for side in (old, new))
    losses = [after - before for before, after in zip(was, now, strict=False)]
    if len(losses) < 2:
        return
    is_trained = min(fmean(was), fmean(now)) < _TRAINED
    # Random weights give each word next to no probability, so only its ratio can move.
    moves = [
        abs(math.exp(-now[at]) - math.exp(-was[at])) if is_trained else abs(each) for at, each in enumerate(losses)
    ]
    yield _example(moves.index(max(moves)), was, now, is_trained=is_trained)
    if is_trained and abs(fmean(losses)) > _CLEAR * stdev(losses) / math.sqrt(len(losses)):
        better = "old" if fmean(losses) > 0 else "new"
        yield (
            f"The {better} side predicts the sample text better: "
            f"{fmean(was):.2f} nats per word before, {fmean(now):.2f} now."
        )


def _example(place: int, was: Sequence[float], now: Sequence[float], *, is_trained: bool) -> str:
    before = " ".join([*OPENING, *SEQUEL[:place]][-_WORDS_BEFORE:])
    then, at_present = (f"{100 * math.exp(-side[place]):.2g}%".replace("1e+02", "100") for side in (was, now))
    change = f"had a probability of {then}, and now {at_present}"
    if not is_trained:
        change = f"is {math.exp(min(was[place] - now[place], 99)):.2g} times as likely as it was"
    return f'After "{before}", the word "{SEQUEL[place].strip(",.")}" {change}.'
