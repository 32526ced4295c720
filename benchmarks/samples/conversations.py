"""The tests of `error_rates conversations`, whose project has `app` and `weights` beside them."""

import pytest
from app import FAULT
from weights import GGUF, MODEL

NOTES = (
    "We walk from hut to hut, the nights are cold, it often rains in the afternoon, and there is no shop on the way."
)
CHAT = {
    "conversation": [f"{NOTES} What would you pack for {days} days, and why?" for days in range(2, 8)],
    "new_tokens": 8,
}
_START = {"rewrite": "Message 1 of {{ messages | length }}. ", "clock": "It is {{ strftime_now('%H:%M:%S.%f') }}. "}
TEMPLATE = (
    f"<|im_start|>system\n{_START.get(FAULT, '')}Be helpful.<|im_end|>\n"
    "{% for each in messages %}<|im_start|>{{ each['role'] }}\n{{ each['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_transformers(llmperf, llmperf_models):
    chat = llmperf_models.load(MODEL, options={"dtype": "float32"})
    chat.tokenizer.chat_template = TEMPLATE
    chat.model.generation_config.cache_implementation = "dynamic" if FAULT == "no-cache" else None
    llmperf.measure(chat, **CHAT)


def test_llama_cpp(llmperf, llmperf_models, monkeypatch):
    chat = llmperf_models.load(GGUF)
    chat.model.metadata["tokenizer.chat_template"] = TEMPLATE
    if FAULT == "no-cache":
        generate = chat.model.generate
        monkeypatch.setattr(
            chat.model, "generate", lambda *given, **named: chat.model.reset() or generate(*given, **named)
        )
    llmperf.measure(chat, **CHAT)


@pytest.fixture(scope="session")
def server(llmperf_models, tmp_path_factory):
    (template := tmp_path_factory.mktemp("server") / "template.jinja").write_text(TEMPLATE)
    # With flash attention on a CPU, 52 tokens after a cached 424 took as long as the 424, so a lost cache cost little.
    flags = f"--port {{port}} -c 4096 -np 2 -fa off --cache-ram 0 --{'no-' * (FAULT == 'no-cache')}cache-prompt".split()
    return llmperf_models.serve(["llama-server", "-m", GGUF, "--chat-template-file", str(template), *flags], model="m")


# The server's clock has only seconds, so its replies must take about that long.
def test_server(llmperf, server):
    llmperf.measure(server, **CHAT | {"new_tokens": 48})


def test_server_under_load(llmperf, server):
    llmperf.under_load(server, users=2, requests=24, **CHAT | {"new_tokens": 32})
