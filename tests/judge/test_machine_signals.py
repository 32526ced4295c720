"""What the machine can explain, what it cannot, and how that is told."""

import pytest
from made_up_hosts import Host
from msgspec.structs import replace
from schedule import DEFAULTS, check, judge

from pytest_llmperf.judge.machine_state import describe_machine
from pytest_llmperf.records.samples import Health

HEALTHY = Health(cores=2, threads=2, other_cores=0.0, gpu_users=0, gpu_throttle=(), power_limit_w=700)


def times(factor, processes):
    """Longer trials, with the same shares of CPU time and of queueing."""

    def stretched(trial):
        counts = {name: round(us * factor) for name in ("cpu_us", "queued_us") if (us := getattr(trial, name))}
        return replace(trial, waits_us=tuple(round(wait * factor) for wait in trial.waits_us), **counts)

    return [replace(process, trials=tuple(map(stretched, process.trials))) for process in processes]


@pytest.mark.parametrize(
    ("slowness", "reason", "suspect"),
    [(1.4, "machine_slower", True), (3, "machine_slower", False), (0.7, "machine_faster", True)],
)
def test_a_host_of_another_speed_is_reported_with_the_probe(slowness, reason, suspect):
    host = Host()
    judgement = judge(host.processes(5), host.processes(1, slowness=slowness), DEFAULTS)
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", reason, suspect)
    assert "the machine itself is" in judgement.message
    assert "speed test 5.0 -> " in judgement.machine_state


@pytest.mark.parametrize(
    ("slowness", "factor", "reason"),
    [(1.25, 1.5, "machine_slower"), (3, 5, "machine_slower"), (0.7, 1.5, "machine_faster"), (1.25, 4, "slower")],
)
def test_on_a_host_of_another_speed_only_a_gross_slowdown_is_red(slowness, factor, reason):
    host = Host()
    assert judge(host.processes(5), times(factor, host.processes(3, slowness=slowness)), DEFAULTS).reason == reason


def test_a_faster_host_does_not_turn_a_slowdown_green():
    host = Host()
    judgement = judge(host.processes(5), times(1.5, host.processes(3, slowness=1 / 1.5)), DEFAULTS)
    assert (judgement.verdict, judgement.reason) == ("inconclusive", "machine_faster")


@pytest.mark.parametrize("slowness", [0.33, 3])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.2, "regressed")])
def test_the_probe_has_no_say_on_a_callable_that_waits(slowness, factor, verdict):
    host = Host(share=0, wander=0.1)
    idle = {"cpu": 0.01, "queued": 0, "inferred": 0, "health": HEALTHY}
    baseline, run = host.processes(5, **idle), host.processes(3, **idle, slowness=slowness)
    assert check(baseline, times(factor, run))[0].verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.15, "regressed")])
def test_a_restless_probe_has_little_say_on_work_that_spins_on_the_gpu(factor, verdict):
    host = Host(share=0, wander=0.2, between=0.003, token_jitter=0.005)
    baseline, run = host.processes(5, cpu=1), host.processes(3, cpu=1, slowness=1.15)
    assert check(baseline, times(factor, run))[0].verdict == verdict


def test_gpu_bound_work_may_turn_host_bound_on_a_far_slower_host():
    host = Host(share=0, wander=0.03, between=0.003, token_jitter=0.005)
    judgement = judge(host.processes(5, cpu=1), times(1.8, host.processes(3, cpu=1, slowness=2.7)), DEFAULTS)
    assert (judgement.verdict, judgement.reason) == ("inconclusive", "machine_slower")


@pytest.mark.parametrize(
    ("factor", "signals"),
    [
        pytest.param(30, {"cpu": 1, "queued": 1.0}, id="two threads at a barrier"),
        pytest.param(2.2, {"cpu": 0.5, "queued": 0.5}, id="one thread"),
        pytest.param(5, {"cpu": 1, "health": Health(cores=2, threads=2, other_cores=1.1)}, id="no run-queue count"),
        pytest.param(2, {"cpu": 1, "queued": 0, "health": Health(cores=2, stolen_cores=0.6)}, id="steal"),
    ],
)
def test_a_busy_cpu_that_the_probe_misses_is_not_red(factor, signals):
    host = Host()
    baseline = host.processes(5, cpu=1.9, queued=0.01, health=HEALTHY)
    judgement = judge(baseline, times(factor, host.processes(3, **signals)), DEFAULTS)
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", "cpu_contended", True)
    assert "waited for a core" in judgement.machine_state


def test_the_short_wait_for_a_core_that_any_machine_has_excuses_nothing():
    host = Host(between=0.003)
    baseline, run = host.processes(5, cpu=1, queued=0.03), host.processes(3, cpu=1, queued=0.03)
    assert judge(baseline, times(1.075, run), DEFAULTS).verdict == "regressed"


def test_threads_that_crowd_each_other_out_are_the_codes_fault():
    host = Host()
    baseline = host.processes(5, cpu=1.9, queued=0.01, health=HEALTHY)
    run = host.processes(1, cpu=1.98, queued=6, health=Health(cores=2, threads=8, other_cores=0.02))
    judgement = judge(baseline, times(3, run), DEFAULTS)
    assert judgement.verdict == "regressed"
    assert "8 threads share 2 usable cores" in judgement.machine_state


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.5, "regressed")])
def test_a_calm_process_outweighs_a_hindered_one(factor, verdict):
    host = Host()
    run = times(4, host.processes(1, cpu=1, queued=0.9)) + host.processes(1, cpu=1, queued=0)
    assert judge(host.processes(5, cpu=1, queued=0), times(factor, run), DEFAULTS).verdict == verdict


def test_contention_in_the_baseline_does_not_cancel_the_runs():
    host = Host()
    baseline, run = host.processes(5, cpu=1, queued=1.0), host.processes(3, cpu=1, queued=0.8)
    assert judge(baseline, times(2, run), DEFAULTS).verdict == "inconclusive"


def test_a_baseline_from_a_busy_cpu_cannot_vouch_for_a_run():
    host = Host()
    baseline, run = host.processes(5, cpu=0.5, queued=0.5), host.processes(3, cpu=1, queued=0)
    judgement = judge(times(2, baseline), times(2, run), DEFAULTS)
    assert (judgement.verdict, judgement.reason) == ("inconclusive", "baseline_contended")
    assert "at the time of the baseline: threads waited" in judgement.machine_state


@pytest.mark.parametrize(
    ("health", "reason", "suspect", "text"),
    [
        (Health(gpu_users=2), "gpu_shared", True, "2 other programs use the GPU"),
        (Health(gpu_throttle=("heat", "power cap")), "gpu_throttled", True, "throttled (heat)"),
        (Health(power_limit_w=350), "gpu_power_limited", False, "350 W, down from 700 W"),
        (Health(swapping=True), "swapping", True, "swapping"),
        (Health(tracer="coverage"), "tracer_active", False, "tracer is active (coverage)"),
    ],
)
def test_an_obstacle_excuses_a_slowdown_and_does_not_block_a_pass(health, reason, suspect, text):
    host = Host()
    baseline, run = host.processes(5, health=HEALTHY), host.processes(1, health=health)
    judgement = judge(baseline, times(1.8, run), DEFAULTS)
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", reason, suspect)
    assert text in judgement.message
    assert text in judgement.machine_state
    assert judge(baseline, run, DEFAULTS).verdict == "pass"


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        (Health(gpu_users=1), Health(gpu_users=1), "another program uses the GPU, as in the baseline"),
        (HEALTHY, Health(gpu_throttle=("power cap",)), "healthy: GPU at its power cap"),
    ],
)
def test_what_is_usual_excuses_nothing(old, new, text):
    host = Host()
    judgement = judge(host.processes(5, health=old), times(1.8, host.processes(1, health=new)), DEFAULTS)
    assert judgement.verdict == "regressed"
    assert text in judgement.machine_state


@pytest.mark.parametrize(
    ("health", "text"),
    [
        (HEALTHY, "healthy: no other GPU user, no throttling, speed test same"),
        (Health(gpu_throttle=()), "healthy: no throttling, speed test same"),
        (Health(other_cores=0.0), "healthy: no busy neighbour on the CPU, speed test same"),
        (Health(other_cores=3.2), "other programs kept 3.2 cores busy; speed test same"),
        (Health(quota_stall=0.4), "the CPU quota ran out in 40% of its periods; speed test same"),
        (None, "health unknown: speed test same"),
    ],
)
def test_the_machine_line_claims_only_what_was_seen(health, text):
    run = Host().processes(1, health=health)
    assert describe_machine(run, run) == text


def test_the_machine_line_without_a_baseline():
    assert describe_machine([], Host(wander=0).processes(1)) == "health unknown: speed test 5.0 ms"
    assert describe_machine([], Host(has_probe=False).processes(1)) is None
