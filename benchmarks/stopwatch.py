"""First-token time and time per token by hand, sharing no code or method with the plugin.

It uses no streamer: it times whole calls of `generate`, for one token and for many, between two synchronizations.
"""

import time

import torch


def generate_s(model, ids, new_tokens):
    wait = torch.cuda.synchronize if ids.is_cuda else lambda: None
    mask = torch.ones_like(ids)
    wait()
    start = time.perf_counter()
    output = model.generate(
        ids, attention_mask=mask, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0
    )
    wait()
    elapsed_s = time.perf_counter() - start
    assert output.shape[1] == ids.shape[1] + new_tokens
    return elapsed_s


def first_and_each_s(model, ids, new_tokens):
    first_s = generate_s(model, ids, 1)
    return first_s, (generate_s(model, ids, new_tokens) - first_s) / (new_tokens - 1)
