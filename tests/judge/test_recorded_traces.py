"""The rule's error rates on real recordings."""

import random

import pytest
from made_up_hosts import rewritten, slowed
from msgspec.structs import replace
from replay_traces import SLOWDOWNS, TRACES, read, replay
from schedule import DEFAULTS, check, judge

from pytest_llmperf.judge.renewal import smallest_shown
from support.records import measurement

pytestmark = pytest.mark.slow

LEAST_PASSED = {"h100": 0.95, "h200": 0.5, "cpu-idle": 0.5}
PLAIN = dict.fromkeys(["decode +50%", "first token +100%", "stall"], 0.95)
# What is not listed is left to the old side on that host. What is asked there is that it seldom passes.
LEAST_CAUGHT = {
    "h100": dict.fromkeys(SLOWDOWNS, 0.95),
    "h200": PLAIN | {"decode +10%": 0.2, "decode +25%": 0.8, "first token +10%": 0.1},
    "cpu-idle": dict.fromkeys(PLAIN, 0.85) | {"decode +25%": 0.5},
    "cpu-busy": {"decode +25%": 0.05, "decode +50%": 0.25, "first token +100%": 0.5, "stall": 0.7},
}


def target(targets, trace, default):
    return next((value for kind, value in targets.items() if trace.startswith(kind)), default)


@pytest.mark.parametrize("trace", TRACES)
def test_unchanged_code_raises_no_alarm(trace):
    rates = replay(trace, trace)
    assert rates.regressed <= 0.01
    assert rates.improved <= 0.01
    assert rates.passed >= target(LEAST_PASSED, trace, 0)
    if trace.startswith("h100"):
        assert rates.processes <= 1.2


@pytest.mark.parametrize("trace", ["traces/h100-quiet", "crews/h200-own-gpu"])
@pytest.mark.parametrize(("recorded", "passed"), [(3, 22), (10, 28)])
def test_on_a_calm_gpu_five_trials_of_one_worker_pass_and_hide_no_slowdown(trace, recorded, passed):
    def first(process, trials):
        return replace(process, trials=process.trials[:trials])

    rng, same, slower = random.Random(1), [], []
    for _ in range(40):
        run, *others = rng.sample(read(trace), 6)
        baseline = [first(each, recorded) for each in others]
        same.append(judge(baseline, [first(run, 5)]).verdict)
        slower.append(judge(baseline, [slowed(first(run, 5), decode=1.15)]).verdict)
    assert same.count("pass") >= passed
    assert not {"regressed", "improved"} & {*same}
    assert not {"pass", "improved"} & {*slower}


@pytest.mark.parametrize("slowdown", ["decode +10%", "first token +10%"])
def test_the_few_trials_of_a_recording_let_no_small_slowdown_pass_on_a_calm_gpu(slowdown):
    rates = replay("h100-quiet", "h100-quiet", slowdown, cut=True)
    assert rates.passed + rates.improved == 0


@pytest.mark.parametrize("slowdown", SLOWDOWNS)
@pytest.mark.parametrize("trace", TRACES)
def test_slowdowns_are_caught_or_left_open(trace, slowdown):
    rates = replay(trace, trace, slowdown)
    green = rates.passed + rates.improved
    assert rates.regressed >= target(LEAST_CAUGHT, trace, {}).get(slowdown, 0)
    assert green <= (0.3 if "+10%" in slowdown else 0.05)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("h200-bursts", "h200-crowded", "machine_slower"), ("h200-crowded", "h200-bursts", "machine_faster")],
)
def test_another_host_with_the_same_gpu_is_blamed(old, new, reason):
    rates = replay(old, new, cases=40)
    assert (rates.regressed, rates.improved, rates.passed) == (0, 0, 0)
    judgement = judge(read(f"traces/{old}")[3:8], read(f"traces/{new}")[5:6], DEFAULTS)
    assert (judgement.reason, judgement.needs_more) == (reason, False)
    assert "the machine itself is" in judgement.message


def test_a_long_first_token_that_outruns_a_slower_hosts_probe_is_doubt():
    slower = [slowed(each, first=1.5) for each in read("traces/h200-crowded")[:3]]
    assert judge(read("traces/h200-bursts")[:5], slower, DEFAULTS).reason == "machine_slower"


def test_slow_periods_raise_few_alarms_without_a_probe():
    processes = [
        replace(each, trials=tuple(replace(trial, probe_us=None) for trial in each.trials))
        for each in read("traces/h200-bursts")
    ]
    rings = [(processes * 2)[start : start + 12] for start in range(len(processes))]
    verdicts = [check(ring[:5], ring[later : later + 3])[0].verdict for ring in rings for later in range(5, 10)]
    assert verdicts.count("regressed") <= 1
    assert verdicts.count("pass") >= len(verdicts) / 5


@pytest.mark.parametrize("trace", ["h100-quiet", "h200-bursts", "h200-crowded", "cpu-idle"])
@pytest.mark.parametrize("moves", [False, True], ids=["same tokens", "other tokens in each trial"])
def test_a_cost_at_every_tenth_token_is_caught(trace, moves):
    def change(waits, trial):
        return [wait * (5 if index and (index + trial * moves) % 10 == 0 else 1) for index, wait in enumerate(waits)]

    processes = read(f"traces/{trace}")
    judgement, _ = check(processes[-5:], [rewritten(process, change) for process in processes[-8:-5]])
    # A cost that moves looks just like a noisy host's own jitter.
    assert judgement.verdict == "regressed" or (moves and "quiet" not in trace and judgement.verdict == "inconclusive")


@pytest.mark.parametrize(
    ("old", "new", "test", "verdict", "regressed"),
    [
        ("4.52.4", "4.53.3", "padded_batch", "regressed", "tokens_per_second"),
        ("4.52.4", "4.53.3", "chat", "pass", None),
        ("4.53.3", "4.54.1", "long_fp32", "regressed", "ttft_s"),
        ("4.53.3", "4.52.4", "padded_batch", "improved", None),
    ],
)
def test_real_releases(old, new, test, verdict, regressed):
    judgement = judge(*(read(f"releases/transformers-{release}", test) for release in (old, new)), DEFAULTS)
    assert judgement.verdict == verdict
    assert regressed is None or judgement.metrics[regressed].verdict == "regressed"


def test_a_noisy_baseline_admits_that_it_shows_less():
    quiet, busy = (
        smallest_shown(measurement(processes=tuple(read(f"traces/{name}")[2:7])), DEFAULTS)
        for name in ("h100-quiet", "cpu-busy")
    )
    assert 0.05 < quiet["tokens_per_second"] < 0.10
    assert busy["tokens_per_second"] > 0.25
    assert set(quiet) == {"ttft_s", "tokens_per_second", "token_gap_s"}
