"""Counting work in a real run: when it happens, and what a red test then says."""

import json

import pytest

PIPELINE = """
    import json, sys, time
    def rerank():
        for _ in range(int(os.environ.get("DOCUMENTS", 1))):
            json.loads("[]")
        time.sleep(0.03 if "DOCUMENTS" in os.environ else 0)
    def answer():
        if sys.getprofile():
            print(os.getpid(), file=open("counted", "a"))
        rerank()
        yield from stream()
    def test_rag(llmperf):
        llmperf.measure(answer)
"""
AS_ON_A_GPU = """
    from pytest_llmperf.plugin import recorder
    recorder.devices = type("Devices", (), {"cuda_in_use": staticmethod(lambda: [0])})
"""


def counted_in(project):
    path = project.path / "counted"
    processes = set(path.read_text().split()) if path.exists() else set()
    path.unlink(missing_ok=True)
    return len(processes)


def test_a_pipeline_with_no_model_gets_a_cause_and_a_trace_and_a_pass_is_not_counted(project):
    project.write(PIPELINE)
    project.update(processes=3)
    assert counted_in(project) == 1

    project.check().assert_outcomes(passed=1)
    assert (counted_in(project), project.entries[0]["causes"]) == (0, [])

    project.check(UNLUCKY=1.08).assert_outcomes(passed=1)
    assert counted_in(project) == 1 < project.workers
    assert project.entries[0]["causes"] == []

    result = project.check("-v", FIRST=2, DOCUMENTS=50)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "  cause     test_app.rerank: * in prefill, * calls (in time.sleep; called from test_app.answer)",
            "  trace     .llmperf/traces/*.json*",
        ]
    )
    assert json.loads((project.path / project.entries[0]["measurement"]["trace"]).read_text())["traceEvents"]


def test_with_cuda_in_use_counting_waits_until_every_test_is_timed(project):
    project.pytester.makeconftest(AS_ON_A_GPU)
    project.write("""
        import sys
        @pytest.mark.parametrize("name", "ab")
        def test_chat(llmperf, name):
            def logged():
                print("counted" if sys.getprofile() else "timed", name, file=open("order", "a"))
                return stream()
            llmperf.measure(logged)
    """)
    for run, outcomes in [
        (lambda: project.update(processes=1), {"passed": 2}),
        (lambda: project.check(FIRST=3), {"failed": 2}),
    ]:
        (project.path / "order").unlink(missing_ok=True)
        run().assert_outcomes(**outcomes)
        order = (project.path / "order").read_text().splitlines()
        assert sorted(set(order), key=order.index) == ["timed a", "timed b", "counted a", "counted b"]
        assert not any(line.startswith("timed") for line in order[order.index("counted a") :])
        assert project.workers == 1
        assert all(
            len(entry["measurement"]["processes"]) == 1 and entry["measurement"]["work"] for entry in project.entries
        )


@pytest.mark.engine("transformers")
@pytest.mark.slow
def test_an_update_warns_of_a_wasteful_setup(project):
    project.configure(injected=False)
    project.write("""
        def test_chat(llmperf, llmperf_models):
            tiny = llmperf_models.load("random:llama-tiny", device="cpu")
            tiny.model.generation_config.use_cache = False
            assert llmperf.measure(tiny, prompt_tokens=32, new_tokens=4, trials=2).unseen_tokens_per_second
    """)
    project.update("-v", processes=1).stdout.fnmatch_lines(
        [
            "llmperf: warning: *wastes time (kv_cache_off*",
            "recorded *",
            "  limit *GB/s*",
            "  finding   The KV cache is off*",
            "    fix *",
        ]
    )
    (process,) = next(iter(project.baselines().values()))["processes"]
    assert (len(process["output"]), len(process["unseen"])) == (12, 2)
