"""A row shows the figure that gave it its verdict."""

import re

import pytest
from msgspec.structs import replace
from sample_runs import outcome, run

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.records.metrics import METRICS, resolve_tolerances
from pytest_llmperf.records.verdicts import MetricVerdict
from pytest_llmperf.report import changes, markdown, page, table, wording
from support import injected
from support.timing import timed


@pytest.fixture(scope="module")
def passed():
    return outcome()


@pytest.mark.parametrize("verdict", ["regressed", "improved", "inconclusive"])
@pytest.mark.parametrize("name", METRICS)
def test_each_table_has_it(passed, name, verdict):
    metric = MetricVerdict(value=0.777, baseline=0.111, verdict=verdict, reason="slower", change=6.0, tolerance=0.05)
    if name == "answer_drift":
        metric = MetricVerdict(value=0.777, verdict="regressed", reason="answers_changed", tolerance=0.01)
    usual = {"call_s": MetricVerdict(value=1.0, baseline=1.0)}
    judged = replace(passed, verdict=verdict, metrics=passed.metrics | usual | {name: metric})
    cell = changes.cell(judged, name)
    assert cell in table.summary([judged], 1000)[1][0]
    assert cell in " ".join(" ".join(line for line, _ in table.summary([judged], 80)).split())
    assert cell in next(line for line in markdown.render([judged]).splitlines() if f"&nbsp;{verdict} |" in line)
    (row,) = re.findall('<summary class="row">.*?</summary>', page.render([run(judged)], None), re.DOTALL)
    assert f'data-title="{wording.title(name, [judged])}">{wording.amount(judged, name, 0.777)}' in row


@pytest.mark.parametrize(("first_s", "later_s", "is_suspected"), [(1.05, 0.05, False), (0.3, 0.005, True)])
def test_a_slower_cold_start_is_no_sign_of_a_cache(monkeypatch, first_s, later_s, is_suspected):
    def side(first_s, later_s):
        waits = iter([first_s])
        found = timed(CallableSubject(lambda: injected.sleep(next(waits, later_s)), {}))
        return replace(found, processes=found.processes * 3)

    injected.install(monkeypatch)
    judged = judge(side(first_s, later_s), side(0.254, 0.05), resolve_tolerances({"first_call_s": "20%"}))
    assert any("cache" in note for note in judged.notes) == is_suspected
    assert is_suspected or "1.05 s (313% slower)" in table.summary([judged], 1000)[1][0]
