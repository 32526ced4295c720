"""A change of cost, from pairs of processes that each ran the old and the new. All figures are logarithms of ratios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median

from pytest_llmperf.judge.change import student_quantile

# Two fresh processes differ by about this much for good, however long they are timed.
PROCESS_NOISE = 0.02
# It takes this many pairs to show how far processes really differ. Until then, that much is assumed.
_PAIRS_FOR_SPREAD, _UNSEEN_PROCESS_NOISE = 3, 0.055
# Sides that ran one after the other met other moments. The machine drifts by this much between them,
# and by this share of their jitter and of the probe's change, which tell of spells that outlast a process.
_DRIFT_APART, _LASTING = 0.03, 0.5
# The share of a pair's turns that is left out at each end. Beside a neighbour, half of all turns can be disturbed.
_TRIMMED = 0.3
# Of an interval with 95% on both sides together.
_CONFIDENCE = 0.975


@dataclass(frozen=True)
class Pair:
    """What one pair of processes says."""

    size: float
    turn_error: float
    """The part of its standard error that more turns would remove."""
    drift: float
    """The part that comes of not taking turns."""

    @classmethod
    def of(cls, ratios: Sequence[float], *, in_turns: bool, least_jitter: float = 0.0, host: float = 0.0) -> "Pair":
        """A trimmed mean, since a spell that hits one side of a turn makes an outlier. The error is Yuen's.

        `host` is the change of the host probe, which tells of drift where the sides did not take turns.
        """
        ordered, count, cut = sorted(ratios), len(ratios), int(_TRIMMED * (len(ratios) - 1))
        middle = ordered[cut : count - cut]
        clipped = [middle[0]] * cut + middle + [middle[-1]] * cut
        centre = fmean(clipped)
        squares = math.fsum((each - centre) ** 2 for each in clipped)
        error = math.sqrt(max(squares / (len(middle) * max(1, len(middle) - 1)), least_jitter**2 / count))
        drift = 0.0 if in_turns else math.hypot(_DRIFT_APART, _LASTING * error * math.sqrt(count), _LASTING * host)
        return cls(fmean(middle), error, drift)


@dataclass(frozen=True)
class PairedChange:
    """The new side's cost against the old side's."""

    size: float
    pairs: int
    expected_error: float = 0.0
    """Going by the jitter within the pairs, and the usual noise between processes."""
    seen_error: float = 0.0
    """Going by how far the pairs disagree."""

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "PairedChange":
        """Calm pairs weigh more. Few turns can look calm by chance, so none weighs more than the usual one."""
        noises = [pair.turn_error**2 + pair.drift**2 for pair in pairs]
        usual, count = median(noises), len(pairs)
        weights = [1 / (max(noise, usual) + PROCESS_NOISE**2) for noise in noises]
        total = math.fsum(weights)
        size = math.fsum(weight * pair.size for weight, pair in zip(weights, pairs, strict=True)) / total
        squares = math.fsum(weight * (pair.size - size) ** 2 for weight, pair in zip(weights, pairs, strict=True))
        unseen = _UNSEEN_PROCESS_NOISE**2 - PROCESS_NOISE**2 if count < _PAIRS_FOR_SPREAD else 0.0
        return cls(size, count, math.sqrt(1 / total + unseen / count), math.sqrt(squares / total / max(1, count - 1)))

    @property
    def error(self) -> float:
        return max(self.expected_error, self.seen_error)

    @property
    def margin(self) -> float:
        """Of the 95% interval. From three pairs on it is at least Student's, which assumes no level of noise."""
        normal = NormalDist().inv_cdf(_CONFIDENCE) * self.error
        if self.pairs < _PAIRS_FOR_SPREAD:
            return normal
        return max(normal, student_quantile(_CONFIDENCE, self.pairs - 1) * self.seen_error)

    @property
    def interval(self) -> tuple[float, float]:
        return self.size - self.margin, self.size + self.margin

    def times(self, factor: float) -> "PairedChange":
        return replace(self, size=self.size + math.log(factor))
