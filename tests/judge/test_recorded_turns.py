"""The paired rule's error rates on real recordings."""

import pytest
from made_up_hosts import slowed
from replay_traces import read
from replay_turns import APART, IN_TURNS, replay, take_turns


@pytest.mark.parametrize(
    ("name", "passed", "pairs"), list(zip(IN_TURNS, (1, 0.95, 0.9, 0.9, 0.8), (2.1, 2.2, 2.5, 3.5, 4.3), strict=True))
)
def test_unchanged_code_passes(name, passed, pairs):
    rates = replay(name, cases=50)
    assert rates.regressed == 0
    assert rates.improved <= 0.02
    assert rates.passed >= passed
    assert rates.processes <= pairs


@pytest.mark.parametrize("name", IN_TURNS)
@pytest.mark.parametrize(("slowdown", "caught"), [("decode +15%", 0.85), ("decode +25%", 1), ("first token +100%", 1)])
def test_slowdowns_are_caught_beside_any_neighbour(name, slowdown, caught):
    rates = replay(name, slowdown, cases=20)
    assert rates.regressed >= caught
    assert rates.passed + rates.improved == 0


@pytest.mark.parametrize(("slowdown", "pairs"), [("decode +10%", 3), ("first token +15%", 3), ("decode +25%", 2)])
def test_a_quiet_host_shows_small_slowdowns_soon(slowdown, pairs):
    rates = replay("h100-quiet", slowdown, cases=40)
    assert rates.regressed >= 0.9
    assert rates.processes <= pairs


@pytest.mark.parametrize(("name", "passed", "caught"), list(zip(APART, (1, 0.02, 0.9), (1, 0.9, 1), strict=True)))
def test_whole_processes_that_alternate(name, passed, caught):
    same, slower, doubled = (
        replay(name, slowdown, cases=40, in_turns=False) for slowdown in (None, "decode +25%", "first token +100%")
    )
    assert (same.regressed, same.improved, slower.passed) == (0, 0, 0)
    assert same.passed >= passed
    assert doubled.regressed >= caught


@pytest.mark.parametrize(
    ("name", "decode", "fewest", "most"), [("h100-quiet", 1, 5, 8), ("cpu-idle", 1, 30, 40), ("cpu-idle", 100, 5, 8)]
)
def test_a_pair_takes_the_turns_that_it_needs(name, decode, fewest, most):
    processes = read(f"turns/{name}")
    pairs = zip(processes[::2], (slowed(each, first=decode, decode=decode) for each in processes[1::2]), strict=True)
    turns = sorted(len(take_turns(*pair)[0].trials) for pair in pairs)
    assert fewest <= turns[len(turns) // 2] <= most
    assert 6 <= turns[0] <= turns[-1] <= 40
