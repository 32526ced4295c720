"""Twenty prompts whose costs differ tenfold, on made-up times."""

import random

import pytest
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.report import changes
from support.records import measurement

SIZES = [20 + 180 * (7 * place % 20) // 19 for place in range(20)]
LONGEST = tuple(place for place, size in enumerate(SIZES) if size >= sorted(SIZES)[-5])


def side(draw, processes, slow=(), by=1.3, jitter=0.03, kind="stream", paired=False):
    def trial(turn, level):
        place = turn % 20
        cost = 1000 * SIZES[place] * level * (by if place in slow else 1) * draw.lognormvariate(0, jitter)
        later = [round(20_000 * level * draw.lognormvariate(0, jitter)) for _ in range(3 + place % 4)]
        waits = (round(cost), *later * (kind == "stream"))
        return Trial(prompt=place, turn=turn if paired else None, probe_us=5000, waits_us=waits)

    levels = [draw.lognormvariate(0, 0.01) for _ in range(processes)]
    made = tuple(Process(trials=tuple(trial(turn, level) for turn in range(60))) for level in levels)
    return measurement(processes=made, kind=kind, prompts=tuple(enumerate(SIZES, 1)))


def outcome_of(seed, paired=False, slow=(), by=1.3, **how):
    draw = random.Random(seed)
    old = side(draw, 3 if paired else 5, paired=paired, **how)
    new = side(draw, 3, slow, by, paired=paired, **how)
    return judge(new, old, resolve_tolerances(), paired=paired, unchanged=not slow)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("kind", ["stream", "call"])
def test_the_mix_is_no_noise_and_the_five_longest_are_named(kind, paired):
    assert {outcome_of(seed, paired, kind=kind).verdict for seed in range(4)} == {"pass"}
    outcome = outcome_of(0, paired, LONGEST, kind=kind)
    (metric,) = changes.moved(outcome)
    assert (outcome.verdict, outcome.slower_prompts[metric].places) == ("regressed", LONGEST)
    shown = changes.on_show(outcome, metric)
    assert shown.value / shown.baseline == pytest.approx(1.3, abs=0.05)
    assert changes.slower_prompts(outcome) == ", ".join(f"#{n + 1} ({SIZES[n]} characters)" for n in LONGEST)


@pytest.mark.parametrize(("slow", "by"), [((3,), 1.5), ((0, 5, 11), 1.3)])
def test_scattered_prompts_are_named_too(slow, by):
    assert outcome_of(1, slow=slow, by=by).slower_prompts["ttft_s"].places == slow


def test_a_slowdown_of_all_names_none():
    outcome = outcome_of(2, slow=range(20))
    assert (outcome.verdict, changes.slower_prompts(outcome)) == ("regressed", "all 20 alike")


def test_noise_picks_no_prompt_and_hides_none():
    assert "regressed" not in {outcome_of(seed, jitter=0.15, kind="call").verdict for seed in range(20)}
    assert "pass" not in {outcome_of(seed, slow=LONGEST, jitter=0.15, kind="call").verdict for seed in range(20)}


def in_slow_periods(measurement, draw):
    """The host takes twice as long for ten trials."""

    def spoiled(process):
        factors = [factor for _ in range(6) for factor in [draw.choice([1, 2])] * 10]
        trials = (
            replace(trial, probe_us=5000 * factor, waits_us=(trial.waits_us[0] * factor,))
            for trial, factor in zip(process.trials, factors, strict=True)
        )
        return replace(process, trials=tuple(trials))

    return replace(measurement, processes=tuple(map(spoiled, measurement.processes)))


@pytest.mark.parametrize("slow", [(), LONGEST])
def test_slow_periods_blame_no_prompt_and_hide_none(slow):
    for seed in range(4):
        draw = random.Random(seed)
        old, new = (in_slow_periods(side(draw, count, its, kind="call"), draw) for count, its in ((5, ()), (1, slow)))
        found = judge(new, old, resolve_tolerances(), unchanged=True).slower_prompts
        assert [part.places for part in found.values()] == ([slow] if slow else [])
