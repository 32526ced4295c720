"""Verdicts on timings and memory, on a machine that is in order."""

import numpy as np
import pytest
from made_up_hosts import BY_THE_COMMON_RULE, OF_A_STREAM, Host, of_a_callable, rewritten, slowed
from msgspec.structs import replace
from schedule import DEFAULTS, check, judge

from pytest_llmperf.judge.messages import finding
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Memory, Process, Trial
from pytest_llmperf.records.units import relative
from pytest_llmperf.records.verdicts import MetricVerdict

GIB = 2**30


def outcome(judgement):
    return judgement.verdict, judgement.reason


def test_unchanged_code_passes_with_one_process_and_shows_every_metric():
    host = Host()
    judgement = judge(host.processes(5), host.processes(1), DEFAULTS)
    assert (*outcome(judgement), judgement.needs_more) == ("pass", "within_tolerance", False)
    assert list(judgement.metrics) == OF_A_STREAM
    latency, ttft = judgement.metrics["latency_s"], judgement.metrics["ttft_s"]
    assert (latency.value, latency.verdict) == (pytest.approx(0.65, rel=0.05), None)
    assert ttft.interval[0] < 0 < ttft.interval[1] < 0.15
    assert 0.05 < ttft.detectable < 0.10


def test_a_small_slowdown_needs_more_than_one_process():
    host = Host()
    baseline, run = host.processes(5), [slowed(each, decode=1.12) for each in host.processes(3)]
    first, last = judge(baseline, run[:1], DEFAULTS), judge(baseline, run, DEFAULTS)
    assert (*outcome(first), first.needs_more) == ("inconclusive", "unconfirmed", True)
    assert outcome(last) == ("regressed", "slower")
    speed = last.metrics["tokens_per_second"]
    assert speed.interval[0] < 0.12 < speed.interval[1]
    assert relative(1 + speed.change) in last.message
    assert last.metrics["ttft_s"].verdict == "pass"


def test_a_speedup_is_an_improvement_unless_another_metric_pays_for_it():
    host = Host()
    baseline, [run] = host.processes(5), host.processes(1)
    assert outcome(judge(baseline, [slowed(run, decode=0.6)], DEFAULTS)) == ("improved", "faster")
    assert judge(baseline, [slowed(run, decode=0.6, first=2)], DEFAULTS).verdict == "regressed"


@pytest.mark.parametrize("has_probe", [True, False])
@pytest.mark.parametrize("trials", [1, 2, 3, 10])
@pytest.mark.parametrize("tokens", [1, 2, 32])
def test_twice_the_time_is_red_with_one_process_a_side(has_probe, trials, tokens):
    baseline, run = Host(has_probe=has_probe).processes(2, trials=trials, tokens=tokens)
    assert judge([baseline], [slowed(run, first=2, decode=2)], DEFAULTS).verdict == "regressed"
    assert judge([baseline], [run], DEFAULTS).verdict in ("pass", "inconclusive")


def test_a_stall_is_told_as_a_gap_with_its_position():
    host = Host()
    judgement = judge(host.processes(5, tokens=256), [slowed(host.processes(1, tokens=256)[0], stall=5)], DEFAULTS)
    assert [name for name, each in judgement.metrics.items() if each.verdict == "regressed"] == ["token_gap_s"]
    assert judgement.metrics["token_gap_s"].position == 2
    assert "token 2" in judgement.message


def test_one_hiccup_is_no_regression():
    host = Host()
    baseline, [run] = host.processes(5), host.processes(1)
    run = rewritten(run, lambda waits, trial: [wait * (20 if trial == 4 else 1) for wait in waits])
    assert judge(baseline, [run], DEFAULTS).needs_more
    assert judge(baseline, [run, *host.processes(1)], DEFAULTS).verdict == "pass"


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda waits, trial: [w * (1.6 if trial % 3 else 1) for w in waits], id="in most trials"),
        pytest.param(lambda waits, _: [w * (1 + index / 60) for index, w in enumerate(waits)], id="growing"),
    ],
)
def test_a_slowdown_that_spares_the_quickest_tokens_is_red(change):
    host = Host()
    judgement, _ = check(host.processes(5), [rewritten(each, change) for each in host.processes(3)])
    assert judgement.verdict == "regressed"


@pytest.mark.parametrize(("decode", "verdict"), [(1.0, "pass"), (1.3, "regressed")])
@pytest.mark.parametrize("shape", ["lengths differ", "tokens arrive in bunches"])
def test_irregular_output(shape, decode, verdict):
    host, rng = Host(), np.random.default_rng(0)

    def change(waits, _):
        if shape == "lengths differ":
            return waits[: rng.integers(1, len(waits))]
        for index in rng.choice(range(2, len(waits) - 1, 2), 8, replace=False):
            waits[index : index + 2] = waits[index] + waits[index + 1], 0
        return waits

    processes = [rewritten(each, change) for each in host.processes(8)]
    assert check(processes[:5], [slowed(each, decode=decode) for each in processes[5:]])[0].verdict == verdict


def test_tokens_that_come_in_a_bunch_set_no_pace_that_hides_a_slowdown():
    def bunched(process):
        return rewritten(process, lambda waits, trial: [100 if i == 5 + trial else w for i, w in enumerate(waits)])

    host = Host(between=0.05, wander=0, has_probe=False)
    baseline, run = host.processes(5), [slowed(each, decode=1.12) for each in host.processes(3)]
    plain = judge(baseline, run, DEFAULTS).metrics["tokens_per_second"]
    speed = judge([*map(bunched, baseline)], [*map(bunched, run)], DEFAULTS).metrics["tokens_per_second"]
    assert speed.change == pytest.approx(plain.change, abs=0.02)


def test_a_change_under_the_floor_passes():
    def instant(first_us):
        return [Process(trials=(Trial(waits_us=(first_us,)),) * 10)] * 5

    assert judge(instant(0), instant(500), DEFAULTS).verdict == "pass"
    assert judge(instant(500), instant(0), DEFAULTS).verdict == "pass"
    assert judge(instant(500), instant(2_000), DEFAULTS).verdict == "regressed"


@pytest.mark.parametrize(
    ("tolerance", "decode", "verdict"),
    [("0%", 1.0, "pass"), ("0%", 1.06, "regressed"), ("30%", 1.2, "pass"), ("30%", 1.4, "regressed")],
)
def test_tolerances(tolerance, decode, verdict):
    host = Host(between=0.005)
    baseline, run = host.processes(5), [slowed(each, decode=decode) for each in host.processes(3)]
    assert check(baseline, run, resolve_tolerances(tolerance))[0].verdict == verdict


@pytest.mark.parametrize("metric", [name for name in BY_THE_COMMON_RULE if name != "unseen_tokens_per_second"])
def test_every_metric_of_the_timed_trials_can_be_gated(metric):
    def side(count, cost):
        fields = {"load_s": 3 * cost, "first_call_s": cost, "memory": Memory(cost * GIB, "cuda"), "prompt_tokens": 512}
        return [
            of_a_callable(slowed(each, first=cost, decode=cost), cost * GIB) for each in host.processes(count, **fields)
        ]

    host = Host()
    baseline = side(5, 1)
    assert judge(baseline, side(3, 1), {metric: 0.1}).verdict == "pass"
    worse = judge(baseline, side(3, 2), {metric: 0.1})
    assert (worse.verdict, worse.metrics[metric].change) == ("regressed", pytest.approx(1, abs=0.1))
    assert 0.1 <= judge(baseline, baseline, {metric: 0.1}).metrics[metric].detectable + 1e-9 < 0.5


def test_no_common_metric_is_no_pass():
    host = Host()
    judgement = judge(host.processes(5), host.processes(1), {"load_s": 0.1})
    assert (*outcome(judgement), judgement.needs_more) == ("inconclusive", "nothing_to_compare", False)


@pytest.mark.parametrize(
    ("old", "new", "verdict", "reason"),
    [
        (Memory(GIB, "cuda"), Memory(2 * GIB, "cuda"), "regressed", "more_memory"),
        (Memory(2 * GIB, "cuda"), Memory(GIB, "cuda"), "improved", "less_memory"),
        (Memory(GIB, "cuda"), Memory(GIB + 2**25, "cuda"), "pass", "within_tolerance"),
        (Memory(0, "cuda"), Memory(2**23, "cuda"), "pass", "within_tolerance"),
        (Memory(GIB, "cuda"), Memory(2 * GIB, "nvml"), None, "unlike_sources"),
        (Memory(GIB, "cuda"), None, None, None),
    ],
)
def test_memory_at_the_same_speed(old, new, verdict, reason):
    host = Host()
    baseline, run = host.processes(5), host.processes(2)
    baseline[0], run[0] = replace(baseline[0], memory=old), replace(run[0], memory=new)
    judgement = judge(baseline, run, DEFAULTS)
    memory = judgement.metrics["peak_memory_bytes"]
    assert (memory.verdict, memory.reason, judgement.verdict) == (verdict, reason, verdict or "pass")


def test_small_steps_add_up_through_updates():
    host = Host(between=0.002)
    baseline, run = host.processes(5), [slowed(each, decode=1.04) for each in host.processes(3)]
    assert judge(baseline, run, DEFAULTS).verdict == "pass"
    judgement = judge(baseline, run, DEFAULTS, {"tokens_per_second": 1.04})
    assert judgement.verdict == "regressed"
    assert "4% of it in earlier updates" in judgement.message


def test_a_change_at_the_tolerance_is_left_open():
    baseline = Host().processes(5)
    judgement = judge(baseline, [slowed(each, decode=1.053) for each in baseline], DEFAULTS)
    assert outcome(judgement) == ("inconclusive", "near_tolerance")


@pytest.mark.parametrize(("unchanged", "verdict"), [(True, "pass"), (False, "inconclusive")])
def test_changed_code_passes_only_if_ten_more_points_are_ruled_out(unchanged, verdict):
    baseline = Host(between=0.25).processes(5)
    judgement = judge(baseline, baseline, {"tokens_per_second": 0.05}, unchanged=unchanged)
    assert judgement.verdict == verdict


def test_noise_is_admitted_with_what_could_have_been_shown():
    baseline = Host(between=0.3).processes(5)
    judgement = judge(baseline, baseline[:3], DEFAULTS)
    assert (*outcome(judgement), judgement.needs_more) == ("inconclusive", "too_noisy", True)
    assert "the times vary too much" in judgement.message
    assert judgement.metrics["tokens_per_second"].detectable > 0.3


@pytest.mark.parametrize(
    "noise",
    [{"between": 0.05}, {"between": 0.1}, {"wander": 0.15, "share": 0.4}, {"wander": 0.05, "has_probe": False}],
    ids=str,
)
def test_few_false_alarms_on_hosts_unlike_the_recorded_ones(noise):
    host = Host(**noise)
    verdicts = [check(host.processes(5), host.processes(3))[0].verdict for _ in range(100)]
    assert verdicts.count("regressed") + verdicts.count("improved") <= 3
    assert verdicts.count("pass") >= 45


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("idle_cores", "Idle CPU looks 50% higher"),
        ("unseen_tokens_per_second", "Decode at new lengths looks 50% slower"),
        ("slow_calls_s", "Slow calls look 50% slower"),
    ],
)
def test_a_finding_keeps_the_capitals_and_the_number_of_its_metric(name, sentence):
    assert finding(name, "stream", MetricVerdict(value=3, baseline=2, verdict="regressed", change=0.5)) == sentence
