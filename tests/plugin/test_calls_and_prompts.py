from support import paced_backend

SERVICE = """
    def embed():
        sleep(0.2 * float(os.environ.get("EMBED", 1)))
        return [0.5]

    def answer(question):
        first_s = len(question) / 1000 * (float(os.environ.get("LONG", 1)) if len(question) > 150 else 1)
        return "Sorry." if "BROKEN" in os.environ else stream(first_s, count=4)

    def test_embed(llmperf):
        result = llmperf.measure(embed, items=16)
        assert (result.ttft_s, result.items_per_second * result.latency_s) == (None, pytest.approx(16))

    @pytest.mark.llmperf(prompts="questions.txt")
    def test_answer(llmperf):
        assert [trial.prompt for trial in llmperf.measure(answer).trials][:21] == [*range(1, 21), 1]
"""


def test_a_call_and_a_file_of_prompts_from_baseline_to_report(project):
    (project.path / "questions.txt").write_text("\n".join("secret".ljust(10 * size, "?") for size in range(1, 21)))
    project.write(SERVICE)
    project.update().assert_outcomes(passed=2)
    assert len(project.baselines()) == 2
    assert not any(b"secret" in content for content in project.files().values())

    result = project.check(EMBED=1.5, LONG=1.3)

    result.assert_outcomes(failed=2)
    named = ", ".join(f"#{number} ({number}0 characters)" for number in range(16, 21))
    result.stdout.fnmatch_lines(["regressed: call 50% slower (200 ms -> 300 ms)"])
    result.stdout.fnmatch_lines(
        ["regressed: first token 30% slower on 5 of 20 prompts (180 ms -> 234 ms)", f"  prompts   {named}"]
    )
    result.stdout.fnmatch_lines(["verdict * call *throughput*", "regressed * 300 ms (50% slower) *53.3 items/s*"])
    assert project.llmperf("report", "--html=page.html", "--markdown=page.md").ret == 0
    assert all(named in (project.path / name).read_text() for name in ("page.html", "page.md"))
    assert "Call <em>50% slower" in (project.path / "page.html").read_text()

    project.update(BROKEN=1, processes=1).assert_outcomes(passed=1, failed=1)
    assert [entry["reason"] for entry in project.entries] == ["within_tolerance", "output_lost"]


def test_pairs_of_prompts_name_the_slow_ones(project):
    project.write("""
        def test_answer(llmperf):
            by = float(os.environ.get("LONG", 1))
            seconds = {"a": 0.1, "bb": 0.2, "ccc": 0.3 * by}
            llmperf.measure(lambda text: sleep(seconds[text]), prompts=list(seconds))
    """)
    result = project.llmperf("ab", "--old", "cmd:LONG=1", LONG=2)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["regressed: call 100% slower on 1 of 3 prompts (300 ms -> 600 ms)", "*#3 (3 characters)"]
    )


def test_a_percentile_takes_the_trials_that_it_needs_and_bad_input_is_named(project):
    paced_backend.install(project)
    (project.path / "long.csv").write_text(f"id,prompt\n1,Hello\n\n2,{'word ' * 5000}\n")
    project.write("""
        from itertools import count

        def every_tenth_is_slow():
            calls = count()
            return lambda: sleep(0.1 if next(calls) % 10 else 0.5)

        def test_enough(llmperf):
            result = llmperf.measure(every_tenth_is_slow())
            result.assert_latency(max_s=0.11)
            result.assert_latency(max_s=0.11, percentile=80)
            with pytest.raises(AssertionError, match="latency_s is 500 ms at percentile 99 of 100 trials, over"):
                llmperf.assert_latency(max_s=0.11, percentile=99)
            assert {trial.latency_s for trial in result.trials} == {0.1, 0.5}
            with pytest.raises(AssertionError, match="a call has no tokens"):
                result.assert_ttft(max_s=1)
            with pytest.raises(ValueError, match="such as 95"):
                result.assert_latency(max_s=1, percentile=0.95)

        def test_too_few(llmperf):
            with pytest.raises(AssertionError, match="needs 20 trials, and there are only 5. Give trials=20"):
                llmperf.measure(stream, trials=5).assert_ttft(max_s=1, percentile=95)

        @pytest.mark.llmperf(model="m", backend="paced", context=999)
        def test_bad_input(llmperf):
            for target, keywords, error in [
                (None, {"prompts": "long.csv"}, r"long.csv, line 4: .* do not fit the context"),
                (None, {"prompts": "none.txt"}, "none.txt: cannot be read"),
                (None, {"prompts": ["a"], "prompt": "b"}, "Give one of"),
                (None, {"audio_s": 3}, "no effect on a model whose task is to generate"),
                (None, {"new_tokens": "natural", "batch_size": 2}, "one prompt"),
                (lambda: 1, {"prompts": ["a"]}, "its only argument"),
                (lambda text: 1, {}, "Give prompts="),
                (stream, {"items": 2}, "returns a stream"),
            ]:
                with pytest.raises(ValueError, match=error):
                    llmperf.measure(target, **keywords)
            llmperf.measure(prompts=["a b", "c d e"], new_tokens=2, trials=1)
    """)
    project.check().assert_outcomes(passed=3)
