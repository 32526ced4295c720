"""Warming up and taking trials, on scripted trials and a clock that only they advance."""

from itertools import chain, cycle, repeat

import pytest

from pytest_llmperf.measure.warm_up import warm_up
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.runner import pacing


def trial(ms=100, *, probe_us=5000, cpu=1.0, queued=0.0):
    us = round(ms * 1000)
    return Trial(waits_us=(us // 2, us // 2), probe_us=probe_us, cpu_us=round(cpu * us), queued_us=round(queued * us))


CALM = trial()


class Script:
    """Plays some trials, and then others for ever."""

    def __init__(self, first=(), then=(CALM,)):
        self._trials = chain(first, cycle(then))
        self.now_s = 0.0
        self.calls = 0

    def __call__(self):
        played = next(self._trials)
        self.now_s += sum(played.waits_us) / 1e6
        self.calls += 1
        return played

    def take(self, is_clear=None, *, count=None, budget_s=None, **more):
        schedule = pacing.alone(count=count, budget_s=budget_s, is_clear=is_clear, clock=lambda: self.now_s, **more)
        next(schedule)
        taken = []
        try:
            while True:
                taken.append(self())
                schedule.send(taken[-1])
        except StopIteration as end:
            return tuple(each for place, each in enumerate(taken) if place not in end.value), len(end.value)


@pytest.mark.parametrize(
    ("times_ms", "keywords", "expected"),
    [
        pytest.param([100], {}, 2, id="already warm"),
        pytest.param([400, 200, 120, 100], {}, 5, id="settling"),
        pytest.param([100 * 0.8**step for step in range(30)], {}, 8, id="never settling"),
        pytest.param([5000], {}, 1, id="long trials"),
        pytest.param([5000], {"least_tokens": 7}, 4, id="the engine's minimum"),
        pytest.param([100], {"count": 0, "least_tokens": 7}, 0, id="none asked for"),
        pytest.param([100], {"count": 12}, 12, id="exact count"),
    ],
)
def test_warm_up(times_ms, keywords, expected):
    script = Script(map(trial, times_ms), [trial(times_ms[-1])])
    assert warm_up(script, **{"count": None, **keywords}) == script.calls == expected


def test_an_exact_count_drops_nothing_and_ignores_the_budget():
    kept, dropped = Script(then=[CALM, trial(probe_us=20_000)]).take(lambda _: True, count=20, budget_s=0)
    assert (len(kept), dropped) == (20, 0)


@pytest.mark.parametrize(("ms", "budget_s", "expected"), [(100, 10, 10), (3000, 10, 6), (60_000, 10, 3), (100, 0, 3)])
def test_a_baseline_has_ten_trials_if_the_budget_allows(ms, budget_s, expected):
    kept, dropped = Script(then=[trial(ms)]).take(budget_s=budget_s)
    assert (len(kept), dropped) == (expected, 0)


@pytest.mark.parametrize(("ms", "budget_s", "expected"), [(100, None, 10), (60_000, None, 10), (60_000, 10, 3)])
def test_a_check_can_meet_one_slow_call_in_four_unless_the_user_cuts_it_short(ms, budget_s, expected):
    kept, dropped = Script(then=[trial(ms)]).take(lambda _: True, budget_s=budget_s)
    assert (len(kept), dropped) == (expected, 0)


@pytest.mark.parametrize(("ms", "may_end", "expected"), [(1000, True, 5), (1000, False, 10), (100, True, 10)])
def test_only_dear_trials_end_early(ms, may_end, expected):
    kept, _ = Script(then=[trial(ms)]).take(lambda _: True, may_end_early=lambda _: may_end)
    assert len(kept) == expected


def test_an_unclear_check_looks_twice():
    looks = []
    kept, _ = Script().take(lambda trials: bool(looks.append(len(trials))))
    assert (looks, len(kept)) == ([10, 15], 15)


@pytest.mark.parametrize("slow", [trial(180, probe_us=9000), trial(180, queued=0.4)], ids=["probe", "run queue"])
@pytest.mark.parametrize(("is_clear", "expected"), [(None, 10), (lambda _: False, 15)], ids=["baseline", "check"])
def test_a_slow_spell_is_waited_out(slow, is_clear, expected):
    assert Script([CALM, CALM, *repeat(slow, 12)]).take(is_clear) == ((CALM,) * expected, 12)


@pytest.mark.parametrize("queued", [0, 0.5])
def test_a_trial_is_not_dropped_for_its_own_time(queued):
    trials = [trial(queued=queued), trial(500, queued=queued)]
    assert Script(then=trials).take() == (tuple(trials * 5), 0)


def test_the_probe_drops_no_trial_of_a_callable_that_waits():
    assert Script(then=[trial(cpu=0.01), trial(cpu=0.01, probe_us=15_000)]).take()[1] == 0


def test_trials_without_machine_signals_are_all_kept():
    assert Script(then=[Trial(waits_us=(0,))]).take()[1] == 0


@pytest.mark.parametrize(("ms", "calls"), [(500, 23), (10, 40)], ids=["budget", "patience"])
def test_a_spell_that_does_not_end_still_leaves_the_calmest_trials(ms, calls):
    script = Script([trial(ms)] * 2, [trial(ms, probe_us=9000)])
    kept, _ = script.take()
    assert (script.calls, [each.probe_us for each in kept]) == (calls, [5000] * 2 + [9000] * 8)
