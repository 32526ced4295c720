"""Student's t distribution."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_CLOSE_ENOUGH = 1e-6


@lru_cache(maxsize=256)
def quantile(confidence: float, degrees_of_freedom: float) -> float:
    """Student's t, by Newton's method on the area under its density, over asinh(t) so that the tail is short.

    Importing scipy for this one figure would hold up every measuring process.
    """
    power = (degrees_of_freedom + 1) / 2
    peak = math.exp(math.lgamma(power) - math.lgamma(power - 0.5)) / math.sqrt(math.pi * degrees_of_freedom)

    def density(at: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(peak * np.cosh(at) * (1 + np.sinh(at) ** 2 / degrees_of_freedom) ** -power)

    at, step = math.asinh(NormalDist().inv_cdf(confidence)), math.inf
    while abs(step) > _CLOSE_ENOUGH:
        area = at / 2 * _WEIGHTS @ density(at / 2 * (_NODES + 1))
        step = float((confidence - 0.5 - area) / density(at))
        at += step
    return math.sinh(at)
