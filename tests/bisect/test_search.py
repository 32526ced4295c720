"""The search, where a function says what is slow."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_world import World, each_at, named

from pytest_llmperf.bisect.answers import Answer, Culprit
from pytest_llmperf.bisect.search import find_boundaries
from pytest_llmperf.report import culprits


def search(world, good, bad, spare_steps=6):
    return find_boundaries(world, good, bad, spare_steps)


@given(st.integers(1, 60), st.integers(0, 59), st.integers(2, 200))
def test_one_culprit_is_found_in_logarithmic_steps(innocent, place, first_bad):
    names = [f"p{number:02}" for number in range(innocent + 1)]
    guilty = names[place % len(names)]
    world = World(lambda **versions: versions[guilty] >= first_bad)

    boundaries = search(world, dict.fromkeys(names, "1"), dict.fromkeys(names, "200"), spare_steps=0)

    assert named(boundaries) == [(guilty, str(first_bad - 1), str(first_bad))]
    assert len(world.measured) <= 18


@given(st.integers(2, 9), st.integers(2, 9))
def test_a_guilty_pair(first_a, first_c):
    world = World(lambda a, b, c: a >= first_a and c >= first_c)

    assert named(search(world, each_at(1), each_at(9))) == [
        ("a", str(first_a - 1), str(first_a)),
        ("c", str(first_c - 1), str(first_c)),
    ]


def test_of_two_that_are_each_enough_one_is_named_alone():
    assert named(search(World(lambda a, b, c: b >= 3 or c >= 7), each_at(1), each_at(9))) == [("b", "2", "3")]


def test_packages_in_lockstep_are_named_together():
    world = World(lambda a, b, c: b >= 4, lambda name, version: {"b": [version]} if name == "a" else {})

    assert named(search(world, each_at(1), each_at(9))) == [("a", "3", "4"), ("b", "3", "4")]


def needs_a_newer_b_from_5(name, version):
    return {"b": range(6, 10) if version >= 5 else range(1, 6)} if name == "a" else {}


@pytest.mark.parametrize(
    ("slow", "culprit"),
    [
        (lambda a, b, c: a >= 3, ("a", "2", "3")),
        (lambda a, b, c: a >= 8, ("a", "7", "8")),
        (lambda a, b, c: b >= 3, ("b", "2", "3")),
        (lambda a, b, c: b >= 8, ("b", "7", "8")),
    ],
)
def test_a_package_that_only_moves_along_is_not_blamed(slow, culprit):
    assert named(search(World(slow, needs_a_newer_b_from_5), each_at(1), each_at(9))) == [culprit]


def test_a_broken_release_away_from_the_edge_is_named_and_changes_nothing():
    (boundary,) = search(World(lambda a, b, c: None if a == 5 else a >= 8), each_at(1), each_at(9))

    assert (named([boundary]), boundary.between, boundary.skipped) == ([("a", "7", "8")], (), ("5",))


def test_broken_releases_at_the_edge_make_it_a_range():
    world = World(lambda a, b, c: None if a == 5 else a >= 5, uninstallable=[("a", "6")])

    (boundary,) = search(world, each_at(1), each_at(9))

    assert (named([boundary]), boundary.between) == ([("a", "4", "7")], ("5", "6"))


@given(st.sets(st.integers(2, 19)), st.integers(2, 20))
def test_with_steps_too_noisy_to_tell_the_range_holds_the_culprit(noisy, first_bad):
    (boundary,) = search(World(lambda a, b, c: None if a in noisy else a >= first_bad), each_at(1), each_at(20))

    assert int(boundary.fast["a"]) < first_bad <= int(boundary.slow["a"])
    assert set(map(int, boundary.between)) <= noisy


def test_a_downgrade():
    assert named(search(World(lambda a, b, c: b <= 3), each_at(9), each_at(1))) == [("b", "4", "3")]


def test_an_added_and_a_removed_package():
    assert named(search(World(lambda a, b, c: b > 0), {"a": "1"}, each_at(9))) == [("b", None, "9")]
    assert named(search(World(lambda a, b, c: b == 0), each_at(1), {"a": "9"})) == [("b", "1", None)]


def test_a_package_that_cannot_run_without_another_is_not_blamed_for_it():
    """No requirement says so."""
    world = World(lambda a, b, c: None if a == 9 and b < 9 else b >= 4)

    assert named(search(world, each_at(1), each_at(9))) == [("b", "3", "4")]


def test_a_slowdown_that_came_went_and_came_again_is_blamed_on_its_last_coming():
    (boundary,) = search(World(lambda a, b, c: a in (3, 4, 5, 6, 8, 9)), each_at(1), each_at(9))

    assert (named([boundary]), boundary.also_slow, boundary.untried) == ([("a", "7", "8")], ("3", "4", "5", "6"), ())


@given(st.sets(st.integers(2, 29)))
def test_whatever_the_history_a_later_fast_release_is_listed_as_untried(slow):
    slow |= {30}

    (boundary,) = search(World(lambda a, b, c: a in slow), each_at(1), each_at(30))

    last_good, first_bad = int(boundary.fast["a"]), int(boundary.slow["a"])
    assert (last_good in slow, first_bad in slow, first_bad - last_good) == (False, True, 1)
    assert set(range(first_bad, 30)) - slow <= set(map(int, boundary.untried))


def test_an_answer_from_an_incomplete_list_of_releases_is_a_range():
    boundaries = search(World(lambda a, b, c: a >= 3), each_at(1), each_at(4))
    culprit = Culprit(boundaries, [], {}, {"a": "an index cannot be reached."}, "3.11", ".")

    assert "somewhere in the range after 2" in culprits.title(culprit)
    assert culprits.entries(Answer(culprits=[culprit])) == [
        {"package": "a", "last_good": "2", "first_bad": "3", "unlisted": True}
    ]


@given(st.integers(2, 40))
def test_the_spare_steps_are_foretold_so_that_they_can_run_side_by_side(first_bad):
    world = World(lambda a, b, c: a >= first_bad)

    search(world, {"a": "1"}, {"a": "40"})

    assert world.foreseen == [world.foreseen[0][place:] for place in range(6)]
    assert {frozenset(each.items()) for each in world.foreseen[0]} < world.measured
