"""Figures that a process takes once, and that may be zero."""

import pytest
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Memory, Process, Trial
from support.records import measurement, process

MIB = 2**20


def loading(mib, source="host"):
    return process(load_peak=Memory(mib * MIB, source))


def idle(cores):
    return process(idle_cores=cores)


def first_calls(extra_ms, queued_ms=0, rounds_ms=(100, 100, 100)):
    later = (Trial(prompt=place, waits_us=(1000 * each,)) for each in rounds_ms for place in range(2))
    first = Trial(prompt=1, queued_us=1000 * queued_ms, waits_us=(1000 * (100 + extra_ms),))
    return Process(trials=tuple(later), first_calls=(first,))


def ruling(name, old, new):
    before, after = (measurement(processes=tuple(side)) for side in (old, new))
    if name == "new_input_s":
        before, after = (replace(side, prompts=((1, 9), (2, 9))) for side in (before, after))
    metric = judge(after, before, resolve_tolerances()).metrics[name]
    return metric.verdict, metric.reason


@pytest.mark.parametrize(
    ("name", "make", "was", "allowed", "too_much", "reason"),
    [
        ("load_peak_bytes", loading, 1000, 1240, 1260, "more_memory"),
        ("load_peak_bytes", loading, 10, 70, 80, "more_memory"),
        ("idle_cores", idle, 0.0, 0.45, 0.55, "more_cpu"),
        ("idle_cores", idle, 2.0, 2.45, 2.55, "more_cpu"),
        ("new_input_s", first_calls, 0, 45, 55, "slower"),
        ("new_input_s", first_calls, 200, 330, 345, "slower"),
    ],
)
def test_it_is_red_beyond_its_gate_where_the_workers_agree(name, make, was, allowed, too_much, reason):
    old = [make(was)] * 5
    assert ruling(name, old, [make(allowed)] * 3) == ("pass", "within_tolerance")
    assert ruling(name, old, [make(too_much)] * 3) == ("regressed", reason)
    assert ruling(name, old, [make(too_much)]) == ("inconclusive", "unconfirmed")
    assert ruling(name, old, [make(10 * too_much), make(was), make(was)])[0] == "pass"
    assert ruling(name, [make(10 * too_much), *old[1:]], [make(too_much)] * 3)[0] == "regressed"


@pytest.mark.parametrize("busy", [first_calls(200, queued_ms=200), first_calls(200, rounds_ms=(100, 300, 100))])
def test_a_busy_machine_is_not_taken_for_the_cost_of_a_new_input(busy):
    assert ruling("new_input_s", [first_calls(0)] * 5, [busy] * 3)[0] == "pass"


def test_a_load_after_other_models_is_not_set_against_a_first_one():
    assert ruling("load_peak_bytes", [loading(10, "later")] * 5, [loading(900)] * 3) == (None, "unlike_sources")
