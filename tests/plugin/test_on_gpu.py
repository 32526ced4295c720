"""What only a GPU can show. Times are compared with a kernel that takes far longer than any noise."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.engine("transformers")]

KERNELS = """
    import statistics, time, torch

    def queue_kernel():
        torch.cuda._sleep(400_000_000)

    @pytest.fixture
    def kernel_s():
        queue_kernel()
        torch.cuda.synchronize()
        start = time.perf_counter()
        queue_kernel()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def test_work_queued_before_the_clock_is_not_charged(llmperf, kernel_s):
        assert llmperf.measure(lambda: iter([1, 2]), setup=queue_kernel, trials=3).ttft_s < kernel_s / 4

    def test_work_still_queued_at_a_yield_is_charged(llmperf, kernel_s):
        def stream():
            queue_kernel()
            yield 1
        assert llmperf.measure(stream, trials=3).ttft_s > kernel_s / 4

    @pytest.mark.parametrize("on_its_own_stream", [False, True])
    def test_a_call_that_only_queues_kernels_agrees_with_cuda_events(llmperf, on_its_own_stream):
        stream, events = torch.cuda.Stream() if on_its_own_stream else torch.cuda.current_stream(), []
        def call():
            with torch.cuda.stream(stream):
                events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
                events[-1][0].record()
                torch.cuda._sleep(100_000_000)
                events[-1][1].record()
        ours_s = llmperf.measure(call, trials=5).latency_s
        theirs_s = statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
        print(f"{ours_s=} {theirs_s=}")
        assert ours_s == pytest.approx(theirs_s, rel=0.03)

    def test_memory_is_the_targets_own(llmperf):
        layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda").requires_grad_(False)
        someone_elses = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        def stream():
            yield int(layer(torch.ones(4096, 4096, device="cuda")).argmax())
        result = llmperf.measure(stream, trials=3)
        assert result.peak_memory_bytes == pytest.approx(3 * 64 * 2**20, rel=0.02)
        result.assert_on_gpu()

    def test_out_of_memory(llmperf):
        llmperf.measure(lambda: iter(torch.empty(2**42, device="cuda")))

    def test_device_side_assert(llmperf):
        llmperf.measure(lambda: iter(torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")].tolist()))

    @pytest.mark.llmperf(model="random:llama-tiny", new_tokens=4, trials=3)
    def test_the_gpu_is_the_default_and_still_works(llmperf):
        llmperf.assert_on_gpu()
"""


def test_clock_memory_and_faults(project):
    project.configure(injected=False)
    project.write(KERNELS)
    result = project.check()
    result.assert_outcomes(passed=6, failed=2)
    result.stdout.fnmatch_lines(["*_ test_out_of_memory _*", "E*out of memory*", "*_ test_device_side_assert _*"])
    machine = project.entries[0]["measurement"]["machine"]
    assert machine["gpu_count"] >= 1
    assert machine["gpu_memory_gib"] > 0


QUEUED = """
    import asyncio, time, torch

    DEVICE = torch.cuda.device_count() - 1
    CYCLES = 40_000_000

    def queue_kernel():
        with torch.cuda.device(DEVICE):
            torch.cuda._sleep(CYCLES)

    @pytest.fixture
    def kernel_s():
        weights = torch.ones(1, device=DEVICE)
        for _ in range(3):
            start = time.perf_counter()
            queue_kernel()
            torch.cuda.synchronize(DEVICE)
        yield time.perf_counter() - start
        del weights
"""


def test_an_async_stream_under_load_is_timed_with_its_kernels(project):
    project.configure(injected=False)
    project.write(f"""{QUEUED}
    @pytest.mark.parametrize("on_its_own_stream", [False, True])
    def test_it(llmperf, kernel_s, on_its_own_stream):
        stream = torch.cuda.Stream(DEVICE) if on_its_own_stream else torch.cuda.current_stream(DEVICE)
        loop_went_on = []
        async def answer():
            with torch.cuda.stream(stream):
                for step in range(3):
                    queue_kernel()
                    asyncio.get_running_loop().call_soon(lambda: loop_went_on.append(not stream.query()))
                    yield dict(step=step)
        result = llmperf.under_load(answer, users=1, requests=20)
        print(f"{{kernel_s=}} {{result.ttft_s=}} {{result.latency_s=}}")
        assert (result.ttft_s, result.latency_s) == pytest.approx((kernel_s, 3 * kernel_s), rel=0.25)
        assert sum(loop_went_on) > 30
    """)
    project.check("-s").assert_outcomes(passed=2)


def test_items_and_stages_wait_for_the_last_gpu(project):
    """With two GPUs or more, that is not the current one."""
    project.configure(injected=False)
    project.write(f"""{QUEUED}
    def test_it(llmperf, kernel_s):
        def stream():
            with llmperf.stage("prefill"):
                queue_kernel()
            queue_kernel()
            yield 1
        result = llmperf.measure(stream, trials=3)
        assert (result.stages_s["prefill"], result.ttft_s) == pytest.approx((kernel_s, 2 * kernel_s), rel=0.25)
    """)
    project.check().assert_outcomes(passed=1)


def test_a_model_loaded_at_import_is_pointed_out(project):
    project.configure(injected=False)
    project.write("""
        import torch
        MODEL = torch.nn.Linear(4096, 4096, device="cuda")
        def test_chat(llmperf):
            llmperf.measure(lambda: iter([1]), trials=1)
    """)
    project.check().stdout.fnmatch_lines(["llmperf: pytest's own process holds 64 MiB*load it in a fixture*"])
