"""Your own code around a small chat model: anything that yields tokens can be measured. It runs on a CPU too."""

from threading import Thread

import pytest

QUESTION = [{"role": "user", "content": "What is a KV cache?"}]


@pytest.fixture(scope="session")
def chat(llmperf_models):
    return llmperf_models.load("HuggingFaceTB/SmolLM2-135M-Instruct")


def answer(model, tokenizer, messages):
    from transformers import TextIteratorStreamer

    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    Thread(
        target=model.generate, kwargs={**inputs.to(model.device), "max_new_tokens": 16, "streamer": streamer}
    ).start()
    return streamer


def test_model_alone(llmperf, chat):
    llmperf.measure(chat, messages=QUESTION, new_tokens=16)


def test_through_a_streamer(llmperf, chat):
    llmperf.measure(lambda: answer(chat.model, chat.tokenizer, QUESTION)).assert_ttft(max_s=5)
