"""What a tolerance for the first token or for decoding allows the whole call."""

import pytest

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.load import SentRequest, process_of
from pytest_llmperf.records.metrics import gates, resolve_tolerances
from pytest_llmperf.records.samples import Process, Trial
from support.records import measurement

FIRST = {"ttft_s": "50%"}


def calls(first_ms=100, gap_ms=10, tail_ms=800):
    trial = Trial(probe_us=5000, waits_us=(1000 * first_ms, *[1000 * gap_ms] * 10), tail_us=1000 * tail_ms, reasoning=0)
    return measurement(processes=(Process(trials=(trial,) * 10),) * 5)


def under_load(a_second=10.0, ttft_s=0.1):
    answers = [SentRequest(each / a_second, ttft_s + 0.1)._replace(ttft_s=ttft_s, tokens=11) for each in range(100)]
    return measurement(kind="load", processes=(process_of(answers, 100 / a_second, slo={}, users=2, prompts=1),) * 5)


def regressed(new, old, *layers, paired=False):
    outcome = judge(new, old, resolve_tolerances(*layers), paired=paired)
    assert judge(new, old, outcome.tolerances, paired=paired).metrics == outcome.metrics
    return [name for name, each in outcome.metrics.items() if each.verdict == "regressed"]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "layers", "names"),
    [
        ({}, {"tail_ms": 1200}, [FIRST], ["call_s"]),
        ({}, {"tail_ms": 1200}, [{"tokens_per_second": "50%"}], ["call_s"]),
        ({}, {"first_ms": 140}, [{"tokens_per_second": "50%"}], ["ttft_s", "answer_s"]),
        ({"tail_ms": 0}, {"first_ms": 140, "tail_ms": 0}, [FIRST], []),
        ({"tail_ms": 0}, {"gap_ms": 14, "tail_ms": 0}, [{"tokens_per_second": "50%"}], []),
        ({"tail_ms": 0}, {"first_ms": 140, "tail_ms": 0}, [FIRST | {"call_s": "5%"}], ["call_s"]),
        ({"tail_ms": 0}, {"first_ms": 140, "tail_ms": 0}, [{"call_s": "5%"}, FIRST], ["call_s"]),
        ({"tail_ms": 0}, {"first_ms": 140, "tail_ms": 0}, ["5%", FIRST], ["ttft_s", "answer_s", "call_s"]),
    ],
)
def test_a_whole_is_allowed_only_the_time_that_its_parts_are(old, new, layers, names, paired):
    assert regressed(calls(**new), calls(**old), *layers, paired=paired) == names


def test_at_its_limit_a_call_has_grown_by_the_milliseconds_of_its_parts():
    tolerances = gates(calls(first_ms=150, gap_ms=0, tail_ms=945), resolve_tolerances(FIRST))
    assert (tolerances["call_s"], tolerances["answer_s"]) == pytest.approx((0.095, 0.5))


def test_throughput_keeps_its_own_tolerance():
    assert regressed(under_load(7.5), under_load(), FIRST) == ["requests_per_second", "output_tokens_per_second"]
    assert regressed(under_load(ttft_s=0.12), under_load(), FIRST) == []
