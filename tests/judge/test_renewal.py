"""Replacing a baseline that was recorded in noise."""

import random

import pytest
from made_up_hosts import Host, slowed
from msgspec.structs import replace
from replay_traces import read
from schedule import DEFAULTS

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.judge.renewal import is_steadier, loss_to_carry
from pytest_llmperf.records.samples import Health
from pytest_llmperf.records.verdicts import Paired
from support.records import baseline, measurement, process

SPEED = "tokens_per_second"


def steadier(new, old):
    return is_steadier(measurement(processes=tuple(new)), measurement(processes=tuple(old)), DEFAULTS)


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [("h100-quiet", "h100-quiet", False), ("cpu-idle", "cpu-busy", True), ("cpu-busy", "cpu-idle", False)],
)
def test_only_a_clearly_steadier_recording_replaces_a_baseline(new, old, expected):
    sample = random.Random(0).sample
    answers = [steadier(sample(read(f"traces/{new}"), 5), sample(read(f"traces/{old}"), 5)) for _ in range(20)]
    assert answers.count(expected) >= (14 if expected else 20)


def test_a_recording_with_the_gpu_to_itself_is_steadier():
    alone, shared = (Host().processes(5, health=Health(gpu_users=users)) for users in (0, 1))
    assert [steadier(*sides) for sides in ((alone, shared), (shared, alone), (alone[:2], shared))] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("decode", "unchanged", "expected"),
    [(1, True, {SPEED: 1.02}), (1, False, None), (1.2, True, None), (9, True, None)],
)
def test_doubt_is_cleared_only_for_unchanged_code_that_looks_no_slower(decode, unchanged, expected):
    host = Host()
    old = baseline(processes=tuple(host.processes(5, cpu=0.5, queued=0.5)))
    new = measurement(processes=tuple(slowed(each, decode=decode) for each in host.processes(5, cpu=1, queued=0.3)))
    outcome = judge(new, old, DEFAULTS, unchanged=unchanged)
    assert outcome.verdict == ("regressed" if decode == 9 else "inconclusive")
    assert loss_to_carry(outcome, {SPEED: 1.02}, unchanged=unchanged) == expected


@pytest.mark.parametrize(
    ("gap_us", "paired", "expected"),
    [(20_400, True, {SPEED: 1.0404}), (19_000, True, {}), (19_000, False, {SPEED: 1.02})],
)
def test_a_small_loss_is_carried_until_pairs_show_it_won_back(gap_us, paired, expected):
    old = replace(baseline(), carried={SPEED: 1.02})
    outcome = judge(measurement(processes=(process(gap_us=gap_us),) * 5), old, {SPEED: 0.05}, paired=paired)
    outcome = replace(outcome, paired=Paired(5, "baseline") if paired else None)
    assert loss_to_carry(outcome, old.carried, unchanged=False) == expected
