"""Timing by hand, which shares no code with the plugin."""

import time
from statistics import median


def seconds(call):
    start_s = time.perf_counter()
    call()
    return time.perf_counter() - start_s


def median_s(call, times):
    return median(seconds(call) for _ in range(times))


def generate_s(model, ids, new_tokens):
    """A whole call of transformers' `generate`, with no streamer, between two synchronizations."""
    import torch

    wait = torch.cuda.synchronize if ids.is_cuda else lambda: None
    mask = torch.ones_like(ids)
    wait()
    start_s = time.perf_counter()
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=0,
    )
    wait()
    elapsed_s = time.perf_counter() - start_s
    assert output.shape[1] == ids.shape[1] + new_tokens
    return elapsed_s
