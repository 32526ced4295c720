"""Waiting for queued work, with a made-up torch that has several GPUs."""

import asyncio
import sys
import threading
from types import SimpleNamespace

import pytest

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.measure.callable_subject import CallableSubject, drain_async
from pytest_llmperf.measure.items import ItemClock
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.records.metrics import summarize
from support import injected
from support.timing import timed


class Stream:
    def __init__(self):
        self.queued = []
        self.may_finish = threading.Event()
        self.may_finish.set()

    def query(self):
        return not self.queued

    def synchronize(self):
        self.record_event().synchronize()

    def record_event(self):
        count = len(self.queued)

        def synchronize():
            assert self.may_finish.wait(10), "the loop stood still"
            injected.sleep(sum(self.queued[:count]))
            del self.queued[:count]

        return SimpleNamespace(synchronize=synchronize)


@pytest.fixture(params=["cuda", "xpu"])
def second_gpu(request, monkeypatch):
    """The first is the current one, and the third is unused, so it must not be touched."""
    streams = {0: Stream(), 1: Stream()}
    used = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 3,
        memory_reserved=lambda index: index == 1,
        memory_allocated=lambda index: 0,
        current_stream=lambda index=0: streams[index],
        synchronize=lambda index: streams[index].synchronize(),
    )
    absent = SimpleNamespace(is_initialized=lambda: False, is_available=lambda: False)
    kinds = {"cuda": absent, "xpu": absent, request.param: used}
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(**kinds, backends=SimpleNamespace(mps=absent)))
    injected.install(monkeypatch)
    return streams[1]


def test_a_call_an_item_and_a_stage_wait_for_every_gpu(second_gpu):
    stages = Stages()

    def stream():
        with stages.mark("prefill"):
            second_gpu.queued.append(0.25)
        second_gpu.queued.append(0.5)
        yield 1

    streamed = timed(CallableSubject(stream, {}), stages=stages)
    assert (summarize(streamed)["ttft_s"], streamed.trials[0].stages_us) == (0.75, {"prefill": 250_000})
    assert summarize(timed(CallableSubject(lambda: second_gpu.queued.append(0.25), {})))["latency_s"] == 0.25


def test_a_request_waits_for_its_own_work_while_the_others_go_on(second_gpu):
    async def stream():
        with Stages().mark("not timed under load"):
            second_gpu.queued.append(0.25)
        yield {"step": 0}

    async def another():
        second_gpu.queued.append(9)
        second_gpu.may_finish.set()

    async def both():
        await asyncio.gather(drain_async(stream(), clock), another())

    second_gpu.may_finish.clear()
    clock = ItemClock("it", shares_a_loop=True)
    asyncio.run(both())
    assert (clock.stop()[0], second_gpu.queued) == ([pytest.approx(0.25)], [9])


def test_an_idle_gpu_costs_a_request_no_turn_of_the_loop(second_gpu):
    with pytest.raises(StopIteration):
        devices.async_stream_waiter()().send(None)
