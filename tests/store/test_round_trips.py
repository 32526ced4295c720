"""What is written reads back the same, whatever it holds."""

import json
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_llmperf.judge.outcomes import judge, with_ratios
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.limits import MAX_PROMPT_TOKENS, MAX_WAIT_US
from pytest_llmperf.records.measurement import Setup, Variant
from pytest_llmperf.records.metrics import METRICS, resolve_tolerances
from pytest_llmperf.records.samples import Health, Memory, Process, Trial
from pytest_llmperf.store import curve_file, input_file, run_file
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.run_file import Run
from support.records import MACHINE, baseline, measurement

quick = settings(max_examples=25)
# Made from a few characters that have a meaning in JSON or in a file, since Hypothesis is slow to list them all.
texts = st.text('a"\\[{:,\n\r\0\u2028\ufeff\udce9é😀', max_size=6)
waits = st.lists(st.sampled_from([0, 1, MAX_WAIT_US]) | st.integers(0, 10**5), min_size=1, max_size=14).map(tuple)
counts = st.none() | st.integers(0, 10**7)


def some(strategy):
    return st.lists(strategy, min_size=1, max_size=3).map(tuple)


trials = st.builds(
    Trial,
    waits_us=waits,
    probe_us=counts,
    cpu_us=counts,
    stages_us=st.dictionaries(texts, st.integers(0, 10**9), max_size=1),
)
processes = st.builds(
    Process,
    trials=some(trials),
    prompt_tokens=counts,
    load_s=st.none() | st.integers(0, 10**6).map(lambda ms: ms / 1e3),
    memory=st.none() | st.builds(Memory, st.integers(0, 2**40), texts),
    health=st.none() | st.builds(Health, cores=counts, tracer=st.none() | texts),
)
options = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts | st.just("waits_us"), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trips")


@quick
@given(texts, st.none() | texts, some(processes), options, st.dictionaries(texts, texts, max_size=2))
def test_baseline_and_its_packages(folder, test_id, name, processes, options, packages):
    original = baseline(
        test_id,
        name=name,
        processes=processes,
        declared=declaration.of_callable({"options": options}, folder),
        setup=Setup(test_id, packages),
        environment=digest(packages),
    )
    Store(folder).save(original, packages)
    assert Store(folder).find(original.key, MACHINE) == original
    assert Store(folder).packages(original.environment) == packages


@quick
@given(texts, some(processes), some(processes))
def test_run(folder, test_id, old, new):
    tolerances = resolve_tolerances(dict.fromkeys(METRICS.keys() - {"answer_drift"}, "5%"))
    first, second = (
        measurement(test_id, name=side, variant=Variant(side), processes=each)
        for side, each in [("a", old), ("b", new)]
    )
    outcomes = with_ratios([judge(first, None, tolerances), judge(second, first, tolerances)])
    run_file.write(folder / "run.json", Run(tuple(outcomes)))
    assert run_file.read(folder / "run.json") == Run(tuple(outcomes))


@quick
@given(some(some(st.lists(st.integers(0, 10**9), min_size=1, max_size=9).map(tuple))))
def test_timings(folder, waits_by_process):
    lines = [
        json.dumps({"test": "t", "process": process, "token_times_s": [time / 1e6 for time in accumulate(waits)]})
        for process, trials in enumerate(waits_by_process)
        for waits in trials
    ]
    (folder / "timings").write_text("\n".join(lines))
    (read,) = input_file.read(folder / "timings").measurements
    assert tuple(tuple(trial.waits_us for trial in each.trials) for each in read.processes) == waits_by_process


@quick
@given(st.dictionaries(st.integers(0, MAX_PROMPT_TOKENS), st.integers(100, 10**7), min_size=1), st.integers(12, 200))
def test_curve(folder, wait_by_depth, tokens):
    process = Process(trials=tuple(Trial(depth=at, waits_us=(wait,) * tokens) for at, wait in wait_by_depth.items()))
    curve_file.write(folder / "curve.csv", measurement(processes=(process,)))
    (read,) = input_file.read(folder / "curve.csv").measurements
    assert speeds_by_depth(read.processes) == pytest.approx(speeds_by_depth([process]), rel=1e-3)
