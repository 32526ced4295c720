"""The texts of one call of an embedder or a reranker."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice

from pytest_llmperf.backends.words import WORDS
from pytest_llmperf.records.errors import PromptError
from pytest_llmperf.records.workload import Workload

QUERY = "what is the reason for this change"
"""A reranker scores each text against it."""


def of(workload: Workload, count_tokens: Callable[[str], int], context: int | None) -> tuple[list[str], int]:
    """The texts and their total of tokens. `count_tokens` includes special tokens and a reranker's query."""
    if workload.messages:
        raise PromptError(f"A model cannot {workload.task} a chat. Give prompt= instead of messages=.")
    if lengths := workload.prompt_tokens:
        require_room(lengths, context)
        made = {length: _words(length, count_tokens) for length in {*lengths}}
        texts = [made[length] for length in lengths]
    else:
        texts = [str(workload.prompt)] * workload.batch_size
    counts = {text: count_tokens(text) for text in {*texts}}
    require_room(list(counts.values()), context)
    return texts, sum(map(counts.__getitem__, texts))


def require_room(lengths: Sequence[int], context: int | None) -> None:
    if context is not None and max(lengths) > context:
        raise PromptError(
            f"{max(lengths):,} prompt tokens do not fit the context of {context:,}, and would be cut off. Shorten the "
            "prompt."
        )


def _words(tokens: int, count_tokens: Callable[[str], int]) -> str:
    """As many words as fit in `tokens`. In most vocabularies each word is one token."""
    words = list(islice(cycle(WORDS), tokens))
    while len(words) > 1 and (excess := count_tokens(" ".join(words)) - tokens) > 0:
        del words[-max(1, min(len(words) - 1, len(words) * excess // (tokens + excess))) :]
    return " ".join(words)
