"""The curve is CodeLlama 34B on exllamav2, from a public gist by darkacorn (2023)."""

import csv
import json
import random
from pathlib import Path

import pytest
import schedule
from msgspec.structs import replace

from pytest_llmperf.cli import main
from pytest_llmperf.judge import curve, outcomes
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Memory, Process, Trial
from support.records import measurement

PUBLISHED = Path(__file__).parents[1] / "data" / "depth-curve-34b.csv"
ROWS = [(int(depth), int(count), float(speed)) for depth, count, speed in list(csv.reader(PUBLISHED.open()))[1:]]
FEW = (0, 1000, 2000, 4000, 8000, 16000)


def copy(factor=lambda depth: 1, noise=0.0, seed=0):
    draw = random.Random(seed)
    waits = ((depth, count, round(1e6 / speed * factor(depth) * draw.gauss(1, noise))) for depth, count, speed in ROWS)
    return [Process(trials=tuple(Trial(depth=depth, waits_us=(wait,) * count) for depth, count, wait in waits))]


def short_sweep(factor=lambda depth: 1, seed=0, met=(), **fields):
    """A calm host: 2% between processes and between windows, and 3% between tokens."""
    draw = random.Random(seed)
    offset = draw.gauss(1, 0.02)

    def window(depth):
        wait = (10_000 + depth) * factor(depth) * offset * draw.gauss(1, 0.02)
        waits = tuple(round(wait * draw.gauss(1, 0.03)) for _ in range(64))
        return Trial(depth=depth, met_before=64 * (depth in met), probe_us=round(5000 * offset), waits_us=waits)

    return Process(trials=tuple(map(window, FEW)), **fields)


def judge(old, new):
    judgement = schedule.judge(old, new, kind="sweep")
    return judgement.verdict, judgement.worse


def check(baseline, **changes):
    """As a check runs: two more workers for a suspect."""
    seed = changes.pop("seed")
    for count in (1, 3):
        verdict, worse = judge(baseline, [short_sweep(seed=f"{seed}-{each}", **changes) for each in range(count)])
        if verdict != "inconclusive":
            break
    return verdict, worse


def test_fit_of_the_published_curve():
    shape = curve.describe(copy())
    assert shape.fit.base_s == pytest.approx(31.7e-3, abs=0.2e-3)
    assert shape.fit.per_1000_s == pytest.approx(1.03e-3, abs=0.01e-3)
    assert shape.cliff is None


@pytest.mark.parametrize("noise", [0, 0.02])
def test_slowdown_beyond_a_depth_is_found_there(noise):
    verdict, (first, last) = judge(copy(), copy(lambda depth: 1.15 if depth > 60_000 else 1, noise))
    assert (verdict, last) == ("regressed", 98_176)
    assert first == pytest.approx(60_000, abs=500)


@pytest.mark.parametrize("seed", range(4))
def test_copies_with_noise_pass(seed):
    noisy = copy(noise=0.02, seed=seed)
    assert judge(copy(noise=0.02 * (seed % 2), seed=-1), noisy) == ("pass", None)
    assert curve.describe(noisy).cliff is None


def test_whole_curve_and_a_short_steep_range():
    assert judge(copy(), copy(lambda depth: 1.15)) == ("regressed", (1, 98_176))
    assert judge(copy(), copy(lambda depth: 0.7))[0] == "improved"
    assert judge(copy(), copy(lambda depth: 3 if depth > 97_000 else 0.7)) == ("regressed", (97_024, 98_176))


def test_cliff_is_found_and_left_out_of_the_fit():
    shape = curve.describe(copy(lambda depth: 2 if depth > 65_000 else 1, noise=0.02))
    assert (shape.cliff.depth, shape.cliff.factor) == (65_024, pytest.approx(2, 0.05))
    assert shape.fit.per_1000_s == pytest.approx(1.03e-3, abs=0.02e-3)
    assert curve.describe(copy(lambda depth: 2 if 30_000 < depth < 33_000 else 1)).cliff is None
    assert [curve.describe([short_sweep(seed=seed)]).cliff for seed in range(50)] == [None] * 50


def test_two_close_depths_do_not_decide_the_line_through_three():
    trials = tuple(
        Trial(depth=depth, waits_us=(wait,) * 32) for depth, wait in ((0, 10_200), (16, 9_800), (3000, 13_000))
    )
    fit = curve.describe([Process(trials=trials)]).fit
    assert (fit.base_s, fit.per_1000_s) == pytest.approx((0.01, 0.001), rel=0.01)


def test_cliff_is_found_among_hundreds_of_jumps():
    def ragged(depth):
        return 1.4 if depth // 128 % 2 else 1

    assert curve.describe(copy(ragged)).cliff is None
    assert curve.describe(copy(lambda depth: ragged(depth) * (3 if depth > 65_000 else 1))).cliff.depth == 65_024


def test_error_rates_of_a_short_sweep():
    same, steeper = [], []
    for seed in range(15):
        baseline = [short_sweep(seed=100 * seed + each) for each in range(5)]
        same.append(check(baseline, seed=seed)[0])
        steeper.append(check(baseline, seed=seed, factor=lambda depth: (10_000 + 1.5 * depth) / (10_000 + depth))[0])
    assert "regressed" not in same
    assert same.count("pass") >= 14
    assert steeper == ["regressed"] * 15


def test_window_that_another_test_had_warmed_is_left_out():
    pair = {"unseen": (Trial(waits_us=(60_000,) * 9),), "seen_again": (Trial(waits_us=(20_000,) * 9),)}
    baseline = [short_sweep(lambda depth: 0.33 if depth == 1000 else 1, each, met=[1000], **pair) for each in range(5)]
    assert check(baseline, seed=0, **pair)[0] == "pass"
    assert check(baseline, seed=0, met=[1000], **pair) == ("regressed", (1000, 1000))


def test_compare_reads_curves(tmp_path, capsys):
    slower = tmp_path / "slower.csv"
    rows = (
        f"{depth};{count};{speed / (1.15 if depth > 60_000 else 1)}".replace(".", ",") for depth, count, speed in ROWS
    )
    slower.write_text("\r\n".join(["My curve", "", "Depth;New tokens;Tokens per second", *rows, ";;"]), "utf-8-sig")
    assert main(["compare", str(PUBLISHED), str(slower), f"--json={tmp_path / 'out.json'}"]) == 1
    assert "from depth 60,032" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["tests"][0]["curve"]["worse"] == [60_032, 98_176]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("gib", "verdict"), [(1, "inconclusive"), (2, "regressed")])
def test_curves_whose_items_differ_in_size_are_not_cleared(paired, gib, verdict):
    def side(characters, gib):
        sweeps = (short_sweep(seed=seed, memory=Memory(gib * 2**30, "cuda")) for seed in range(3))
        sized = (replace(each, trials=tuple(replace(t, characters=characters) for t in each.trials)) for each in sweeps)
        return measurement(kind="sweep", processes=tuple(sized))

    outcome = outcomes.judge(side(128, gib), side(64, 1), resolve_tolerances(), paired=paired)
    assert outcome.verdict == verdict
    assert outcome.notes[-1].endswith("(characters in an item: 1.0 -> 2.0).")
