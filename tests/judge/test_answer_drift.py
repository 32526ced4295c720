"""The drift, on made-up predictions and values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import rel_entr, softmax

from pytest_llmperf.judge import lost
from pytest_llmperf.judge.answers import compare
from pytest_llmperf.measure.answers import predictions, values
from pytest_llmperf.records import our_text
from pytest_llmperf.records.answers import Answers, drift, for_a_baseline, in_common
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.privacy import digest
from support.records import measurement

SEEDS = st.integers(0, 1000)


def logits(seed, spread):
    return np.random.default_rng(seed).normal(0, spread, (32, 2000))


def stored(of):
    return for_a_baseline(predictions.of_logits(of))


def found(old, new, **fields):
    return compare(Measurement(id="a", answers=old), Measurement(id="a", answers=replace(new, gated=True, **fields)))


def test_our_text_is_the_one_that_baselines_were_recorded_with():
    assert digest([our_text.SYSTEM, our_text.PASSAGES, our_text.SEQUEL]) == "sha256:58d06223b31c"


@given(SEEDS, st.sampled_from([0.3, 3, 30]))
def test_the_same_logits_have_no_drift_and_others_a_large_one(seed, spread):
    old = logits(seed, spread)
    assert drift(stored(old), predictions.of_logits(old + 7)) < 1e-5
    assert drift(stored(old), predictions.of_logits(logits(seed + 1, spread))) > 0.01


@given(SEEDS)
def test_a_small_drift_is_near_the_true_divergence(seed):
    old = logits(seed, 6)
    new = old + logits(seed + 1, 0.1)
    true = rel_entr(softmax(old, axis=1), softmax(new, axis=1)).sum(axis=1).mean()
    assert drift(stored(old), predictions.of_logits(new)) == pytest.approx(true, rel=0.3)


def test_logits_that_are_no_numbers_have_changed():
    assert found(stored(logits(1, 3)), predictions.of_logits(np.full((32, 2000), np.nan))).fails


def test_a_server_is_compared_only_until_its_answer_takes_another_token():
    tie, other, after = (1, 693, 2, 694), (2, 693, 1, 694), [(3, 1, 4, 7000), (4, 1, 3, 7000)]
    old, new = (
        Answers(source="server", runs=((first, then),)) for first, then in zip((tie, other), after, strict=True)
    )
    assert drift(old, new) < 1e-5
    assert drift(old, replace(new, runs=((tie, after[1]),))) > 1


def test_the_limit_is_widened_only_by_the_old_sides_own_noise():
    old, new = stored(logits(1, 3)), predictions.of_logits(logits(1, 3) + logits(2, 0.3))
    assert [found(old, new, noise=1).fails, found(replace(old, noise=1), new).fails] == [True, False]


@pytest.mark.parametrize(
    ("was", "now", "better"), [(2000, 3000, "old"), (3000, 2000, "new"), (11000, 12000, None), (2000, 2000, None)]
)
def test_which_side_predicts_better_is_said_only_of_trained_weights_and_a_clear_difference(was, now, better):
    old = replace(stored(logits(1, 3)), word_costs=(was,) * 20)
    lines = found(old, predictions.of_logits(logits(2, 3)), word_costs=(now - 500, now + 500) * 10).lines
    assert [line.split()[1] for line in lines if "better" in line] == ([better] if better else [])


def test_a_model_that_no_longer_gives_predictions_is_not_taken_for_the_same():
    assert found(stored(logits(1, 3)), Answers()).is_missing


@given(SEEDS, st.sampled_from([8, 384, 100_000]))
def test_the_distance_of_arrays_is_about_one_less_their_cosine(seed, size):
    old, other = np.random.default_rng(seed).normal(size=(2, size))
    new = old + 0.3 * other
    new *= np.linalg.norm(old) / np.linalg.norm(new)
    true = 1 - old @ new / (old @ old)
    assert true / 4 < drift(values.of(old), values.of(new)) < 4 * true
    assert drift(values.of(old), values.of(2 * old)) == pytest.approx(0.25, rel=0.01)


def test_what_varies_between_calls_is_left_out_and_the_rest_stays():
    with_ids = in_common(*(values.of({"id": each, "scores": [0.5, 2.0]}) for each in "ab"))
    with_times = in_common(*(values.of({"text": "a", "seconds": each}) for each in (0.10, 0.11)))
    assert (with_ids.digest, bool(with_ids.numbers)) == (None, True)
    assert (bool(with_times.digest), with_times.numbers) == (True, ())


def test_token_ids_are_never_kept_as_numbers():
    assert values.of([np.array([5, 6]), 7, [8]]).numbers == ()


def test_a_loop_beside_a_short_answer_is_not_a_loop_in_every_answer():
    story, loop = values.of(" ".join(our_text.SEQUEL)), values.of("the " * 16)
    was = measurement(answers=story)
    assert "loop" in lost.answer(was, measurement(answers=in_common(loop, loop)))
    assert lost.answer(was, measurement(answers=in_common(loop, values.of("A few long words.")))) is None
