"""Who starts, who goes next, and when to stop."""

import random
from collections import Counter
from itertools import count

import pytest

from pytest_llmperf.runner import policies
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.settings import Settings


def plan(records=False, **settings):
    return Plan(Settings(root=".", baselines=".", **settings), records=records, old_code="if needed")


def crews(size, room, *, old=True):
    """Until the most have run, and a new worker has come last."""
    done, found = Counter(), []
    while done["new"] < size[1] or (old and done["old"] < size[1]) or "new" not in found[-1]:
        found.append(policies.hire(size, done["new"], done["old"] if old else None, room))
        done.update(found[-1])
    return " ".join("".join(seat[0] for seat in seats) for seats in found)


@pytest.mark.parametrize(
    ("size", "room", "old", "expected"),
    [
        ((5, 5), None, False, "nnnnn"),
        ((5, 5), 2, False, "nn nn n"),
        ((1, 3), None, False, "n nn"),
        ((3, 8), None, True, "nonono nonononono"),
        ((3, 4), 5, True, "nono no no"),
        ((3, 4), 1, True, "n o o n n o o n"),
        ((3, 3), 1, True, "n o o n o n"),
    ],
)
def test_crews(size, room, old, expected):
    assert crews(size, room, old=old) == expected


@pytest.mark.parametrize(
    ("cores", "is_long", "processes", "size"),
    [(2, False, None, (3, 8)), (16, False, None, (4, 10)), (16, True, None, (3, 8)), (16, False, 1, (2, 2))],
)
def test_crew_size(cores, is_long, processes, size):
    assert policies.crew_size(plan(processes=processes), cores, in_turns=True, is_long=is_long) == size


def test_room_leaves_a_fifth_of_each_kind_of_memory_free():
    need = {"host": 10, "gpu": 20}
    assert policies.room({"host": 100, "gpu": 1000}, need, [{}] * 20) == 8
    assert policies.room({"host": 100, "gpu": 60}, need, [need, {"gpu": 15}, {}, {}, {}]) == 4
    assert policies.room({"host": 100, "gpu": 5}, need, [need, {}]) == 1


def test_a_pair_stays_together_in_any_order():
    rng = random.Random(0)
    orders = {"".join(policies.order_of_turn(["aA", "bB"], rng)) for _ in range(200)}
    assert len(orders) == 8
    assert {each.lower() for each in orders} == {"aabb", "bbaa"}


def turns(each_s, its_plan, settled=lambda _is_early: True, *, workers=1, in_turns=False, **more):
    more = {"trials": None, "prompts": 0, "slow_calls": "unlikely"} | more
    pace = policies.pace(its_plan, workers=workers, in_turns=in_turns, asks_judge=True, **more)
    return next(taken for taken in count(1) if policies.enough(pace, taken, taken * each_s, settled))


@pytest.mark.parametrize(
    ("each_s", "budget_s", "expected"), [(0.1, None, 10), (1.2, None, 3), (3, 10, 6), (60, 10, 3), (0.1, 0, 3)]
)
def test_a_worker_of_a_recording_takes_ten_trials_if_they_are_cheap(each_s, budget_s, expected):
    assert turns(each_s, plan(records=True, budget_s=budget_s), workers=5) == expected


@pytest.mark.parametrize(("each_s", "budget_s", "expected"), [(0.1, None, 10), (60, None, 10), (60, 10, 3)])
def test_a_check_can_meet_one_slow_call_in_four_unless_the_user_cuts_it_short(each_s, budget_s, expected):
    assert turns(each_s, plan(budget_s=budget_s), lambda is_early: not is_early) == expected


@pytest.mark.parametrize(("each_s", "expected"), [(1, 5), (0.1, 10)])
def test_only_expensive_trials_end_early(each_s, expected):
    assert turns(each_s, plan()) == expected


@pytest.mark.parametrize(
    ("each_s", "workers", "is_settled", "expected"),
    [(1.2, 4, True, 2), (1.2, 4, False, 10), (2, 3, True, 3), (0.02, 3, True, 9), (0.02, 3, False, 40)],
)
def test_turns_end_when_the_verdict_is_settled_or_the_time_is_up(each_s, workers, is_settled, expected):
    assert turns(each_s, plan(), lambda _: is_settled, workers=workers, in_turns=True) == expected


@pytest.mark.parametrize("in_turns", [False, True])
def test_an_exact_count_ignores_the_budget_and_prompts_take_whole_rounds(in_turns):
    assert turns(60, plan(budget_s=0), in_turns=in_turns, trials=20, prompts=3) == 60
    assert turns(60, plan(budget_s=0), in_turns=in_turns, prompts=7) == 7
    assert turns(0.01, plan(), in_turns=in_turns, prompts=7) == 21


@pytest.mark.parametrize(("slow_calls", "expected"), [("possible", 6), ("seen", 10)])
def test_expensive_calls_of_the_users_code_take_turns_enough_to_meet_a_slow_one(slow_calls, expected):
    assert turns(60, plan(), workers=4, in_turns=True, slow_calls=slow_calls) == expected
