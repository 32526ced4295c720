"""A backend on the injected clock, with a KV cache and a "GPU" of 100 units.

A prompt token costs 0.1 ms unless it is cached, and a new one 10 ms plus 1 ms for each 1,000 tokens of depth.
The option `pace` multiplies both. As a bump would, DEEP multiplies the waits from depth 4,000, SLOWER names a model
that takes half as long again, NO_CACHE switches the cache off, ATTENTION is a setting, and memory ends at depth ROOM.
With the option `predicts` it has logits, which the option `shift` and SHIFT move.
"""

import os
from pathlib import Path

import numpy as np

from pytest_llmperf.backends import Entry, Memory, Reply, Setup
from support.injected import sleep

ENTRY = Entry("paced", __name__, needs=("support",), install="nothing")
gpu = {"free": 100}


class PacedEngine:
    tokenizer = None
    vocabulary_size = 1000
    warmup_tokens = 0

    def __init__(self, spec):
        self.model, self.context = spec.model, spec.context
        self._pace, self._size = spec.options.get("pace", 1), spec.options.get("size", 10)
        self._pace *= 1.5 if os.environ.get("SLOWER") == spec.model else 1
        self._bytes_a_token = spec.options.get("bytes_a_token", 1)
        self._counts_memory = spec.options.get("counts_memory")
        self._cache = []
        if spec.options.get("predicts"):
            self.force = lambda _request, tokens: logits(len(tokens), spec.options.get("shift", 0))
        if self._size > gpu["free"]:
            raise RuntimeError("CUDA out of memory")
        gpu["free"] -= self._size

    def tokenize(self, text):
        chat = text if isinstance(text, str) else "".join(f"|{each['content']}" for each in text) + "|"
        return list(chat.encode())[:: self._bytes_a_token]

    def detokenize(self, ids):
        return bytes(ids).decode()

    def reset(self):
        self._cache = []

    def generate(self, request, on_step):
        with Path("generations.log").open("a") as log:
            print(self.model, file=log)
        prompt = list(request.only_prompt("paced"))
        cached = 0 if os.environ.get("NO_CACHE") else request.cached_tokens or 0
        assert prompt[:cached] == self._cache[:cached]
        if len(prompt) >= float(os.environ.get("ROOM", "inf")):
            raise RuntimeError("CUDA out of memory")
        sleep(1e-4 * (len(prompt) - cached) * self._pace)
        deep = float(os.environ.get("DEEP", 1)) if len(prompt) >= 4000 else 1
        for step in range(request.new_tokens):
            sleep((0.01 + 1e-6 * len(prompt)) * self._pace * deep)
            on_step([step])
        self._cache = [*prompt, *range(request.new_tokens - 1)]
        return Reply(cached_tokens=cached)

    def peak_memory(self, generate):
        return Memory(self._size, "paced") if self._counts_memory else None

    def describe(self):
        return Setup(
            "paced",
            {"attention": os.environ["ATTENTION"]} if "ATTENTION" in os.environ else {},
            weight_bytes={"cuda:0": self._size},
        )

    def close(self):
        gpu["free"] += self._size


def logits(steps, shift):
    usual, other = np.random.default_rng(0).normal(0, 1, (2, steps, PacedEngine.vocabulary_size))
    return 3 * usual + (shift + float(os.environ.get("SHIFT", 0))) * other


def load(spec):
    return PacedEngine(spec)


def install(project):
    """Registers the backend in a sample project, whose folder is on its import path."""
    info = project.path / "paced-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: paced\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[pytest_llmperf.backends]\npaced = {__name__}:ENTRY\n")
