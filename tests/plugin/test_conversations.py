"""`conversation=` through the plugin, on the injected clock."""

import pytest

from support import paced_backend

MESSAGES = [f"secret question {number} ".ljust(400, "?") for number in range(1, 7)]
# A service with a prefix cache. A character of the prompt costs 0.1 ms unless it is cached.
SERVICE = f"""
    import asyncio, itertools
    from support.injected import skip_waits

    MESSAGES = {MESSAGES}
    known, clock = set(), itertools.count()

    def prefill(messages):
        texts = [each["content"] for each in messages]
        texts[0] = texts[0][:400]  # Tags differ in length.
        if "CLOCK" in os.environ:
            texts.insert(0, f"{{next(clock):03x}}")
        prefixes = list(itertools.accumulate(texts))
        reused = max((len(each) for each in prefixes if each in known), default=0)
        known.update(prefixes, [prefixes[-1] + "word " * 4])
        usage = {{"prompt_tokens": len(prefixes[-1]), "prompt_tokens_details": {{"cached_tokens": reused}}}}
        chunks = [{{"choices": [{{"delta": {{"content": "word "}}}}]}}] * 4 + [{{"choices": [], "usage": usage}}]
        return (len(prefixes[-1]) - reused) * 1e-4, chunks

    def chat(messages):
        seconds, chunks = prefill(messages)
        sleep(seconds)
        for chunk in chunks:
            sleep(0.01 * len(chunk["choices"]))
            yield chunk

    async def chat_async(messages):
        seconds, chunks = prefill(messages)
        await asyncio.sleep(seconds)
        for chunk in chunks:
            await asyncio.sleep(0.01 * len(chunk["choices"]))
            yield chunk
"""


def test_a_model_that_loses_its_cache_is_red_at_the_first_token_from_baseline_to_page(project):
    paced_backend.install(project)
    project.write(f"""
        @pytest.mark.llmperf(model="m", backend="paced", new_tokens=8)
        def test_chat(llmperf):
            result = llmperf.measure(conversation={MESSAGES})
            print("prompts", [each.prompt_tokens for each in result.exchanges])
            print("reused", [each.reused_tokens for each in result.exchanges])
            assert result.exchanges[0].ttft_s == pytest.approx(0.0402 + 0.0104, rel=0.01)
            assert result.exchanges[0].tokens_per_second == pytest.approx(1 / 0.0104, rel=0.01)
    """)
    result = project.update("-rP")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["prompts ?402, 812, 1222, 1632, 2042, 2452?", "reused ?0, 409, 819, 1229, 1639, 2049?"]
    )
    assert not any(b"secret" in content for content in project.files().values())
    assert project.check().ret == 0

    result = project.check(NO_CACHE=1)

    result.assert_outcomes(failed=1)
    cause = "prompt cache: 2,049 -> 0 tokens reused in exchange 6, and fewer in 4 more exchanges"
    result.stdout.fnmatch_lines(["regressed: first token * slower from exchange 2*", f"*cause*{cause}"])
    result.stdout.fnmatch_lines(["conversation: *test_chat", "* 2,452 * 2,049 -> 0  6"])
    assert project.entries[0]["metrics"]["tokens_per_second"]["verdict"] == "pass"
    assert project.llmperf("report", "--html=page.html").ret == 0
    page = (project.path / "page.html").read_text()
    assert all(text in page for text in ("First token in ms, by exchange", "2,049 -&gt; 0</td>"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "measure(chat, conversation=MESSAGES)",
        "under_load(chat_async, conversation=MESSAGES, users=3, requests=60)",
        "under_load(chat_async, conversation=MESSAGES, rate=20, requests=60)",
    ],
)
def test_a_clock_at_the_start_of_a_callables_prompt_is_red(project, call):
    project.write(f"""{SERVICE}
    def test_chat(llmperf, monkeypatch):
        skip_waits(monkeypatch)
        exchanges = llmperf.{call}.exchanges
        if "CLOCK" not in os.environ:
            assert [each.ttft_s for each in exchanges[1:]] == pytest.approx([0.05] * 5, rel=0.01)
            assert [each.prompt_tokens - each.reused_tokens for each in exchanges[1:]] == [400] * 5
            assert exchanges[0].reused_tokens == 0
    """)
    project.update().assert_outcomes(passed=1)
    assert project.check().ret == 0
    result = project.check(CLOCK=1)
    assert project.verdicts == ["regressed"]
    result.stdout.fnmatch_lines(["regressed: first token*", "*prompt cache: 2,100 -> 0 tokens reused in exchange 6*"])


def test_a_callable_gets_the_real_replies_and_setup_runs_between_conversations(project):
    (project.path / "chats.txt").write_text("one\ntwo\n\n\nthree\nfour\nfive\n")
    project.write("""
        def test_chat(llmperf):
            calls = []

            def reply(messages):
                calls.append([each["content"].split()[-1] for each in messages])
                sleep(0.1)
                return {"role": "assistant", "content": calls[-1][-1].upper()}

            result = llmperf.measure(reply, conversation="chats.txt", setup=lambda: calls.append("setup"))
            assert len(result.exchanges) == 5
            assert ["one", "ONE", "two"] in calls
            assert ["three", "THREE", "four", "FOUR", "five"] in calls
            assert all((before == "setup") == (len(call) == 1) for before, call in zip(calls, calls[1:]))
    """)
    project.update().assert_outcomes(passed=1)


def test_bad_input_is_named(project):
    paced_backend.install(project)
    project.write("""
        @pytest.mark.llmperf(model="m", backend="paced", context=999)
        def test_bad_input(llmperf):
            for target, keywords, error in [
                (None, {"conversation": []}, "no user message"),
                (None, {"conversation": ["Hi", 3]}, "Conversation 1 of conversation=: a message is a text"),
                (None, {"conversation": [{"role": "customer", "content": "Hi"}, "Hi"]}, "an unknown role"),
                (None, {"conversation": "Hello there"}, "cannot be read"),
                (None, {"conversation": ["Hi"] * 1001}, "1,000 messages"),
                (None, {"conversation": ["Hi"], "prompt": "b"}, "Give one of"),
                (None, {"conversation": ["Hi"], "batch_size": 2}, "has one user"),
                (None, {"conversation": ["Hi", "long" * 300]}, "do not fit the context of 999"),
                (None, {"images": [(8, 8)]}, "vision-language model"),
                (lambda: 1, {"conversation": ["a"]}, "the messages so far as its only argument"),
                (lambda: 1, {"images": [(8, 8)]}, "images"),
            ]:
                with pytest.raises(ValueError, match=error):
                    llmperf.measure(target, **keywords)
            llmperf.measure(conversation=["Hi"], new_tokens=2, trials=1)
    """)
    project.check().assert_outcomes(passed=1)
