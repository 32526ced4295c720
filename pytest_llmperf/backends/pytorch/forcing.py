"""Making transformers' `generate` decode tokens of our choice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList


def logits_of(generate: Callable[..., object], forced: Sequence[int], **arguments: Any) -> list[Any]:
    """The first sequence's logits at each step, on the host, after the model's own logits processors."""
    by_length: dict[int, Any] = {}

    def force(ids: Any, scores: Any) -> Any:
        # A draft model comes through here too, and the model itself afterwards.
        by_length[ids.shape[-1]] = scores[0].float().cpu().numpy()
        only = torch.full_like(scores, -torch.inf)
        only[:, forced[min(ids.shape[-1] - min(by_length), len(forced) - 1)]] = 0
        return only

    greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": len(forced)}
    generate(logits_processor=LogitsProcessorList([force]), **greedy, **arguments)
    return [by_length[length] for length in sorted(by_length)][: len(forced)]
