"""Work on a shared CPU, whose speed drifts while the host probe stands still."""

import pytest
import schedule
from made_up_hosts import NO_GPU, Host, slowed
from replay_traces import DRIFTING, SERVED, read, replay
from schedule import DEFAULTS

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.judge.renewal import smallest_shown
from pytest_llmperf.records.measurement import Setup
from support.records import MACHINE, measurement

SPEED_ONLY = {"tokens_per_second": 0.05}


@pytest.mark.parametrize(("trace", "passed"), [(DRIFTING, 0.8), (SERVED, 0.35)])
def test_unchanged_code_raises_no_alarm(trace, passed):
    rates = replay(trace, trace, machine=NO_GPU, unchanged=True)
    assert rates.regressed + rates.improved <= 0.005
    assert rates.passed >= passed


@pytest.mark.parametrize(
    ("slowdown", "least"), [("decode +25%", 0.5), ("decode +50%", 0.95), ("first token +100%", 0.95), ("stall", 0.95)]
)
def test_slowdowns_beyond_the_drift_are_caught(slowdown, least):
    rates = replay(DRIFTING, DRIFTING, slowdown, machine=NO_GPU)
    assert rates.regressed >= least
    assert rates.passed + rates.improved == 0


def test_a_baseline_from_a_slow_moment_hides_no_slowdown_of_changed_code():
    processes = read(f"traces/{DRIFTING}")
    slow, calm = processes[14:19], [slowed(each, first=1.15, decode=1.15) for each in processes[39:42]]
    assert schedule.judge(slow, calm, DEFAULTS, machine=NO_GPU, unchanged=True).verdict == "pass"
    judgement = schedule.judge(slow, calm, DEFAULTS, machine=NO_GPU)
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", "host_drifts", False)


@pytest.mark.parametrize(("trace", "least"), [(DRIFTING, 0.98), (SERVED, 0.97)])
def test_the_interval_covers_the_drift(trace, least):
    processes, covered = read(f"traces/{trace}"), []
    for start in range(0, len(processes) - 5, 3):
        for later in range(start + 5, len(processes) - 3, 3):
            judgement = schedule.judge(
                processes[start : start + 5], processes[later : later + 3], SPEED_ONLY, machine=NO_GPU
            )
            low, high = judgement.metrics["tokens_per_second"].interval
            covered.append(low < 0 < high)
    assert sum(covered) >= least * len(covered)


def on(device):
    return Setup("transformers", {}, {device: 1000})


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        pytest.param({"setup": on("cpu")}, "host_drifts", id="a model on the CPU"),
        pytest.param({"machine": NO_GPU}, "host_drifts", id="a callable with no GPU"),
        pytest.param({"setup": on("cuda:0")}, "slower", id="a model on the GPU"),
        pytest.param({}, "slower", id="a callable beside a GPU"),
        pytest.param({"machine": None}, "slower", id="another harness"),
    ],
)
def test_whose_drift_is_allowed_for(fields, reason):
    processes = tuple(read(f"traces/{DRIFTING}"))
    calm, slow = (measurement(processes=each, **fields) for each in (processes[39:44], processes[14:17]))
    outcome = judge(slow, calm, DEFAULTS)
    assert outcome.reason == reason
    assert (
        ("a shared CPU drifts" in outcome.message) == (outcome.verdict == "inconclusive") == (reason == "host_drifts")
    )


@pytest.mark.parametrize(
    ("host", "cpu"),
    [(Host(between=0.003, wander=0.003), 1.0), (Host(between=0.02, wander=0.001), 0.01)],
    ids=["a calm host", "work that waits"],
)
def test_no_allowance_hides_a_small_slowdown_where_nothing_drifts(host, cpu):
    baseline, run = host.processes(5, cpu=cpu), [slowed(each, decode=1.12) for each in host.processes(3, cpu=cpu)]
    assert schedule.judge(baseline, run, DEFAULTS, machine=NO_GPU).verdict == "regressed"
    assert schedule.judge(baseline, host.processes(1, cpu=cpu), DEFAULTS, machine=NO_GPU).verdict == "pass"


def test_a_drifting_baseline_admits_that_it_shows_less():
    baseline = read(f"traces/{DRIFTING}")[:5]
    without, allowed = (
        smallest_shown(measurement(processes=tuple(baseline), machine=each), DEFAULTS) for each in (MACHINE, NO_GPU)
    )
    assert without["tokens_per_second"] < 0.15 < allowed["tokens_per_second"]
