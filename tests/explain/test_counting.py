"""The counting pass on real code. Only counts are asserted, and times that a sleep guarantees."""

import copy
import cProfile
import json
import sys
import threading
import time
from queue import Queue

import msgspec
import pytest

from pytest_llmperf.measure.work import counting, tables
from pytest_llmperf.measure.work.torch_events import _kernel_name
from pytest_llmperf.records.work import UNLISTED
from pytest_llmperf.store import documents


def count(stream, tokens=4):
    def run_profiled(on_start, on_token):
        on_start()
        for _ in stream():
            on_token()

    return counting.count(run_profiled, tokens, on_gpu=False)


def retrieve():
    time.sleep(0.01)


def step():
    copy.deepcopy([[1]])


def pipeline():
    retrieve()
    for token in range(4):
        step()
        step()
        yield token


def test_time_and_calls_go_to_the_users_functions_by_phase():
    work, _ = count(pipeline)
    calls, took_us, decode_calls, _ = work.functions["test_counting.retrieve"]
    assert (calls, decode_calls) == (2, 0)
    assert took_us >= 10_000
    assert work.details["test_counting.retrieve"] == "in time.sleep; called from test_counting.pipeline"
    stepping = work.functions["test_counting.step"]
    assert stepping[0] == stepping[2] > 10
    assert not any(name.startswith("copy.") for name in work.functions)
    assert sys.getprofile() is None


def test_counts_that_do_not_repeat_are_marked():
    steps = iter(range(1, 1000, 5))

    def growing():
        for _ in range(next(steps)):
            step()
        yield from range(4)

    assert (count(growing)[0].varies, count(pipeline)[0].varies) == (True, False)


def test_counts_repeat_exactly():
    first, second = (count(pipeline)[0] for _ in range(2))
    assert (first.prefill.python_calls, first.decode.python_calls) == (
        second.prefill.python_calls,
        second.decode.python_calls,
    )


def test_a_worker_thread_is_followed_and_waiting_for_it_is_not_counted():
    def threaded():
        items = Queue()
        threading.Thread(target=lambda: [items.put(token) for token in pipeline()]).start()
        for _ in range(4):
            yield items.get()

    work, _ = count(threaded)
    assert work.functions["test_counting.retrieve"][1] >= 10_000
    assert not any("lock.acquire" in detail for detail in work.details.values())


def test_the_trace_is_in_the_trace_event_format():
    spans = [event for event in json.loads(count(pipeline)[1]())["traceEvents"] if event["ph"] == "X"]
    assert {"token 1", "token 4", "test_counting.retrieve"} <= {span["name"] for span in spans}
    assert all(span["ts"] >= 0 and span["dur"] >= 0 and span["pid"] and span["tid"] for span in spans)


def test_cprofile_in_use_gives_a_note_where_it_takes_the_hook():
    with cProfile.Profile():
        work, _ = count(pipeline)
    if sys.version_info >= (3, 12):
        assert "test_counting.retrieve" in work.functions
    else:
        assert work.functions == {}
        assert "another profiler is in use" in work.notes[0]


def test_a_huge_table_is_cut_to_its_room_with_a_bound_on_the_rest():
    table = {f"function_{n:04}": (1, n, 1, 1000 - n) for n in range(1000)}
    kept = tables.shortened(table, 3000)
    assert {"function_0000", "function_0999"} <= kept.keys()
    assert kept[UNLISTED][1] == max(row[1] for name, row in table.items() if name not in kept)
    assert len(json.dumps(kept)) < 3000


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("nvjet_tst_64x8_64x16_2x1_v_bz_TNT", "nvjet_tst_64x8_64x16_2x1_v_bz_TNT"),
        ("void (anonymous namespace)::softmax_warp_forward<float, float, 12>(float*, int)", "softmax_warp_forward"),
        (
            "void at::native::vectorized_elementwise_kernel<8, at::native::CUDAFunctor_add<float>>(int)",
            "vectorized_elementwise_kernel<CUDAFunctor_add>",
        ),
    ],
)
def test_kernel_names_are_short(signature, name):
    assert _kernel_name(signature) == name


@pytest.mark.engine("transformers")
class TestWithTorch:
    @pytest.fixture
    def tokens(self):
        import torch

        matrix = torch.ones(1024, 1024)
        return lambda: (torch.mm(matrix, matrix) for _ in range(4))

    def test_operators_and_their_allocations(self, tokens):
        work, _ = count(tokens)
        assert work.operators["aten::mm"][::2] == (1, 1)
        assert (work.decode.operators, work.decode.allocated_bytes, work.decode.kernels) == (1, 4 * 2**20, None)
        assert any(name.startswith("mm in test_counting.") for name in work.allocations)

    def test_arithmetic_and_bytes_moved(self, tokens):
        work, _ = count(tokens)
        assert (work.decode.flops, work.decode.moved_bytes) == (2 * 1024**3, 2 * 4 * 2**20)

    def test_torchs_profiler_in_use_gives_a_note(self, tokens):
        import torch

        with torch.profiler.profile() as profiler:
            work, _ = count(tokens)
        assert (work.operators, bool(work.functions)) == ({}, True)
        assert "already in use" in work.notes[0]
        assert any(event.name == "aten::mm" for event in profiler.events())

    def test_the_summary_of_a_model_is_small_and_holds_no_path(self):
        from pytest_llmperf.runner import checkup

        outcome, _ = checkup.of_model(
            {"model": "random:moe-tiny", "device": "cpu", "prompt": "Private", "trials": 1}, "", print
        )
        text = documents.render(
            {"work": msgspec.to_builtins(msgspec.structs.replace(outcome.measurement.work, details={}))}
        )
        assert 3_000 < len(text) < 10_000
        assert "/" not in text
        assert "Private" not in text
