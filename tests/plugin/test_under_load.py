def test_a_curve_from_baseline_to_page(project):
    project.write("""
        import asyncio
        from support.injected import skip_waits

        def test_chat(llmperf, monkeypatch):
            skip_waits(monkeypatch)
            slots = asyncio.Semaphore(int(os.environ.get("SLOTS", 4)))

            async def answer(prompt):
                async with slots:
                    for token in range(3):
                        await asyncio.sleep(0.1)
                        yield token

            curve = llmperf.under_load(answer, users=[8, 1, 4], prompts=["a", "b"], slo={"ttft_s": 0.2}, requests=48)
            print("most:", curve.most_within_slo)
            assert list(curve) == [1, 4, 8]
            assert [trial.latency_s for trial in curve[1].trials] == pytest.approx([0.3] * 48)
            curve[1].assert_ttft(max_s=0.11, percentile=95)
            curve[1].assert_error_rate(max="1%")
            with pytest.raises(AssertionError, match="3.33 requests/s, under the minimum of 4.00"):
                curve[1].assert_requests_per_second(min=4)
            with pytest.raises(AssertionError, match="there are only 48. Give requests=100"):
                curve[1].assert_latency(max_s=1, percentile=99)
    """)
    result = project.update()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["under load: *test_chat", "  * 13.3 *8 users", "*meets the SLO: 4 users."])

    result = project.check(SLOTS=2)

    result.assert_outcomes(failed=1)
    assert project.verdicts == ["pass", "regressed", "regressed"]
    result.stdout.fnmatch_lines(
        ["4 users: regressed: first token 300% slower (100 ms -> 400 ms)", "*queueing: 1.3 answers stream*", "most: 1"]
    )
    assert project.llmperf("report", "--html=page.html", "--csv=a.csv", "--github-action-benchmark=a.json").ret == 0
    page = (project.path / "page.html").read_text()
    for text in ("Latency in ms, by requests a second", "Latency in ms, by percentile", "meets the SLO: 1 user."):
        assert text in page


def test_a_remote_server_needs_a_count_and_a_model_in_the_process_is_refused(project):
    from support import paced_backend

    paced_backend.install(project)
    project.write("""
        from pytest_llmperf.backends.engines.openai import connection
        from support import servers

        def test_remote(llmperf, llmperf_models, monkeypatch):
            monkeypatch.setattr(connection, "_is_loopback", lambda _: False)
            answer = [servers.chunk(content="a"), servers.chunk("length"), servers.usage(1)]
            with servers.scripted(lambda _: (sleep(1), answer)[1]) as server:
                remote = llmperf_models.load("m", backend="openai", options={"base_url": server.url})
                with pytest.raises(ValueError, match="may charge"):
                    llmperf.under_load(remote, users=2)
                assert not server.requests
                llmperf.under_load(remote, users=2, requests=10, new_tokens=1)
                assert 15 <= len(server.requests) <= 16

        @pytest.mark.llmperf(model="m", backend="paced")
        def test_model(llmperf):
            with pytest.raises(ValueError, match="takes a server or a callable"):
                llmperf.under_load(users=2)
            llmperf.measure(trials=1)
    """)
    result = project.check("--llmperf-machine=theirs", "--llmperf-confirm=never", NO_PROXY="*")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*up to 19 requests from each process, and up to 57 in all"])


def test_a_pause_in_some_answers_is_red_although_their_pace_is_the_same(project):
    project.write("""
        import asyncio, itertools
        from support.injected import skip_waits

        def test_chat(llmperf, monkeypatch):
            skip_waits(monkeypatch)
            numbers = itertools.count()

            async def answer():
                pauses = "PAUSE" in os.environ and next(numbers) % 4 == 0
                for token, wait_s in enumerate([0.1, 0.32, *[0.01] * 8] if pauses else [0.1, *[0.4 / 9] * 9]):
                    await asyncio.sleep(wait_s)
                    yield token

            llmperf.under_load(answer, users=4, requests=40).assert_token_gap(max_s=0.05)
    """)
    project.update().assert_outcomes(passed=1)
    project.check(PAUSE=1).stdout.fnmatch_lines(["regressed: longest gap p95 620% longer (44.4 ms -> 320 ms)"])
