"""Slowdowns that leave the first token and the pace of the usual call as they were."""

import random
from collections import Counter
from itertools import product

import pytest
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Health, Memory, Process, Trial
from pytest_llmperf.report.explanation import explain
from support.records import MACHINE, measurement

MIB = 2**20


def call(first_ms=30, gap_ms=5, count=10, **fields):
    """Of a callable that waits, and gives five characters an item."""
    usual = {"probe_us": 5000, "cpu_us": 100, "queued_us": 0, "tail_us": 0, "reasoning": 0, "characters": 5 * count}
    return Trial(waits_us=(round(first_ms * 1e3), *[round(gap_ms * 1e3)] * (count - 1)), **usual | fields)


def side(make=lambda _: call(), processes=3, trials=15, **fields):
    """`make` gets the number of the call within its process."""
    made = (tuple(replace(make(number), turn=number) for number in range(trials)) for _ in range(processes))
    return measurement(processes=tuple(Process(trials=each, unit="items", **fields) for each in made))


def judged(run, baseline=None, tolerance=None, **keywords):
    return judge(run, baseline or side(processes=5, trials=10), resolve_tolerances(tolerance), **keywords)


def one_in(period, slow):
    return lambda number: slow if number % period == period - 1 else call()


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("make", "headline", "cause"),
    [
        (one_in(4, call(750)), "regressed: slow calls", "the tail: 9 of 45 calls take 795 ms"),
        (one_in(3, call(330)), "regressed: slow calls", "they wait before the first token"),
        (one_in(4, call(tail_us=300_000)), "regressed: slow calls", "they wait after the first token"),
        (lambda _: call(count=60), "regressed: whole call 333% slower (75.0 ms -> 325 ms)", "output: 10 -> 60 items"),
        (lambda _: call(tail_us=40_000), "regressed: whole call", "after the last token: 0.00 ms -> 40.0 ms"),
        (lambda _: call(reasoning=6), "regressed: answer 100% later (30.0 ms -> 60.0 ms)", "reasoning: 0 -> 6 items"),
        (lambda _: call(reasoning=10), "regressed (output_lost): The answer no longer comes", ""),
        (lambda _: call(5, count=1), "regressed (output_lost): The output has shrunk to 1 item, from 10", ""),
        (lambda _: call(5, count=3), "regressed (output_lost): The output has shrunk to 3 items", ""),
        (lambda _: call(gap_ms=0), "regressed (output_lost): The output now comes all at once", ""),
    ],
)
def test_it_is_red_and_says_why(make, headline, cause, paired):
    text = explain(judged(side(make), side(processes=3 if paired else 5), paired=paired))
    assert text.startswith(headline)
    assert cause in text


def test_what_follows_from_a_slower_pace_is_not_told_again():
    assert "whole call" not in explain(judged(side(lambda _: call(gap_ms=10))))


@pytest.mark.parametrize(
    "slow", [call(750, queued_us=600_000), call(300, cpu_us=345_000, probe_us=10_000)], ids=["run queue", "probe"]
)
def test_slow_calls_that_the_machine_explains_pass(slow):
    assert judged(side(one_in(4, slow))).metrics["slow_calls_s"].verdict == "pass"


def test_a_machine_that_is_as_busy_for_the_usual_calls_explains_none():
    def busy(number):
        trial = one_in(4, call(750))(number)
        share, probe_us = (0.4, 0.5, 0.6)[number % 3], (5000, 12_000, 15_000)[number % 3]
        return replace(trial, queued_us=round(share * trial.whole_us), cpu_us=trial.whole_us // 3, probe_us=probe_us)

    assert judged(side(busy)).metrics["slow_calls_s"].verdict == "regressed"


def test_one_slow_call_wants_more_trials_and_then_passes():
    assert judged(side(one_in(9, call(900)), 1, 9)).needs_more
    run = side(processes=1)
    assert judged(replace(run, processes=(*run.processes, *side(one_in(9, call(900)), 1).processes))).verdict == "pass"


def test_slow_calls_that_the_baseline_had_pass():
    assert judged(side(one_in(4, call(750))), side(one_in(4, call(750)), 5, 10)).verdict == "pass"


def test_on_a_gpu_whose_other_users_are_unknown_only_pairs_blame_the_code():
    run = side(one_in(4, call(750)), health=Health(gpu_throttle=()))
    assert (judged(run).verdict, judged(run, side(), paired=True).verdict) == ("inconclusive", "regressed")


def test_answers_of_sampled_length_are_not_red_until_they_run_longer():
    rng = random.Random(0)

    def verdict(times):
        baseline = side(lambda _: call(count=rng.randint(5, 40)), 5, 10)
        return judged(side(lambda _: call(count=times * rng.randint(5, 40))), baseline).verdict

    assert not {verdict(1) for _ in range(100)} & {"regressed", "improved"}
    assert Counter(verdict(6) for _ in range(20)) == {"regressed": 20}


@pytest.mark.parametrize("late_gap_ms", [6, 25])
def test_a_slowdown_that_sets_in_late_is_red_from_thirty_trials_on(late_gap_ms):
    outcome = judged(side(lambda number: call(gap_ms=late_gap_ms if number > 22 else 5), trials=30), side(trials=30))
    assert outcome.verdict == "regressed"
    assert outcome.causes[0].startswith("trend: calls grow slower, from 75.0 ms at first")


def test_ageing_that_the_baseline_had_passes():
    ageing = side(lambda number: call(gap_ms=5 + number / 10), trials=40)
    assert judged(ageing, ageing).verdict == "pass"


@pytest.mark.parametrize(("before", "now", "verdict"), [(0, 0.9, "pass"), (0, 2, "regressed"), (5, 5.5, "pass")])
def test_memory_kept_by_each_call(before, now, verdict):
    outcome = judged(side(kept_bytes=round(now * MIB)), side(kept_bytes=before * MIB))
    assert outcome.verdict == verdict
    assert ("kept by each call 2.00 MiB more (0.00 MiB -> 2.00 MiB)" in explain(outcome)) == (now == 2)


@pytest.mark.parametrize(("calls", "verdict"), [(100, "pass"), (200, "regressed")])
def test_growth_must_outlast_the_baselines_cache(calls, verdict):
    assert judged(side(kept_bytes=2 * MIB, kept_calls=calls), side(kept_bytes=0, kept_calls=120)).verdict == verdict


def test_memory_that_can_no_longer_be_counted_is_not_green_and_wants_no_more_processes():
    outcome = judged(side(), side(memory=Memory(MIB, "cpu")))
    assert (outcome.verdict, outcome.reason, outcome.needs_more) == ("inconclusive", "unknown_metric", False)


def test_a_baseline_that_lacks_what_a_metric_needs_is_judged_on_the_others():
    old = side(lambda _: call(tail_us=None, reasoning=None, characters=None))
    outcome = judged(side(lambda _: call(tail_us=50_000, reasoning=3), kept_bytes=9 * MIB), old)
    assert (outcome.verdict, outcome.metrics["call_s"].verdict) == ("pass", None)


@pytest.mark.parametrize(("gap_ms", "verdict"), [(11.25, "pass"), (15, "regressed")])
def test_the_same_text_in_larger_items_is_judged_by_its_time(gap_ms, verdict):
    outcome = judged(side(lambda _: call(gap_ms=gap_ms, count=5, characters=50)), tolerance={"token_gap_s": "900%"})
    assert (outcome.verdict, outcome.metrics["tokens_per_second"].verdict) == (verdict, None)
    assert "characters in an item: 5.0 -> 10.0" in explain(outcome)


def test_fewer_tokens_in_a_chunk_and_buffering_are_causes():
    def held_back(_):
        return replace(call(count=32, chunks=9), waits_us=(30_000, *[5000] * 7, 120_000, *[0] * 23))

    text = explain(judged(side(held_back), side(lambda _: call(count=32, chunks=32))))
    assert "before token 9" in text
    assert "buffering: 24 items are held back and come at once, from number 9 on" in text
    assert "tokens in a chunk: 1.00 -> 3.56" in text


def test_a_start_that_got_much_slower_is_told():
    outcome = judged(side(first_call_s=1.5, load_s=2.1), side(first_call_s=0.5, load_s=2))
    assert (outcome.verdict, outcome.notes) == ("pass", ("The first call got much slower: 500 ms -> 1.50 s.",))


def test_output_that_an_earlier_release_counted_otherwise_is_stale_and_never_red():
    run = side(lambda _: call(300), counting=2, counted_so_since=2)
    assert (judged(run).verdict, judged(run).reason) == ("stale", "counting_changed")
    assert judged(run, side(counting=2)).verdict == "regressed"


def test_one_name_for_two_kinds_of_machine_gives_no_pass():
    there, here = (replace(side(), machine=replace(MACHINE, name="ci", cpu=cpu)) for cpu in ("Xeon", "EPYC"))
    assert (judged(here, there).verdict, judged(here, there).reason) == ("inconclusive", "other_hardware")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("10%", {"call_s": 0.1, "answer_s": 0.1, "slow_calls_s": 0.5, "peak_memory_bytes": 0.05, "kept_bytes": 0}),
        ("80%", {"call_s": 0.8, "slow_calls_s": 0.8, "token_gap_s": 0.8, "peak_memory_bytes": 0.05}),
        ({"ttft_s": "40%"}, {"call_s": 0.05, "answer_s": 0.05, "tokens_per_second": 0.05}),
        ({"ttft_s": "40%", "call_s": "2%"}, {"call_s": 0.02}),
    ],
)
def test_tolerances(given, expected):
    assert resolve_tolerances(given).items() >= expected.items()


def served(first_ms, gap_ms, together=1, count=128, **fields):
    """Of a server, whose first tokens come `together`."""
    waits = (round(first_ms * 1e3), *[0] * (together - 1), *[round(gap_ms * 1e3)] * (count - together))
    return Trial(waits_us=waits, probe_us=5000, cpu_us=100, queued_us=0, **fields)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [
        pytest.param(served(100, 0, together=128), served(100, 4), "regressed", id="all at once, then spread out"),
        pytest.param(served(500, 0, together=128), served(400, 4), "regressed", id="begins sooner and ends later"),
        pytest.param(served(500, 4, together=120), served(400, 4), "regressed", id="most at once"),
        pytest.param(served(2, 0.17, count=6), served(2, 3, count=6), "regressed", id="too quick for a pace"),
        pytest.param(served(500, 0, together=128), served(119, 3), "improved", id="ends as soon"),
        pytest.param(served(2, 0.17, count=6), served(2, 0.21, count=6), "pass", id="only just has a pace"),
    ],
)
def test_tokens_that_came_with_the_first_must_not_come_later(before, now, verdict, paired):
    outcome = judged(side(lambda _: now), side(lambda _: before), paired=paired)
    assert outcome.verdict == verdict
    assert outcome.metrics["latency_s"].verdict == ("regressed" if verdict == "regressed" else "pass")


def test_nor_must_they_for_one_prompt_of_a_set():
    def answers(to_the_last):
        made = side(lambda n: replace(to_the_last if n % 3 == 2 else served(100, 4), prompt=n % 3), trials=18)
        return replace(made, prompts=((1, 80), (2, 80), (3, 80)))

    outcome = judged(answers(served(100, 4)), answers(served(100, 0, together=128)))
    assert (outcome.verdict, outcome.metrics["latency_s"].verdict) == ("regressed", "regressed")


def test_an_answer_that_ends_far_later_is_red_however_its_tokens_were_spread():
    rng = random.Random(0)
    shapes = list(product([2, 20, 500], [0, 0.03, 0.17, 4], [1, 2, 16, 31]))
    trials = [served(first_ms, gap_ms, together, count=32) for first_ms, gap_ms, together in shapes]
    later = [(old, new) for old, new in product(trials, trials) if new.whole_us > 1.3 * old.whole_us + 4000]

    def verdict(old, new):
        return judged(side(lambda _: new), side(lambda _: old)).verdict

    assert {verdict(*pair) for pair in rng.sample(later, 100)} == {"regressed"}


def test_a_stream_that_stays_one_is_judged_on_its_first_token_and_its_pace():
    stream = side(lambda _: served(100, 4))
    assert judged(stream, stream).metrics["latency_s"].verdict is None
