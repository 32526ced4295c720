"""The plugin on a real transformers model."""

import pytest

pytestmark = pytest.mark.engine("transformers")

SUITE = """
    pytestmark = pytest.mark.llmperf(model="random:llama-tiny", device="cpu", prompt_tokens=32, new_tokens=4, trials=3)

    @pytest.fixture(scope="session")
    def tiny(llmperf_models):
        return llmperf_models.load("random:llama-tiny", device="cpu")

    def test_marker(llmperf):
        llmperf.assert_tokens_per_second(min=0.01)
        llmperf.assert_ttft(max_s=100)
        llmperf.assert_token_gap(max_s=100)
        llmperf.assert_latency(max_s=100)
        llmperf.assert_peak_memory(max_gib=0.1)

    @pytest.mark.llmperf(prompt="A private question", new_tokens=6)
    def test_closest_marker_wins(llmperf):
        assert len(llmperf.measure().token_times_s) == 6

    def test_padded_batch(llmperf, tiny):
        alone = llmperf.measure(tiny, name="alone")
        batch = llmperf.measure(tiny, name="batch", prompt_tokens=[256, 200, 8])
        assert batch.peak_memory_bytes > alone.peak_memory_bytes > 16e6

    def test_wrapped_chat(llmperf, llmperf_models, tiny):
        wrapped = llmperf_models.wrap(tiny.model, tiny.tokenizer)
        llmperf.measure(wrapped, messages=[{"role": "user", "content": "A private question"}])

    def test_streamer_thread(llmperf, tiny):
        import threading, torch, transformers
        def pipeline():
            streamer = transformers.TextIteratorStreamer(tiny.tokenizer)
            arguments = dict(inputs=torch.tensor([[300, 301]]), min_new_tokens=8, max_new_tokens=8, streamer=streamer)
            threading.Thread(target=tiny.model.generate, kwargs=arguments).start()
            return streamer
        # Neither the echo of the prompt nor the closing item is a token.
        assert len(llmperf.measure(pipeline).token_times_s) == 8

    def test_not_on_gpu(llmperf):
        with pytest.raises(AssertionError, match="100.0% on cpu"):
            llmperf.assert_on_gpu()

    def test_beyond_the_context(llmperf, tiny):
        with pytest.raises(ValueError, match="do not fit the context of 8,192.*context=8196"):
            llmperf.measure(tiny, prompt_tokens=8192)
        llmperf.measure(tiny)

    @pytest.mark.llmperf(model="./no/such/folder")
    def test_missing_model(llmperf):
        llmperf.measure()

    @pytest.mark.llmperf(device="cuda:63")
    def test_missing_gpu(llmperf):
        llmperf.measure()
"""


@pytest.mark.slow
def test_many_tests_share_one_load_and_store_no_text(project):
    project.configure(injected=False)
    project.write(SUITE)

    result = project.update("-rs", processes=1)

    result.assert_outcomes(passed=7, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["E*Model './no/such/folder' was not found*", "SKIPPED*test_app.py*needs a GPU*"])
    assert result.stdout.str().count("llmperf: loaded random:llama-tiny") == 1
    by_name = {each.get("name") or each["id"].rpartition("::")[2]: each for each in project.baselines().values()}
    batch = by_name["batch"]["processes"][0]
    assert (batch["prompt_tokens"], batch["batch_size"]) == (464, 3)
    assert by_name["test_closest_marker_wins"]["processes"][0]["prompt_tokens"] == len("A private question")
    assert by_name["test_streamer_thread"]["processes"][0]["unit"] == "items"
    stored = b"".join(project.files().values()) + (project.path / "run.json").read_bytes()
    assert b"private" not in stored
    assert str(project.path).encode() not in stored


def test_strict_fails_a_missing_gpu(project):
    project.configure(injected=False)
    project.write(SUITE)
    result = project.check("--llmperf-strict", "-k", "missing_gpu")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*needs a GPU*--llmperf-strict makes this a failure*"])
