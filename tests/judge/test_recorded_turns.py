"""The rule's error rates on real recordings, where the old side runs too."""

import pytest
from replay_traces import read
from replay_turns import APART, CALM_GPU, IN_TURNS, replay
from schedule import both_sides, judge

from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Process, Trial


@pytest.mark.parametrize(("name", "passed"), list(zip(IN_TURNS, (1, 0.95, 1, 0.95, 0.9, 0.9, 0.8), strict=True)))
def test_unchanged_code_passes(name, passed):
    rates = replay(name, cases=50)
    assert (rates.regressed, rates.improved) == (0, 0)
    assert rates.passed >= passed


@pytest.mark.parametrize("name", IN_TURNS)
@pytest.mark.parametrize(("slowdown", "caught"), [("decode +15%", 0.85), ("decode +25%", 1), ("first token +100%", 1)])
def test_slowdowns_are_caught_beside_any_neighbour(name, slowdown, caught):
    rates = replay(name, slowdown, cases=20)
    assert rates.regressed >= caught
    assert rates.passed + rates.improved == 0


@pytest.mark.parametrize("slowdown", ["decode +10%", "first token +15%"])
def test_three_pairs_on_a_quiet_host_show_small_slowdowns(slowdown):
    assert replay("turns/h100-quiet", slowdown, cases=40).regressed >= 0.9


def test_one_round_on_a_calm_gpu_usually_settles_it():
    same, slower = (replay(CALM_GPU, {"decode": each}, cases=40) for each in (1, 1.08))
    assert (same.passed, slower.regressed) == (1, pytest.approx(1, abs=0.1))
    assert max(same.processes, slower.processes) < 5.5


@pytest.mark.parametrize("name", [CALM_GPU, "turns/cpu-crowded"])
def test_a_plain_check_runs_the_old_side_only_where_it_must(name):
    same, slower = (replay(name, slowdown, cases=20, plain=True) for slowdown in (None, "decode +25%"))
    assert (same.regressed, slower.regressed) == (0, 1)
    assert same.passed >= 0.85
    assert same.processes < slower.processes if name == CALM_GPU else same.processes > 0


@pytest.mark.parametrize("plain", [False, True])
def test_a_calm_gpu_shows_five_percent_at_a_tolerance_of_one(plain):
    how = {"cases": 50, "tolerances": resolve_tolerances("1%"), "plain": plain}
    slower = replay(CALM_GPU, {"decode": 1.05}, **how)
    assert slower.regressed >= 0.9
    assert slower.processes < 8.5, "The first pairs should mostly be enough."
    assert replay(CALM_GPU, **how).regressed == 0


@pytest.mark.parametrize(("name", "passed", "caught"), list(zip(APART, (1, 0.5, 0.9), (1, 0.9, 1), strict=True)))
def test_whole_processes_that_alternate(name, passed, caught):
    same, slower, doubled = (
        replay(name, slowdown, cases=30) for slowdown in (None, "decode +25%", "first token +100%")
    )
    assert (same.regressed, same.improved, slower.passed) == (0, 0, 0)
    assert same.passed >= passed
    assert doubled.regressed >= caught


@pytest.mark.parametrize(("name", "fewest", "most"), [("h100-quiet", 9, 9), ("cpu-idle", 30, 40)])
def test_a_pair_takes_the_turns_that_it_needs(name, fewest, most):
    processes = read(f"turns/{name}")
    turns = sorted(both_sides([pair], most=1)[2] for pair in zip(processes[::2], processes[1::2], strict=True))
    assert fewest <= turns[len(turns) // 2] <= most


def test_workers_that_alternate_can_meet_a_neighbour_on_one_side_only():
    """Recorded beside busy loops that come and go: each trial's milliseconds in all, on the CPU and in the queue."""

    def worker(*trials):
        return Process(
            trials=tuple(
                Trial(waits_us=(whole * 125,) * 8, cpu_us=cpu * 1000, queued_us=queued * 1000)
                for whole, cpu, queued in trials
            )
        )

    old = worker((29, 29, 0), (30, 30, 4), (33, 34, 3)), worker((24, 25, 1), (25, 26, 0), (33, 34, 4))
    new = worker((52, 29, 27), (53, 30, 27), (66, 34, 35)), worker((50, 30, 23), (52, 33, 22), (53, 34, 22))
    assert judge(old, new, paired=True).verdict == "inconclusive"
    working = [worker(*((each.whole_us // 1000,) * 2 + (0,) for each in process.trials)) for process in new]
    assert judge(old, working, paired=True).verdict == "regressed"
