"""A time left is shown only where it can come true."""

import pytest

from pytest_llmperf.runner.case import Case
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.progress import Forecast
from pytest_llmperf.runner.settings import Settings
from support.replay import side

SETTINGS = Settings(root=".", baselines="baselines")


def after(*times_s):
    forecast = Forecast()
    for number, seconds in enumerate(times_s):
        forecast.add(f"test_{number}", seconds, workers=1)
    return forecast


def test_a_recording_with_room_for_one_counts_every_worker_to_come():
    case = Case("test_0")
    case.done[None, "new"] = 1
    assert after(12).left_s({case.id: case.workers_left(Plan(SETTINGS, records=True), 2)}) == 4 * 12


@pytest.mark.parametrize(("old", "done"), [(None, 1), (side("old"), 0)])
def test_there_is_none_while_a_test_takes_workers_until_its_verdict_is_clear(old, done):
    case = Case("test_0", old)
    case.done[None, "new"] = done
    assert after(16, 16, 16).left_s({case.id: case.workers_left(Plan(SETTINGS), 2), "next": 1}) is None


@pytest.mark.parametrize(("times_s", "expected_s"), [((30, 2, 4), 6), ((), None), ((30, 2), None), ((30, 2, 60), None)])
def test_tests_that_have_not_run_are_foreseen_only_from_alike_ones_after_the_start(times_s, expected_s):
    assert after(*times_s).left_s({"next": 1, "last": 1}) == expected_s
