import pytest
from engine_cases import PROMPT, generate, params

from pytest_llmperf.backends import InvalidMeasurementError, Request


@pytest.mark.parametrize("case", params("exllamav2", "exllamav3"), indirect=True)
def test_reused_prefix_is_invalid(case, pool):
    engine = pool.engine(pool.load(case.spec()))
    generate(engine)
    with pytest.raises(InvalidMeasurementError) as raised:
        engine.generate(Request([PROMPT], 2, {}), print)
    assert raised.value.reason == "cache_hit"
