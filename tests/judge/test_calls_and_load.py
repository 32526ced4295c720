"""The metrics that no stream has."""

import pytest
from made_up_hosts import OF_A_STREAM

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records import load
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import IN_A_SERVER, Memory
from support.records import measurement, process


def costing(metric, cost):
    if "call" in METRICS[metric].kinds:
        return measurement(kind="call", processes=(process(round(100_000 * cost), count=1, items=8),) * 5)
    failing = range(0, 200, round(10 / cost**2)) if metric == "error_rate" else ()
    usual = load.SentRequest(0, cost, cost / 2, 8, 14 / cost, token_gap_s=cost / 10)
    requests = [usual._replace(error="429" * (place in failing)) for place in range(200)]
    return measurement(kind="load", processes=(load.process_of(requests, 50 * cost, slo={"ttft_s": 9}, users=4),) * 5)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("metric", [name for name in METRICS if name not in OF_A_STREAM])
def test_each_can_be_gated(metric, paired):
    verdicts = [judge(costing(metric, cost), costing(metric, 1), {metric: 0.1}, paired=paired) for cost in (1, 2)]
    assert [each.metrics[metric].verdict for each in verdicts] == ["pass", "regressed"]


@pytest.mark.parametrize(
    ("source", "mib", "verdict"),
    [(IN_A_SERVER, 250, "pass"), (IN_A_SERVER, 280, "regressed"), ("cuda", 250, "regressed")],
)
def test_only_a_servers_memory_may_vary_by_chance(source, mib, verdict):
    old, new = (measurement(processes=(process(memory=Memory(each * 2**20, source)),) * 5) for each in (233, mib))
    assert judge(new, old, {"peak_memory_bytes": 0.05}).verdict == verdict


@pytest.mark.parametrize(("shifts", "verdict"), [([0] * 5, "pass"), (range(5), "inconclusive")])
def test_slices_that_are_uneven_in_the_same_way_in_each_process_are_no_noise(shifts, verdict):
    def run(shift):
        waits = [(0.02, 0.02, 0.1, 0.3, 0.3)[(place // 8 + shift) % 5] for place in range(40)]
        return load.process_of([load.SentRequest(0, 1, wait, 8, 14) for wait in waits], 10, users=4)

    old, new = (measurement(kind="load", processes=tuple(map(run, each))) for each in (shifts, [0] * 3))
    assert judge(new, old, {"ttft_s": 0.05}).verdict == verdict
