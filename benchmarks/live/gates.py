"""The same generation under both gates. false_alarms.py runs this file."""

import pytest


@pytest.fixture
def work():
    import work

    return work


def test_llmperf(llmperf, llmperf_models, work):
    model = llmperf_models.wrap(work.build())
    llmperf.measure(model, prompt_tokens=work.PROMPT_TOKENS, new_tokens=work.NEW_TOKENS)


def test_pytest_benchmark(benchmark, work):
    model = work.build()
    work.generate(model)
    assert benchmark(work.generate, model)
