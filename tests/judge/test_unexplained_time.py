"""Time that is neither on the CPU nor in its queue, and a wait for a core that is only inferred."""

import json
import random
from pathlib import Path

import pytest
from made_up_hosts import NO_GPU, Host, slowed
from schedule import DEFAULTS, judge

from pytest_llmperf.records.samples import Health, Process, Trial

# Unchanged work in a child process, beside busy loops. Each trial: its time, CPU time, wait for a core, and probe.
RECORDED = json.loads((Path(__file__).parents[1] / "data/child-beside-neighbours.json").read_text())
OF_A_CALL = {**DEFAULTS, "latency_s": 0.05}
CALM = Health(cores=2, other_cores=0.02, cpu_pressure=0.01)
BUSY = Health(cores=2, other_cores=1.9, cpu_pressure=1.0)
UNSEEN = {"cpu": 0.001, "queued": 0}
ASLEEP = UNSEEN | {"inferred": 0}


def calls(rows, health=None):
    trials = (Trial(waits_us=(us,), cpu_us=cpu, queued_us=queued, probe_us=probe) for us, cpu, queued, probe in rows)
    return Process(trials=tuple(trials), health=health)


def stretched(factor, processes):
    return [slowed(each, first=factor, decode=factor) for each in processes]


@pytest.mark.parametrize("case", RECORDED.values(), ids=RECORDED)
def test_a_recorded_child_is_neither_red_beside_neighbours_nor_better_without(case):
    calm, busy = list(map(calls, case["baseline"])), [calls(case["run"], Health(**case["health"]))]
    assert judge(calm, busy * 3, OF_A_CALL, kind="call").verdict == "inconclusive"
    assert judge(busy * 5, calm[:3], OF_A_CALL, kind="call").verdict in ("pass", "inconclusive")


@pytest.mark.parametrize(
    "counters",
    [UNSEEN, {"cpu": 1, "queued": 0, "inferred": 0, "health": CALM}, ASLEEP | {"health": Health(4, other_cores=1.0)}],
    ids=["unknown cover", "the run sees the child", "a server out of sight"],
)
@pytest.mark.parametrize(
    ("slowness", "factor", "reason"),
    [(1.2, 1, "machine_slower"), (0.7, 1, "within_tolerance"), (1, 1.25, "slower"), (1.2, 2, "slower")],
)
def test_unseen_work_may_follow_the_host(counters, slowness, factor, reason):
    host = Host()
    run = stretched(factor, host.processes(3, slowness=slowness, **counters))
    assert judge(host.processes(5, **UNSEEN), run, DEFAULTS).reason == reason


@pytest.mark.parametrize("counters", [UNSEEN, ASLEEP])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "inconclusive"), (10, "regressed")])
def test_a_sleeping_mock_on_a_busy_machine(counters, factor, verdict):
    host = Host(share=0)
    run = stretched(factor, host.processes(1, slowness=4, health=BUSY, **counters))
    assert judge(host.processes(5, health=CALM, **counters), run, DEFAULTS, machine=NO_GPU).verdict == verdict


def test_a_machine_that_is_as_busy_as_it_was_excuses_no_sleep():
    host = Host(share=0)
    baseline, run = (host.processes(count, health=BUSY, **ASLEEP) for count in (5, 3))
    assert judge(baseline, stretched(1.25, run), DEFAULTS).verdict == "regressed"


@pytest.mark.parametrize(("health", "verdict"), [(CALM, "regressed"), (BUSY, "inconclusive")])
def test_threads_that_end_side_by_side_may_have_waited_uncounted(health, verdict):
    host = Host()
    baseline = host.processes(5, cpu=1.8, queued=0, inferred=0, health=CALM)
    run = stretched(1.8, host.processes(3, cpu=1, queued=0, inferred=0, health=health))
    assert judge(baseline, run, DEFAULTS).verdict == verdict


@pytest.mark.parametrize(("pressure", "verdict"), [(0.01, "regressed"), (0.4, "inconclusive")])
def test_slow_calls_that_no_counter_explains(pressure, verdict):
    def process(extra_us, health):
        return calls([(60_000 + 100 * n + extra_us * (n % 3 == 0), 60_000, 0, 7000) for n in range(12)], health)

    run = [process(120_000, Health(cores=2, other_cores=2 * pressure, cpu_pressure=pressure))] * 3
    assert judge([process(0, CALM)] * 5, run, OF_A_CALL, kind="call").metrics["slow_calls_s"].verdict == verdict


def in_turns(cpu_us, sleep_us, rng):
    """Three processes on a machine so busy that all of the unexplained time counts as a wait."""

    def trial(turn):
        cpu, rest = round(cpu_us * rng.uniform(0.99, 1.01)), sleep_us + round(cpu_us * rng.uniform(0, 2))
        return Trial(turn=turn, waits_us=(cpu + rest,), cpu_us=cpu, queued_us=rest, inferred_us=rest)

    return [Process(trials=tuple(map(trial, range(10)))) for _ in range(3)]


@pytest.mark.parametrize("seed", range(5))
def test_in_pairs_an_inferred_wait_shows_more_work_and_hides_no_sleep(seed):
    rng = random.Random(seed)
    old = in_turns(100_000, 0, rng)
    assert judge(old, in_turns(125_000, 0, rng), OF_A_CALL, kind="call", paired=True).verdict == "regressed"
    assert judge(old, in_turns(100_000, 40_000, rng), OF_A_CALL, kind="call", paired=True).verdict in (
        "inconclusive",
        "regressed",
    )
