"""The plugin's times beside an independent stopwatch, taken in turns on one model in one process.

    pytest benchmarks/test_agreement.py --llmperf -s

MODEL, BACKEND and TURNS in the environment choose the work. The ratios are medians over the turns.
"""

import json
import os
from statistics import median
from threading import Thread

import pytest

MODEL = os.environ.get("MODEL", "random:llama-1b")
TURNS = int(os.environ.get("TURNS", 20))
PROMPT_TOKENS, NEW_TOKENS = 512, 32
ONCE = {"trials": 1, "warmup": 0}


@pytest.fixture(scope="session")
def loaded(llmperf_models):
    return llmperf_models.load(MODEL, backend=os.environ.get("BACKEND"))


def prompt_for(model):
    import torch

    return torch.randint(300, 1600, (1, PROMPT_TOKENS), device=next(model.parameters()).device)


def report(title, pairs):
    ratio = median(ours / theirs for ours, theirs in pairs)
    ours, theirs = (round(median(side) * 1e3, 3) for side in zip(*pairs, strict=True))
    print(f"\n{title}: {json.dumps({'plugin_ms': ours, 'other_ms': theirs, 'ratio': round(ratio, 4)})}")
    return ratio


def test_against_the_stopwatch(llmperf, loaded):
    import stopwatch

    ids, firsts, steps = prompt_for(loaded.model), [], []
    stopwatch.first_and_each_s(loaded.model, ids, NEW_TOKENS)
    for turn in range(TURNS):
        ours = llmperf.measure(loaded, name=str(turn), prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, **ONCE)
        first_s, each_s = stopwatch.first_and_each_s(loaded.model, ids, NEW_TOKENS)
        firsts.append((ours.ttft_s, first_s))
        steps.append((1 / ours.tokens_per_second, each_s))
    assert [report("first token", firsts), report("each token", steps)] == pytest.approx([1, 1], abs=0.03)


def test_against_a_streamer_thread(llmperf, loaded):
    from transformers import TextIteratorStreamer

    ids, steps = prompt_for(loaded.model), []

    def pipeline():
        streamer = TextIteratorStreamer(loaded.tokenizer, skip_prompt=True)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        Thread(target=loaded.model.generate, args=(ids,), kwargs={"streamer": streamer, **lengths}).start()
        return streamer

    for turn in range(max(TURNS // 4, 3)):
        alone = llmperf.measure(
            loaded, name=f"alone {turn}", prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, **ONCE
        )
        streamed = llmperf.measure(pipeline, name=f"streamed {turn}", **ONCE)
        steps.append((1 / streamed.tokens_per_second, 1 / alone.tokens_per_second))
    assert report("each item of a streamer, against each token", steps) == pytest.approx(1, abs=0.1)
