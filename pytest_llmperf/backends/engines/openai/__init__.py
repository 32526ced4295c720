"""Servers with OpenAI's streaming API, such as llama-server, vLLM and Ollama."""

from collections.abc import Sequence
from typing import Any

from pytest_llmperf.backends.engines.openai.connection import Connection
from pytest_llmperf.backends.engines.openai.engine import PATHS, ServerEngine
from pytest_llmperf.backends.engines.openai.served import ServedEngine
from pytest_llmperf.backends.protocol import not_a_model
from pytest_llmperf.records.errors import InputError, unknown_name
from pytest_llmperf.records.model_spec import ModelSpec

_OPTIONS = ("base_url", "api_key_env", "endpoint")


def load(spec: ModelSpec) -> ServerEngine:
    """Nothing is sent until the first generation."""
    _check(spec)
    connection = Connection(spec.options.get("base_url"), spec.options.get("api_key_env"))
    return ServerEngine(spec, connection)


def serve(spec: ModelSpec, command: Sequence[str], ready_s: float) -> ServedEngine:
    _check(spec)
    return ServedEngine(spec, command, ready_s)


def wrap(model: Any, tokenizer: Any) -> ServerEngine:
    raise not_a_model(model)


def _check(spec: ModelSpec) -> None:
    for name in ("device", "revision", "file", "tokenizer"):
        if getattr(spec, name) is not None:
            raise InputError(
                f"{name}= has no effect on a server. Leave it out, and set it in the server's own command."
            )
    if "api_key" in spec.options:
        raise InputError(
            "Keep the API key out of the test. Put the key in an environment variable, and name the variable in the "
            'option "api_key_env".'
        )
    for name in spec.options.keys() - _OPTIONS:
        raise unknown_name("openai option", name, _OPTIONS)
    if (endpoint := spec.options.get("endpoint")) not in (None, *PATHS):
        raise unknown_name("endpoint", str(endpoint), PATHS)
