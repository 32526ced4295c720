"""What holds for any sweep."""

import random
from dataclasses import dataclass, replace

import pytest
import schedule
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_llmperf.judge import curve
from pytest_llmperf.records.samples import Process, Trial

quick = settings(max_examples=25)
GREEN_TO_RED = ["improved", "pass", "inconclusive", "regressed"]


@dataclass(frozen=True)
class Sweeps:
    """The same noise whatever the slowdown, which starts at the window `start`."""

    seed: int
    windows: int
    noise: float
    start: int

    def processes(self, side, count, slowdown=1.0, *, clock=1, depth_step=500):
        draw = random.Random(f"{self.seed} {side}").lognormvariate

        def window(index, offset):
            wait = (10_000 + 200 * index) * offset * draw(0, self.noise)
            wait *= slowdown if index >= self.start % self.windows else 1
            waits = tuple(clock * round(wait * draw(0, self.noise)) for _ in range(26))
            return Trial(depth=index * depth_step, waits_us=waits)

        offsets = [draw(0, self.noise) for _ in range(count)]
        return [Process(trials=tuple(window(index, offset) for index in range(self.windows))) for offset in offsets]


sweeps = st.builds(Sweeps, st.integers(0, 1000), st.integers(1, 16), st.floats(0, 0.1), st.integers(0, 15))
slowdowns = st.floats(0.7, 2)


def judge(baseline, run):
    judgement = schedule.judge(baseline, run, kind="sweep")
    worse = judgement.worse
    return judgement.verdict, worse


@quick
@given(sweeps, slowdowns, st.randoms(use_true_random=False))
def test_the_order_of_processes_does_not_matter(made, slowdown, rng):
    baseline, run = made.processes("old", 4), made.processes("new", 3, slowdown)
    assert judge(rng.sample(baseline, 4), rng.sample(run, 3)) == judge(baseline, run)


@quick
@given(sweeps, slowdowns)
def test_the_units_of_time_and_depth_do_not_matter(made, slowdown):
    verdict, worse = judge(made.processes("old", 4), made.processes("new", 2, slowdown))
    # A far slower clock would make the sweep long enough to need no confirmation.
    units = {"clock": 5, "depth_step": 5000}
    rescaled = judge(made.processes("old", 4, **units), made.processes("new", 2, slowdown, **units))
    assert rescaled == (verdict, worse and (10 * worse[0], 10 * worse[1]))


@quick
@given(sweeps, st.integers(1, 3))
def test_a_slower_curve_is_never_judged_better(made, count):
    baseline = made.processes("old", 4)
    faster, *verdicts = (judge(baseline, made.processes("new", count, each))[0] for each in (0.4, 1, 1.1, 1.3, 2, 5))
    # A gain at only some depths looks like jitter, and may leave doubt.
    assert faster != "regressed" or verdicts[0] == "regressed"
    assert verdicts == sorted(verdicts, key=GREEN_TO_RED.index)


@quick
@given(sweeps, slowdowns)
def test_a_curve_never_differs_from_itself(made, slowdown):
    side = made.processes("old", 3, slowdown)
    assert judge(side, side)[0] in ("pass", "inconclusive")
    calm = replace(made, noise=0.005).processes("old", 3, slowdown)
    assert judge(calm, calm)[0] == "pass"


@quick
@given(st.sets(st.integers(0, 100), min_size=2), st.integers(1_000, 100_000), st.integers(0, 5_000))
def test_a_straight_line_is_fitted_exactly_and_has_no_cliff(thousands, base_us, per_1000_us):
    trials = (Trial(depth=1000 * each, waits_us=(base_us + per_1000_us * each,) * 4) for each in thousands)
    shape = curve.describe([Process(trials=tuple(trials))])
    assert (shape.fit.base_s, shape.fit.per_1000_s) == pytest.approx((base_us / 1e6, per_1000_us / 1e6), abs=1e-9)
    assert shape.cliff is None
