"""The sequence lengths that a process has met. Some kernels plan or compile for each one, so a repeat flatters."""

import random
from collections import defaultdict
from collections.abc import Sequence

from pytest_llmperf.backends.protocol import SEED


class LengthsMet:
    """Shared by all tests and models of a process, since a kernel remembers a shape whichever model used it."""

    def __init__(self) -> None:
        self._spans: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)

    def note(self, batch_size: int, prompt_tokens: int, new_tokens: int) -> None:
        self._spans[batch_size].add((prompt_tokens, prompt_tokens + new_tokens))

    def count(self, batch_size: int, prompt_tokens: int, new_tokens: int) -> int:
        """How many of a generation's lengths have been met."""
        met, reached, last = 0, prompt_tokens, prompt_tokens + new_tokens
        for start, end in sorted(span for span in self._spans[batch_size] if span[0] < last and span[1] > reached):
            met += max(min(end, last) - max(start, reached), 0)
            reached = max(reached, end)
        return met

    def fresh_prompt(self, batch_size: int, near: int, new_tokens: int, context: int | None) -> int | None:
        """A prompt length close to `near` from which a generation meets only new lengths.

        A shorter one if there is any: it needs no more memory, and makes no static cache grow and compile again.
        """
        spans = self._spans[batch_size]
        shorter = sorted((start - new_tokens - 1 for start, _ in spans if start <= near), reverse=True)
        longer = sorted(end + 1 for _, end in spans if end >= near)
        for length in (*shorter, *longer):
            fits = length >= max(near // 2, 1) and (context is None or length + new_tokens <= context)
            if fits and all(length + new_tokens < start or end < length for start, end in spans):
                return length
        return None


def varied_prompts(lengths: Sequence[int], vocabulary_size: int) -> list[list[int]]:
    """The same ids in every process. One repeated token would flatter a mixture of experts, or speculation.

    They avoid both ends of the vocabulary, where the special tokens lie.
    """
    draw = random.Random(SEED).random  # The one method whose sequence Python keeps from release to release.
    return [[int(vocabulary_size * (0.15 + 0.65 * draw())) for _ in range(length)] for length in lengths]
