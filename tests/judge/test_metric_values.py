"""Metrics from token times."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pytest_llmperf.records import metrics
from pytest_llmperf.records.formulas import longest_gap
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Memory, Process, Trial
from support.records import measurement


def process(*trials_ms, **fields):
    trials = (Trial(waits_us=tuple(round(wait * 1000) for wait in waits)) for waits in trials_ms)
    return Process(trials=tuple(trials), **fields)


def summarize(processes, kind="stream"):
    return metrics.summarize(measurement(processes=tuple(processes), kind=kind))


def value(name, processes):
    return METRICS[name].value(processes)


def test_a_sweep_has_no_figure_that_counts_from_the_start():
    figures = summarize([process([100, 20, 20], prompt_tokens=9)], "sweep")
    assert {name for name, each in figures.items() if each is not None} == {"tokens_per_second", "token_gap_s"}


def test_each_metric_by_its_definition():
    fields = {"prompt_tokens": 500, "load_s": 3.0, "first_call_s": 2.0, "memory": Memory(7, "cuda")}
    fields["unseen"] = process([100, 200, 200]).trials
    fields |= {"load_peak": Memory(8, "host"), "idle_cores": 0.25, "import_s": 1.5}
    fields["first_calls"] = (Trial(prompt=0, queued_us=95_000, waits_us=(600_000,)),)
    made = process([100, 20, 60, 20], batch_size=2, kept_bytes=9, **fields)
    usual = replace(made.trials[0], reasoning=2, prompt=0, cpu_us=80_000, millijoules=4000)
    trials = [replace(usual, tail_us=tail_us) for tail_us in (5000, 5000, 5000, 400_000)]
    figures = summarize([replace(made, trials=tuple(trials), audio_s=2.0)])
    assert {name: each for name, each in figures.items() if "stream" in METRICS[name].kinds} == pytest.approx(
        {
            "ttft_s": 0.1,
            "tokens_per_second": 60,
            "token_gap_s": 0.06,
            "peak_memory_bytes": 7,
            "unseen_tokens_per_second": 10,
            "end_to_end_tokens_per_second": 40,
            "prefill_tokens_per_second": 5000,
            "answer_s": 0.18,
            "latency_s": 0.2,
            "call_s": 0.205,
            "real_time_factor": 0.1025,
            "slow_calls_s": 0.6,
            "kept_bytes": 9,
            "load_s": 3.0,
            "first_call_s": 2.0,
            "answer_drift": None,
            "load_peak_bytes": 8,
            "idle_cores": 0.25,
            "import_s": 1.5,
            "cpu_per_token_s": 0.01,
            "joules_per_token": 0.5,
            "new_input_s": 0.3,
        }
    )


def test_tokens_that_came_with_the_first_are_not_decoding():
    assert value("tokens_per_second", [process([100, 0, 0.01, 50, 49.99])]) == pytest.approx(20)


@pytest.mark.parametrize("waits", [[100], [100, 0.2, 0.3, 0.4]], ids=["one token", "buffered"])
def test_no_decode_speed(waits):
    assert value("tokens_per_second", [process(waits)]) is None


def test_unknown_is_none_and_never_zero():
    known = {name for name, each in summarize([process([100])]).items() if each is not None}
    assert known == {"ttft_s", "end_to_end_tokens_per_second", "latency_s"}
    assert summarize([]) == dict.fromkeys(METRICS)


def test_a_process_counts_once_however_many_trials_it_has():
    assert value("ttft_s", [process(*[[10]] * 9), process([20]), process([30], [30], [900])]) == 0.02


def test_the_gap_is_a_wait_that_recurs():
    processes = [process([500, 10, 10, 40], [500, 900, 10, 40], [500, 10, 10, 40])]
    assert (value("token_gap_s", processes), longest_gap(processes)[1]) == (0.04, 4)


def test_the_gap_ignores_positions_that_few_trials_reached():
    processes = [process([5, 10, 20], [5, 10, 20], [5, 10, 20, 900], [5, 10, 20], [5])]
    assert (value("token_gap_s", processes), longest_gap(processes)[1]) == (0.02, 3)


some_trials_ms = st.lists(st.lists(st.integers(1, 1000), min_size=2, max_size=9), min_size=1, max_size=5)


@given(some_trials_ms, st.integers(2, 9))
def test_stretching_time_stretches_every_metric(trials_ms, factor):
    stretched = [[wait * factor for wait in waits] for waits in trials_ms]
    old, new = (summarize([process(*each, prompt_tokens=9)]) for each in (trials_ms, stretched))
    for name in ("ttft_s", "token_gap_s", "latency_s"):
        assert new[name] == pytest.approx(old[name] * factor)
    for name in ("tokens_per_second", "end_to_end_tokens_per_second", "prefill_tokens_per_second"):
        assert new[name] == pytest.approx(old[name] / factor)


@given(st.lists(some_trials_ms, min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_the_order_of_trials_and_processes_does_not_matter(by_process, rng):
    shuffled = [rng.sample(trials, len(trials)) for trials in rng.sample(by_process, len(by_process))]
    one, other = (summarize([process(*trials) for trials in each]) for each in (by_process, shuffled))
    assert one == other


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=9), st.integers(1, 64))
def test_the_metrics_of_one_trial_add_up(waits_ms, rows):
    figures = summarize([process(waits_ms, batch_size=rows)])
    token_s = rows / figures["tokens_per_second"]
    assert figures["ttft_s"] + (len(waits_ms) - 1) * token_s == pytest.approx(figures["latency_s"])
    assert figures["end_to_end_tokens_per_second"] * figures["latency_s"] == pytest.approx(rows * len(waits_ms))
    assert figures["token_gap_s"] == max(waits_ms[1:]) / 1000


@given(some_trials_ms, st.integers(1, 10_000))
def test_a_later_first_token_leaves_the_decoding_alone(trials_ms, delay_ms):
    later = [[waits[0] + delay_ms, *waits[1:]] for waits in trials_ms]
    old, new = (summarize([process(*each)]) for each in (trials_ms, later))
    assert (new["tokens_per_second"], new["token_gap_s"]) == (old["tokens_per_second"], old["token_gap_s"])
    assert new["ttft_s"] == pytest.approx(old["ttft_s"] + delay_ms / 1000)
