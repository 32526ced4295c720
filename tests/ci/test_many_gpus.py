"""`-n` over simulated GPUs: what ran where, and beside what."""

import os
import signal
import subprocess
import sys
from collections import defaultdict

import pytest

from pytest_llmperf.backends import ModelSpec, spanning
from pytest_llmperf.runner.splitting import split_tests
from support import gpus
from support.processes import heed_ctrl_c, is_running, wait_for

ALL = [0, 1, 2, 3]
MODELS = """
    from support import gpus
    ON_GPU = dict(backend="simulated", device="cuda")
    SHORT = dict(new_tokens=8, trials=5, warmup=0)
    def on_gpu(model, **keywords):
        return pytest.mark.llmperf(model=model, **ON_GPU | keywords)
"""
TWO_MODELS = f"""{MODELS}
    @pytest.mark.parametrize("model", [pytest.param(name, marks=on_gpu(name)) for name in "ab"])
    def test_chat(llmperf, model):
        llmperf.measure(**SHORT)
"""


def gpus_by(project, field, event="generate"):
    seen = defaultdict(list)
    for entry in gpus.schedule(project.path, event):
        if entry.gpus not in seen[getattr(entry, field)]:
            seen[getattr(entry, field)].append(entry.gpus)
    return seen


@pytest.mark.slow
def test_50_measurements_are_spread_by_model_and_stored_after_the_ordinary_tests(project):
    machine = gpus.use(project)
    project.write(f"""{MODELS}
    import time
    @pytest.fixture(scope="session", params=["c", "d"])
    def handle(llmperf_models, request):
        return llmperf_models.load(request.param, **ON_GPU)
    @pytest.mark.parametrize("number", range(12))
    def test_fixture(llmperf, handle, number):
        llmperf.measure(handle, **SHORT)
    @pytest.mark.parametrize("model", [pytest.param(name, marks=on_gpu(name)) for name in "ab"])
    @pytest.mark.parametrize("number", range(13))
    def test_marker(llmperf, model, number):
        llmperf.measure(**SHORT)
    def test_heavy():
        end = time.process_time() + 1
        while time.process_time() < end:
            pass
        gpus.log("heavy work ended")
    """)
    project.update("-n", "4", MEET=4, **machine).assert_outcomes(passed=51)

    assert [len(each["processes"]) for each in project.baselines().values()] == [2] * 50
    assert gpus.schedule(project.path)[0].event == "heavy work ended"
    loads = gpus.schedule(project.path, "load")
    for one_round in (loads[:4], loads[4:]):
        assert sorted(load.model for load in one_round) == list("abcd")
        assert sorted(load.gpus for load in one_round) == [[0], [1], [2], [3]]
    assert [len(places) for places in gpus_by(project, "model").values()] == [1] * 4, "a crew shares one GPU"


@pytest.mark.slow
def test_the_baseline_is_the_same_with_and_without_spreading(project):
    machine = gpus.use(project)
    project.write(TWO_MODELS)
    project.update("-n", "2", **machine)
    assert {path.parent.name.partition("_")[0] for path in project.baselines()} == {"4x-h100-80gib"}
    project.check("--llmperf-strict", **machine).assert_outcomes(passed=2)
    assert project.verdicts == ["pass", "pass"]


@pytest.mark.slow
def test_siblings_raise_no_alarm_and_hide_no_slowdown(project):
    machine = gpus.use(project)
    project.write(TWO_MODELS)
    project.update(**machine)
    project.check("-n", "2", SIBLINGS=2, **machine).assert_outcomes(passed=2)
    assert project.verdicts == ["pass", "pass"]
    project.check("-n", "2", DECODE=2, **machine).assert_outcomes(failed=2)
    assert project.verdicts == ["regressed", "regressed"]


def test_what_may_not_keep_to_one_gpu_is_timed_alone_with_all_of_them(project):
    machine = gpus.use(project)
    project.write(f"""{MODELS}
    def logged_stream():
        gpus.log("generate")
        return stream()
    @pytest.fixture(scope="session")
    def spanning(llmperf_models):
        return llmperf_models.load("spanning", **ON_GPU, options={{"device_map": "auto"}})
    @on_gpu("a")
    def test_fits(llmperf):
        llmperf.measure(**SHORT)
    @pytest.mark.llmperf(device="cuda")
    def test_fits_by_the_users_word(llmperf):
        llmperf.measure(logged_stream)
    @pytest.mark.parametrize("number", range(2))
    def test_fixture(llmperf, spanning, number):
        llmperf.measure(spanning, **SHORT)
    @on_gpu("b", device="cuda:1")
    def test_second_gpu(llmperf):
        llmperf.measure(**SHORT)
    @on_gpu("c", device="cpu")
    def test_cpu(llmperf):
        llmperf.measure(**SHORT)
    @on_gpu("d", options={{"lands_on": "cpu"}}, device=None)
    def test_engine_chooses(llmperf):
        llmperf.measure(**SHORT)
    def test_wrapped(llmperf, llmperf_models):
        llmperf.measure(llmperf_models.wrap(gpus.Weights()), **SHORT)
    def test_callable(llmperf, llmperf_models):
        llmperf.measure(logged_stream)
    @on_gpu("e")
    @pytest.mark.skipif(len(gpus._visible()) < 2, reason="needs two GPUs")
    def test_skipped_on_one(llmperf):
        llmperf.measure(**SHORT)
    @on_gpu("f")
    def test_dies_on_one(llmperf):
        if len(gpus._visible()) < 2:
            os._exit(1)
        llmperf.measure(**SHORT)
    """)
    project.update("-n", "2", processes=1, **machine).assert_outcomes(passed=11)

    seen = gpus_by(project, "test")
    assert [len(seen.pop(name)[0]) for name in ("test_fits", "test_fits_by_the_users_word")] == [1, 1]
    assert list(seen.values()) == [[ALL]] * 9
    assert gpus_by(project, "model", "load")["spanning"] == [ALL]
    entries = gpus.schedule(project.path)
    alone = entries[[entry.gpus for entry in entries].index(ALL) :]
    assert len({entry.pid for entry in alone}) == 1


def test_a_conftest_that_chooses_the_gpus_does_not_put_two_tests_on_one(project):
    machine = gpus.use(project)
    project.write(TWO_MODELS)
    project.pytester.makeconftest("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'")
    project.check("-n", "2", **machine).assert_outcomes(passed=2)
    assert list(gpus_by(project, "pid").values()) == [[[2, 3]]]


def test_unlike_gpus_are_not_spread_over(project):
    machine = gpus.use(project) | {"GPUS": "H100,A10"}
    project.write(TWO_MODELS)
    project.check("-n", "2", **machine).stdout.fnmatch_lines(["*one test at a time, since the GPUs differ*"])
    assert list(gpus_by(project, "pid").values()) == [[[0, 1]]]


def test_the_first_failure_ends_the_run(project):
    machine = gpus.use(project)
    project.write(TWO_MODELS.replace("**SHORT)", "**SHORT).assert_ttft(max_s=0.001)"))
    project.check("-n", "2", "-x", **machine).assert_outcomes(failed=1)
    assert not any(is_running(entry.pid) for entry in gpus.schedule(project.path))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_stops_every_worker(project, number):
    machine = gpus.use(project)
    project.write(TWO_MODELS)
    parent = subprocess.Popen(
        [sys.executable, "-m", "pytest", "--llmperf-update", "-n", "2"],
        env=os.environ | machine | {"MEET": "3"},
        preexec_fn=heed_ctrl_c,
    )
    wait_for(lambda: len(gpus.schedule(project.path, "load")) == 2)
    parent.send_signal(number)

    assert parent.wait(30) == (pytest.ExitCode.INTERRUPTED if number != signal.SIGKILL else -number)
    wait_for(lambda: not any(is_running(entry.pid) for entry in gpus.schedule(project.path)), within_s=30)
    assert not project.files()


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([3, 3, 3, 3], ["aaa", "bbb", "ccc", "ddd"]),
        ([8], ["aa", "aa", "aa", "aa"]),
        ([9, 1, 1, 1], ["aaa", "aaa", "aaa", "bcd"]),
        ([2, 2, 2, 2, 2], ["aaee", "bb", "cc", "dd"]),
        ([1, 0], ["a", "", "", ""]),
    ],
)
def test_a_models_tests_are_split_only_to_use_idle_gpus(sizes, expected):
    groups = [[f"{model}{number}" for number in range(size)] for model, size in zip("abcde", sizes, strict=False)]
    assert ["".join(test[0] for test in hand) for hand in split_tests(groups, 4)] == expected


@pytest.mark.parametrize(
    ("keywords", "fits"),
    [
        ({}, True),
        ({"device": "cuda:0", "options": {"dtype": "bfloat16"}}, True),
        ({"options": {"device_map": {"": 0}}}, True),
        ({"backend": "llama-cpp", "device": "cuda"}, True),
        ({"backend": "llama-cpp"}, False),
        ({"backend": "llama-cpp", "device": "cuda", "options": {"tensor_split": [1, 1]}}, False),
        ({"backend": "llama-cpp", "device": "cuda", "options": {"main_gpu": 1}}, False),
        ({"backend": "exllamav2", "options": {"gpu_split": [20, 20]}}, False),
        ({"backend": "another", "device": "cuda", "options": {"tensor_parallel_size": 2}}, False),
        ({"options": {"device_map": "auto"}}, False),
        ({"options": {"device_map": {"": 1}}}, False),
        ({"options": {"max_memory": {0: "10GiB"}}}, False),
        ({"device": "cuda:1"}, False),
        ({"device": "cpu"}, False),
    ],
)
def test_which_models_keep_to_one_gpu(keywords, fits):
    assert spanning.keeps_to_first_gpu(ModelSpec("any", **{"backend": "transformers"} | keywords)) == fits
