"""The work that both tools time: a random Llama, slowed for real by EXTRA_STEPS in the environment."""

import os
import time
from statistics import median

import torch
import transformers

PROMPT_TOKENS, NEW_TOKENS = 128, 32
PAIRS = 25
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(extra_steps=None):
    """The extra steps run after every forward pass, and take no more memory: only time can give them away."""
    steps = int(os.environ.get("EXTRA_STEPS", 0)) if extra_steps is None else extra_steps
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=768,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=2048,
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    state, layer = torch.ones(1, 256, device=DEVICE), model.model.layers[0]

    def waste(*_):
        for _ in range(steps):
            layer.input_layernorm(layer.self_attn.q_proj(state))

    model.register_forward_hook(waste)
    return model


def generate(model):
    ids = torch.arange(300, 300 + PROMPT_TOKENS, device=DEVICE)[None]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths).tolist()


def slowdown(steps):
    """By timing both models in turns."""

    def seconds(model):
        start = time.perf_counter()
        generate(model)
        return time.perf_counter() - start

    plain, slowed = build(0), build(steps)
    return median(seconds(slowed) / seconds(plain) for _ in range(PAIRS)) - 1


def steps_for(share):
    """The extra steps that cost about this share, and what they were seen to cost."""
    steps = 100
    for _ in range(2):
        steps = max(round(steps * share / slowdown(steps)), 1)
    return steps, slowdown(steps)
