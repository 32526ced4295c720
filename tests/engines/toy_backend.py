"""A backend from another package. Its "GPU" is a number, so that the pool can be tested on any machine."""

from pytest_llmperf.backends import Entry, Setup

ENTRY = Entry("toy", "toy_backend", needs=("toy_backend",), install="pip install toy")
gpu = {"free": 100}


class Counter:
    """Its model counts up from the last token of the prompt."""


class ToyEngine:
    context = tokenizer = None
    vocabulary_size = 1000
    warmup_tokens = 0

    def __init__(self, model, weight_bytes):
        self.model = model
        self._weight_bytes = weight_bytes
        gpu["free"] -= weight_bytes["cuda:0"]

    def tokenize(self, text):
        return list(str(text).encode())

    def reset(self):
        pass

    def generate(self, request, on_step):
        for step in range(1, request.new_tokens + 1):
            on_step([row[-1] + step for row in request.prompts])

    def peak_memory(self, generate):
        return None

    def describe(self):
        return Setup("toy", weight_bytes=self._weight_bytes)

    def close(self):
        gpu["free"] += self._weight_bytes["cuda:0"]


def load(spec):
    size = spec.options.get("size", 40)
    on_gpu = spec.options.get("on_gpu", size)
    if on_gpu > gpu["free"] and not spec.options.get("offload"):
        raise RuntimeError("CUDA out of memory")
    on_gpu = min(on_gpu, gpu["free"])
    return ToyEngine(Counter(), {"cuda:0": on_gpu, "cpu": size - on_gpu})


def wrap(model, tokenizer):
    return ToyEngine(model, {"cuda:0": 40})
