"""A test for each model of a service, and one for the whole on a file of questions. It runs on a CPU too."""

from pathlib import Path

import pytest

QUESTIONS = Path(__file__).with_name("questions.txt")


@pytest.fixture(scope="session")
def embedder(llmperf_models):
    return llmperf_models.load("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def reranker(llmperf_models):
    return llmperf_models.load("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def chat(llmperf_models):
    return llmperf_models.load("HuggingFaceTB/SmolLM2-135M-Instruct", options={"dtype": "float32"})


@pytest.fixture(scope="session")
def service(embedder, reranker, chat):
    from service import Service

    return Service(embedder, reranker, chat)


def test_embedder(llmperf, embedder):
    llmperf.measure(embedder, prompts=QUESTIONS)


def test_reranker(llmperf, reranker):
    llmperf.measure(reranker, prompt_tokens=48, batch_size=8)


def test_generator(llmperf, chat):
    llmperf.measure(chat, prompt_tokens=48, new_tokens=4)


def test_whole(llmperf, service):
    llmperf.measure(lambda question: service.answer(question, llmperf.stage), prompts=QUESTIONS)
