from support import paced_backend


def test_the_stage_that_grew_is_the_first_cause(project):
    project.write("""
        import asyncio, queue, threading

        def retrieve(llmperf):
            with llmperf.stage("retrieve"):
                sleep(0.05 * float(os.environ.get("RETRIEVE", 1)))

        def test_thread(llmperf):
            def answer():
                retrieve(llmperf)
                made = []
                def work():
                    with llmperf.stage("generate"):
                        made.extend(stream())
                thread = threading.Thread(target=work)
                thread.start()
                thread.join()
                return iter(made)

            result = llmperf.measure(answer, setup=lambda: retrieve(llmperf))
            assert result.stages_s["generate"] == pytest.approx(0.4)

        def test_async(llmperf):
            async def answer():
                retrieve(llmperf)
                await asyncio.sleep(0)
                with llmperf.stage("generate"):
                    for token in stream():
                        yield token

            llmperf.measure(answer)
    """)
    project.update().assert_outcomes(passed=2)

    result = project.check(RETRIEVE=4)

    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["stages: *test_thread", "*200 ms * (300% slower)  retrieve"])
    for entry in project.entries:
        assert entry["causes"][0] == "stage retrieve: 50.0 ms -> 200 ms"
        assert not any("stage generate" in cause for cause in entry["causes"])
        assert entry["stages"]["generate"] == {"value": 0.4, "baseline": 0.4}


def test_a_prompt_cache_that_stops_working_is_a_regression(project):
    paced_backend.install(project)
    project.write("""
        @pytest.mark.llmperf(model="m", backend="paced", prompt_tokens=2000, cached_tokens=1900, new_tokens=8)
        def test_follow_up(llmperf):
            with pytest.raises(ValueError, match="a part of the prompt, which has 2,000"):
                llmperf.measure(name="all", cached_tokens=2000)
            with pytest.raises(ValueError, match="Warm the function's cache in setup="):
                llmperf.measure(stream, name="callable", cached_tokens=10)
            llmperf.measure()
    """)
    project.update().assert_outcomes(passed=1)
    assert project.entries[0]["metrics"]["ttft_s"]["value"] == 0.022

    result = project.check(NO_CACHE=1)

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["regressed: first token * slower (22.0 ms -> 212 ms)", "  cause     prompt cache: 1,900 -> 0 tokens reused"]
    )
