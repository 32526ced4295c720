"""What holds for any timings."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_hosts import Host, rewritten, slowed
from msgspec.structs import replace
from schedule import DEFAULTS, judge

from pytest_llmperf.judge.renewal import smallest_shown
from pytest_llmperf.records.limits import MAX_WAIT_US
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Health, Memory, Process, Trial
from support.records import measurement

quick = settings(max_examples=40)
GREEN_TO_RED = ["improved", "pass", "inconclusive", "regressed"]

hosts = st.builds(
    Host,
    seed=st.integers(0, 1000),
    between=st.floats(0, 0.2),
    wander=st.floats(0, 0.2),
    share=st.floats(0, 1.2),
    token_jitter=st.floats(0.001, 0.3),
    has_probe=st.booleans(),
)
microseconds = st.sampled_from([0, 1, 50, MAX_WAIT_US]) | st.integers(0, 100_000)
counts = st.none() | st.sampled_from([0, 1, 2**62]) | st.integers(0, 100_000)
amounts = st.none() | st.floats(0, 64)
trials = st.builds(
    Trial,
    waits_us=(st.lists(microseconds, min_size=1, max_size=4) | st.lists(microseconds, min_size=13, max_size=13)).map(
        tuple
    ),
    turn=st.none() | st.integers(0, 3),
    probe_us=st.none() | microseconds,
    cpu_us=counts,
    queued_us=counts,
)
processes = st.builds(
    Process,
    trials=st.lists(trials, min_size=1, max_size=4).map(tuple),
    prompt_tokens=counts,
    load_s=amounts,
    first_call_s=amounts,
    memory=st.none() | st.builds(Memory, st.integers(0, 2**62), st.just("cuda")),
    health=st.none() | st.builds(Health, cores=counts, other_cores=amounts, stolen_cores=amounts, power_limit_w=counts),
)
sides = st.lists(processes, min_size=1, max_size=3)


@quick
@given(hosts, st.floats(0.7, 1.5), st.randoms(use_true_random=False))
def test_the_order_of_processes_does_not_matter(host, factor, rng):
    baseline, run = host.processes(5), [slowed(each, decode=factor) for each in host.processes(3)]
    one, other = judge(baseline, run, DEFAULTS), judge(rng.sample(baseline, 5), rng.sample(run, 3), DEFAULTS)
    assert (one.verdict, one.reason) == (other.verdict, other.reason)
    assert one.metrics["tokens_per_second"].interval == pytest.approx(other.metrics["tokens_per_second"].interval)


@quick
@given(hosts, st.integers(1, 5), st.integers(1, 3), st.floats(0.5, 2))
def test_a_slower_run_is_never_judged_better(host, old_count, new_count, slowness):
    baseline, run = host.processes(old_count), host.processes(new_count, slowness=slowness)
    ranks = []
    for factor in (0.3, 0.8, 1, 1.06, 1.15, 1.5, 5):
        metrics = judge(baseline, [slowed(each, first=factor, decode=factor) for each in run], DEFAULTS).metrics
        ranks.append([GREEN_TO_RED.index(metrics[name].verdict) for name in ("ttft_s", "tokens_per_second")])
    for of_metric in zip(*ranks, strict=True):
        assert list(of_metric) == sorted(of_metric)


@quick
@given(hosts, st.floats(0.7, 1.5), st.sampled_from([2, 10, 1000]), st.integers(2, 64))
def test_units_do_not_matter_above_the_floors(host, factor, slower_clock, rows):
    """The same ratios on a model that takes longer for everything, beside another probe, for more rows at once."""

    def rescaled(process):
        stretched = rewritten(process, lambda waits, _: [wait * slower_clock for wait in waits])
        probed = (replace(trial, probe_us=trial.probe_us and 3 * trial.probe_us) for trial in stretched.trials)
        return replace(process, trials=tuple(probed), batch_size=rows, unit="items")

    baseline = [slowed(each, first=10) for each in host.processes(5)]
    run = [slowed(each, first=10 * factor, decode=factor) for each in host.processes(2)]
    one, other = judge(baseline, run, DEFAULTS), judge([*map(rescaled, baseline)], [*map(rescaled, run)], DEFAULTS)
    for name in ("ttft_s", "tokens_per_second"):
        assert one.metrics[name].verdict == other.metrics[name].verdict
        assert one.metrics[name].interval == pytest.approx(other.metrics[name].interval)


@quick
@given(st.integers(1, 2**40), st.lists(st.integers(0, 2**41), min_size=2, max_size=5).map(sorted))
def test_more_memory_is_never_judged_better(before, peaks):
    def using(peak):
        return [Process(trials=(Trial(waits_us=(1,)),), memory=Memory(peak, "cuda"))]

    verdicts = [judge(using(before), using(peak), DEFAULTS).metrics["peak_memory_bytes"].verdict for peak in peaks]
    assert verdicts == sorted(verdicts, key=GREEN_TO_RED.index)


@quick
@given(sides, sides, st.floats(0, 10), st.booleans())
def test_any_valid_input_gets_a_verdict_with_finite_figures(baseline, run, tolerance, paired):
    tolerances = dict.fromkeys(METRICS, tolerance)
    for metric in judge(baseline, run, tolerances, paired=paired).metrics.values():
        if metric.interval:
            assert -1 <= metric.interval[0] <= metric.change <= metric.interval[1] < math.inf
            assert metric.verdict != "regressed" or metric.change > tolerance
    assert all(
        0 <= size < math.inf for size in smallest_shown(measurement(processes=tuple(baseline)), tolerances).values()
    )


@quick
@given(sides, st.booleans())
def test_timings_never_differ_from_themselves(side, paired):
    assert judge(side, side, dict.fromkeys(METRICS, 0.0), paired=paired).verdict in ("pass", "inconclusive")


@quick
@given(st.lists(st.integers(1_000, 100_000), min_size=1, max_size=13), st.booleans())
def test_steady_timings_pass_against_themselves(waits_us, paired):
    side = [Process(trials=(Trial(waits_us=tuple(waits_us)),) * 10)] * 5
    assert judge(side, side, DEFAULTS, paired=paired).verdict == "pass"


@quick
@given(st.integers(0, 1000))
def test_timings_of_a_calm_host_pass_against_themselves(seed):
    side = Host(seed=seed).processes(5)
    assert judge(side, side, DEFAULTS).verdict == "pass"
