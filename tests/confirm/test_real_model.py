"""A real engine runs within the old side's limits, with the caches of its hub and its compilers."""

import pytest

pytestmark = pytest.mark.engine("transformers")

OF_THE_HUB = """
    import app

    @pytest.mark.llmperf(model="HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", prompt="Hello", new_tokens=4)
    def test_model(llmperf):
        llmperf.measure(trials=3, warmup=0)
"""
COMPILED = """
    import app

    @pytest.mark.llmperf(model="random:llama-tiny", device="cuda", prompt_tokens=16, new_tokens=8)
    def test_model(llmperf):
        llmperf.measure(trials=6)

    def test_compiled(llmperf):
        import torch
        values = torch.ones(2**24, device="cuda")
        compiled = torch.compile(lambda each: (each.sin() * app.GAP_S).sum())
        llmperf.measure(lambda: compiled(values).item(), trials=6)
"""


@pytest.mark.parametrize(
    "tests",
    [
        pytest.param(OF_THE_HUB, marks=pytest.mark.slow, id="cpu"),
        pytest.param(COMPILED, marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_a_real_model_runs_as_the_old_side(app, tests, monkeypatch):
    # The compiler's own pool of processes is busy for long after a compile, and so two sides could not run together.
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    app.configure(injected=False)
    app.write(tests)
    app.record(processes=1)
    app.commit()
    app.edit(0.02, "innocent")
    result = app.check("--llmperf-processes=2", "--llmperf-tolerance=9000%")
    result.stdout.no_fnmatch_line("*cannot rule out a regression*")
    result.stdout.no_fnmatch_line("*may disturb each other*")
    assert {(entry["verdict"], entry["paired"]["pairs"]) for entry in app.entries} == {("pass", 2)}
