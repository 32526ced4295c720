"""An old side that runs too, in pairs whose noise is known."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from made_up_hosts import BY_THE_COMMON_RULE, Host, made_up, of_a_callable, rewritten, slowed
from msgspec.structs import replace
from schedule import DEFAULTS, both_sides, judge, measured
from scipy import stats

from pytest_llmperf.judge import student, variants
from pytest_llmperf.judge.estimate import wants_more_turns
from pytest_llmperf.records.measurement import Variant
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Health, Memory, Process, Trial

SPEED = "tokens_per_second"
DEPTHS = (0, 1000, 2000, 4000, 8000, 16000)


def sides(pairs, **fields):
    return measured(*zip(*pairs, strict=True), **fields)


def judged(pairs, count, tolerances=DEFAULTS, **fields):
    return judge(*zip(*islice(pairs, count), strict=True), tolerances, paired=True, **fields)


def in_pairs(pairs, tolerances=DEFAULTS, **keywords):
    """As on a small host, where cheap trials take six turns or more."""
    return both_sides(pairs, tolerances, **keywords)[:2]


def one_by_one(pairs):
    return both_sides(pairs, exclusive=True)[:2]


def with_new(pairs, change):
    return ((old, change(new)) for old, new in pairs)


def test_unchanged_code_passes_at_two_pairs():
    judgement, pairs = in_pairs(made_up(), most=2)
    assert (judgement.verdict, pairs) == ("pass", 2)
    assert judgement.message.endswith("in 2 pairs.")


@pytest.mark.parametrize(("decode", "verdict"), [(1.25, "regressed"), (0.75, "improved")])
def test_a_plain_change_is_settled_at_two_pairs(decode, verdict):
    judgement, pairs = in_pairs(made_up(decode=decode), most=2)
    assert (judgement.verdict, pairs, judgement.metrics["ttft_s"].verdict) == (verdict, 2, "pass")
    assert judgement.metrics[SPEED].interval[0] < decode - 1 < judgement.metrics[SPEED].interval[1]
    assert judgement.message.endswith("beyond the tolerance of 5%, in 2 pairs.")


@pytest.mark.parametrize("decode", [0.1, 1, 10])
def test_one_pair_gives_no_sure_verdict_but_an_estimate(decode):
    judgement = judged(made_up(decode=decode), 1)
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", "one_pair", True)
    low, high = judgement.metrics[SPEED].interval
    assert 0.8 * decode < 1 + low < decode < 1 + high < 1.25 * decode


@pytest.mark.parametrize(
    ("keywords", "count", "reason"),
    [
        ({"decode": 1.11, "between": 0, "jitter": 0}, 2, "unconfirmed"),
        ({"decode": 1.053, "between": 0, "jitter": 0}, 8, "near_tolerance"),
        ({"jitter": 0.5}, 2, "too_noisy"),
    ],
)
def test_doubt_is_named(keywords, count, reason):
    judgement = judged(made_up(**keywords), count)
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", reason, True)
    assert f"{count} pairs" in judgement.message


@pytest.mark.parametrize(("between", "count"), [(0.015, 1), (0.015, 3), (0.03, 3), (0.05, 4), (0.05, 8)])
def test_the_interval_covers_the_truth(between, count):
    pairs = made_up(count, between=between, turns=4, tails=3)
    intervals = [judged(pairs, count, {SPEED: 0.05}).metrics[SPEED].interval for _ in range(300)]
    # 2.5 points are two standard errors of this simulation.
    assert np.mean([low <= 0 <= high for low, high in intervals]) >= 0.95 - 0.025


@pytest.mark.parametrize(("between", "most"), [(0.013, 0), (0.03, 0.01), (0.05, 0.03)])
def test_many_looks_at_several_metrics_raise_few_alarms(between, most):
    verdicts = Counter(in_pairs(made_up(seed, between=between))[0].verdict for seed in range(300))
    assert verdicts["regressed"] + verdicts["improved"] <= most * 300
    assert verdicts["pass"] >= 0.9 * 300


def test_a_small_slowdown_is_caught_although_processes_differ():
    verdicts = Counter(in_pairs(made_up(seed, between=0.03, decode=1.1))[0].verdict for seed in range(100))
    assert verdicts["regressed"] >= 80
    assert verdicts["pass"] <= 8


@pytest.mark.parametrize("confidence", [0.75, 0.95, 0.975, 0.998])
def test_students_t_matches_scipy(confidence):
    for freedom in (*(1 + step / 50 for step in range(150)), 4.5, 7, 30.3, 100, 1e4, 1e6):
        assert student.quantile(confidence, freedom) == pytest.approx(stats.t.ppf(confidence, freedom), rel=1e-6)


def test_turns_are_matched_by_number():
    pairs = with_new(made_up(turns=9), lambda new: replace(new, trials=new.trials[:2:-1]))
    assert judged(pairs, 2).verdict == "pass"


def test_a_hiccup_on_one_side_is_no_change():
    pairs = with_new(
        made_up(turns=6), lambda new: rewritten(new, lambda waits, turn: [w * (1 + 9 * (turn == 2)) for w in waits])
    )
    metrics = judged(pairs, 2).metrics
    assert {name for name, each in metrics.items() if each.verdict not in (None, "pass")} == {"slow_calls_s"}
    assert metrics["slow_calls_s"].reason == "unconfirmed"


def test_whole_processes_that_alternate_say_less():
    def reach(**keywords):
        return judged(made_up(between=0, turns=20, jitter=0.2, **keywords), 4).metrics[SPEED].detectable

    assert reach(in_turns=False) > 1.25 * reach()
    assert one_by_one(made_up(in_turns=False))[0].verdict == "pass"
    assert one_by_one(made_up(in_turns=False, decode=1.15))[0].verdict == "regressed"


@pytest.mark.parametrize(("decode", "verdict"), [(1, "pass"), (1.15, "regressed")])
def test_sides_of_unequal_numbers_or_with_some_turns_are_not_in_turns(decode, verdict):
    old, new = map(list, zip(*islice(made_up(in_turns=False, decode=decode), 5), strict=True))
    assert judge(old[:4], new, paired=True).verdict == verdict
    old[0] = replace(old[0], trials=tuple(replace(each, turn=0) for each in old[0].trials))
    assert judge(old, new, paired=True).verdict == verdict


@pytest.mark.parametrize(
    ("keywords", "wanted"),
    [
        ({"jitter": 0.2}, True),
        ({"jitter": 0.005, "between": 0, "decode": 1.055}, False),
        ({"jitter": 0.005, "between": 0.1}, False),
    ],
    ids=["jitter", "near the tolerance", "workers differ"],
)
def test_more_turns_are_wanted_only_where_they_help(keywords, wanted):
    old, new = sides(islice(made_up(turns=4, **keywords), 3))
    assert judge(old.processes, new.processes, paired=True).needs_more
    assert wants_more_turns(old, new, DEFAULTS) is wanted


def test_slow_calls_are_pooled_over_workers_of_two_turns():
    def second_is_slow(new):
        return rewritten(new, lambda waits, turn: [wait * (1 + 9 * turn) for wait in waits])

    assert judged(with_new(made_up(turns=2), second_is_slow), 6).metrics["slow_calls_s"].verdict == "regressed"


def queued(process, shares):
    """Each trial also waited for a core, for such a share of its own work."""
    trials = (
        replace(t, waits_us=tuple(round(w * (1 + share)) for w in t.waits_us), queued_us=round(share * sum(t.waits_us)))
        for t, share in zip(process.trials, shares, strict=False)
    )
    return replace(process, trials=tuple(trials))


@pytest.mark.parametrize(("own", "decode", "verdict"), [(0, 1, "pass"), (0, 1.15, "regressed"), (3, 1, "regressed")])
def test_the_wait_for_a_core_is_left_out_unless_the_new_code_causes_it(own, decode, verdict):
    shares = np.random.default_rng(0).uniform
    pairs = (
        (queued(old, shares(0, 2, 6)), queued(new, own + shares(0, 2, 6)))
        for old, new in made_up(decode=decode, turns=6)
    )
    assert judged(pairs, 4).verdict == verdict


def test_a_stall_is_told_as_a_gap_with_its_position():
    host = Host()
    pairs = ((old, slowed(new, stall=5)) for old, new in (host.processes(2, tokens=256) for _ in range(8)))
    judgement, count = one_by_one(pairs)
    assert [name for name, each in judgement.metrics.items() if each.verdict == "regressed"] == ["token_gap_s"]
    assert (count, "token 2" in judgement.message) == (2, True)


def at_new_lengths(process, new_us, known_us, queued=0):
    """`queued` is the share of the trials at new lengths that went on waiting for a core."""
    unseen = Trial(waits_us=(new_us,) * 9, queued_us=round(queued * 9 * new_us))
    return replace(process, unseen=(unseen,) * 2, seen_again=(Trial(waits_us=(known_us,) * 9),) * 2)


@pytest.mark.parametrize("metric", BY_THE_COMMON_RULE)
@pytest.mark.parametrize(("cost", "verdict"), [(1, "pass"), (2, "regressed"), (0.5, "improved")])
def test_every_metric_can_be_gated(metric, cost, verdict):
    def costing(process, cost):
        fields = {"load_s": 3 * cost, "first_call_s": cost, "memory": Memory(round(cost * 2**30), "cuda")}
        process = of_a_callable(slowed(process, first=cost, decode=cost), round(cost * 2**30))
        return at_new_lengths(replace(process, **fields), round(20_000 * cost), 20_000)

    pairs = [(costing(old, 1), costing(new, cost)) for old, new in islice(made_up(prompt_tokens=512), 8)]
    judgement, _ = in_pairs(pairs, {metric: 0.1})
    assert (judgement.verdict, judgement.metrics[metric].change) == (verdict, pytest.approx(cost - 1, abs=0.1))


@pytest.mark.parametrize(("new_us", "known_us"), [(20_000, 5_000), (60_000, 60_000), (25_000, 20_000 * 0.85)])
def test_new_lengths_are_not_red_for_faster_known_ones_or_a_slow_moment(new_us, known_us):
    pairs = (
        (at_new_lengths(old, 20_000, 20_000), at_new_lengths(new, new_us, round(known_us))) for old, new in made_up()
    )
    assert judged(pairs, 2).metrics["unseen_tokens_per_second"].verdict != "regressed"


@pytest.mark.parametrize(
    ("old_queued", "new_queued", "old_us", "new_us", "verdict"),
    [
        (0, 0.9, 20_000, 160_000, "inconclusive"),
        (0, 0.5, 20_000, 160_000, "regressed"),
        (0.9, 0, 160_000, 20_000, "pass"),
        (0.5, 0, 160_000, 20_000, "improved"),
    ],
)
def test_a_wait_for_a_core_at_new_lengths_is_no_change(old_queued, new_queued, old_us, new_us, verdict):
    pairs = (
        (at_new_lengths(old, old_us, 20_000, old_queued), at_new_lengths(new, new_us, 20_000, new_queued))
        for old, new in made_up()
    )
    assert judged(pairs, 3).metrics["unseen_tokens_per_second"].verdict == verdict


def test_memory_needs_one_pair_and_like_sources():
    old, new = next(made_up(memory=Memory(2**30, "cuda")))
    more, unlike = ([(old, replace(new, memory=Memory(2**31, source)))] for source in ("cuda", "nvml"))
    assert judged(more, 1).reason == "more_memory"
    assert judged(unlike, 1).metrics["peak_memory_bytes"].reason == "unlike_sources"
    assert variants.ratio("peak_memory_bytes", *sides(unlike)) is None


def test_no_common_metric_is_no_pass():
    judgement = judged(made_up(), 2, {"load_s": 0.1})
    assert (judgement.verdict, judgement.reason, judgement.needs_more) == ("inconclusive", "nothing_to_compare", False)


@pytest.mark.parametrize(
    ("tolerance", "decode", "verdict"),
    [("0%", 1.0, "pass"), ("0%", 1.06, "regressed"), ("30%", 1.2, "pass"), ("30%", 1.4, "regressed")],
)
def test_tolerances(tolerance, decode, verdict):
    assert in_pairs(made_up(decode=decode), resolve_tolerances(tolerance))[0].verdict == verdict


def test_a_carried_loss_is_added():
    sides = zip(*islice(made_up(decode=1.04, between=0), 8), strict=True)
    judgement = judge(*sides, carried={SPEED: 1.04}, paired=True)
    assert judgement.verdict == "regressed"
    assert "4% of it in earlier updates" in judgement.message


def of_sweeps(pairs):
    """Every worker walks all depths."""
    return both_sides(pairs, kind="sweep")[:2]


def sweeps(seed=0, factor=lambda depth: 1, jitter=0.02, depths=DEPTHS):
    normal = np.random.default_rng(seed).normal

    def process(host, factor):
        costs = np.exp(host + normal(0, 0.013) + normal(0, jitter, len(depths)))
        waits = [round((10_000 + depth) * factor(depth) * cost) for depth, cost in zip(depths, costs, strict=True)]
        return Process(
            trials=tuple(Trial(turn=i, depth=depths[i], waits_us=(wait,) * 4) for i, wait in enumerate(waits))
        )

    while True:
        host = normal(0, 0.3, len(depths))
        yield process(host, lambda depth: 1), process(host, factor)


@pytest.mark.parametrize(
    ("depths", "factor", "worse", "words"),
    [
        (DEPTHS, lambda depth: 1.3, (0, 16000), "Decode looks"),
        (DEPTHS, lambda depth: 1.3 if depth > 4000 else 1, (8000, 16000), "From depth 8,000: "),
        (DEPTHS, lambda depth: 2 if depth == 2000 else 0.7, (2000, 2000), "At depth 2,000: "),
        (
            range(0, 20_000, 100),
            lambda depth: 1.15 if 5000 <= depth <= 7000 else 1,
            (5000, 7000),
            "From depth 5,000 to",
        ),
    ],
)
def test_a_sweep_names_the_depth_range_that_regressed(depths, factor, worse, words):
    judgement, count = of_sweeps(sweeps(factor=factor, depths=depths))
    assert (judgement.verdict, judgement.curve.worse) == ("regressed", worse)
    assert judgement.message.startswith(words)
    assert count <= 3


@pytest.mark.parametrize(("jitter", "passed"), [(0.02, 100), (0.1, 85)])
def test_unchanged_sweeps_pass(jitter, passed):
    verdicts = Counter(of_sweeps(sweeps(seed, jitter=jitter))[0].verdict for seed in range(100))
    assert verdicts["regressed"] + verdicts["improved"] <= 1
    assert verdicts["pass"] >= passed


@pytest.mark.parametrize(("users", "reason"), [(0, "out_of_memory"), (1, "gpu_shared")])
def test_a_sweep_that_runs_out_of_memory_sooner(users, reason):
    def cut_short(new):
        return replace(new, trials=new.trials[:4], out_of_memory_at=8000, health=Health(gpu_users=users))

    assert judged(with_new(sweeps(), cut_short), 2, kind="sweep", declared={"model": "m"}).reason == reason


def test_sweeps_with_no_depth_in_common():
    pairs = with_new(sweeps(), lambda new: replace(new, trials=(replace(new.trials[0], depth=7),)))
    assert judged(pairs, 2, kind="sweep").reason == "nothing_to_compare"


@pytest.mark.parametrize(
    ("cost", "by", "count", "answer"),
    [
        (1.5, 0.1, 1, True),
        (1.08, 0, 1, None),
        (1.08, 0, 3, True),
        (1, 0.2, 1, False),
        (1, 0, 3, None),
        (0.9, 0, 3, False),
    ],
)
def test_a_race_is_decided_or_wants_another_process(cost, by, count, answer):
    ours, theirs = sides(islice(made_up(between=0.005, first=cost, decode=cost), count))
    assert variants.is_faster(variants.ratio("latency_s", theirs, ours), by) is answer


def test_a_comparison_without_turn_numbers_goes_by_its_variant():
    def unnumbered(process):
        return replace(process, trials=tuple(replace(trial, turn=None) for trial in process.trials))

    pairs = list(islice(made_up(), 3))
    bare = [tuple(map(unnumbered, pair)) for pair in pairs]
    in_turns, apart = (
        variants.ratio(SPEED, *sides(bare, variant=Variant("a", in_turns=each))) for each in (True, False)
    )
    assert in_turns == variants.ratio(SPEED, *sides(pairs))
    assert apart.interval[0] < in_turns.interval[0]
