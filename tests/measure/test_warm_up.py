from itertools import chain, repeat

import pytest

from pytest_llmperf.measure.warm_up import warm_up
from pytest_llmperf.records.samples import Trial


@pytest.mark.parametrize(
    ("times_ms", "keywords", "expected"),
    [
        pytest.param([100], {}, 2, id="already warm"),
        pytest.param([400, 200, 120, 100], {}, 5, id="settling"),
        pytest.param([100 * 0.8**step for step in range(30)], {}, 8, id="never settling"),
        pytest.param([100], {"steady_s": 0.1}, 1, id="as quick as a sibling"),
        pytest.param([400, 200, 120, 100], {"steady_s": 0.1}, 4, id="settling at a sibling's time"),
        pytest.param([5000], {}, 1, id="long trials"),
        pytest.param([5000], {"least_tokens": 7}, 4, id="the engine's minimum"),
        pytest.param([100], {"count": 0, "least_tokens": 7}, 0, id="none asked for"),
        pytest.param([100], {"count": 12}, 12, id="exact count"),
    ],
)
def test_warm_up(times_ms, keywords, expected):
    script, played = chain(times_ms, repeat(times_ms[-1])), []

    def trial():
        played.append(Trial(waits_us=(round(500 * next(script)),) * 2))
        return played[-1]

    assert warm_up(trial, **{"count": None, **keywords}) == len(played) == expected
