from hypothesis import given
from hypothesis import strategies as st

from pytest_llmperf.measure.lengths import LengthsMet


def test_a_shorter_prompt_is_preferred_and_other_batch_sizes_do_not_matter():
    met = LengthsMet()
    met.note(1, 512, 64)
    met.note(4, 400, 200)
    assert met.fresh_prompt(1, 512, 9, None) == 502
    met.note(1, 1, 511)
    assert met.fresh_prompt(1, 512, 9, None) == 577
    assert met.fresh_prompt(1, 512, 9, 580) is None


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 64)), min_size=1, max_size=8))
def test_no_length_is_ever_offered_twice(workloads):
    met, seen = LengthsMet(), set()
    for prompt, new in workloads:
        met.note(1, prompt, new)
        seen |= set(range(prompt, prompt + new + 1))
        fresh = met.fresh_prompt(1, prompt, 9, None)
        assert fresh >= 1
        assert not seen & set(range(fresh, fresh + 10))
        met.note(1, fresh, 9)
        seen |= set(range(fresh, fresh + 10))
