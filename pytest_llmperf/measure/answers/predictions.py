"""A model's or a server's predictions for a text of our own."""

import math
import zlib
from collections.abc import Iterable, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np

from pytest_llmperf.backends.protocol import Engine, Request, Server
from pytest_llmperf.measure.lengths import LengthsMet, varied_prompts
from pytest_llmperf.records.answers import COSTS_A_NAT, LIKELIEST, Answers, Step
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.our_text import OPENING, PASSAGES, SEQUEL, SYSTEM
from pytest_llmperf.records.privacy import digest
from pytest_llmperf.records.workload import Messages, Workload

STEPS = 32
# With a shorter prompt, a fault in a model's position encoding would hardly show.
_SHORTEST_PROMPT = 64
_CHARACTERS_A_WORD = 6
# A prompt that is cut keeps this many tokens in front: its opening token and the start of a chat template.
_KEPT_IN_FRONT = 8
_HIGHEST_COST = 99.0


def of_a_model(engine: Engine, workload: Workload, met: LengthsMet) -> Answers | None:
    """Our text is forced through the engine's decoding, after a prompt that is about as long as the workload's."""
    if not (force := getattr(engine, "force", None)):
        return None
    longest = max(_SHORTEST_PROMPT, *workload.prompt_tokens) if workload.prompt_tokens else math.inf
    room = int(min(longest, (engine.context or 2**31) - STEPS))
    try:
        prompt, (forced, word_ends) = list(engine.tokenize(_prompt_like(workload))), _sequel(engine)
    except InputError:  # It has no tokenizer.
        (prompt, forced), word_ends = varied_prompts([room, STEPS], engine.vocabulary_size), []
    if room <= _KEPT_IN_FRONT:
        return None
    del prompt[_KEPT_IN_FRONT : max(len(prompt) - room, 0) + _KEPT_IN_FRONT]
    met.note(1, len(prompt), STEPS)
    engine.reset()
    costs = [_costs(logits) for logits in force(Request([prompt], len(forced), workload.generate), forced)]
    engine.reset()
    of_forced = [each[token] for each, token in zip(costs, forced, strict=True)]
    return Answers(
        source="text" if word_ends else "ids",
        asked=digest([prompt, forced]),
        runs=(tuple(map(_likeliest, costs)),),
        word_costs=tuple(_rounded(sum(of_forced[start:end])) for start, end in pairwise([0, *word_ends])),
    )


def of_logits(all_logits: Iterable[Any]) -> Answers:
    return Answers(source="ids", runs=(tuple(_likeliest(_costs(each)) for each in all_logits),))


def of_a_server(server: Server) -> Answers:
    """Short greedy answers to several prompts, since each compares only until a token differs."""
    replies = [server.ask(each, STEPS // len(PASSAGES)) for each in PASSAGES]
    if all(steps for _, steps in replies):
        return Answers(source="server", runs=tuple(tuple(map(_of_words, steps)) for _, steps in replies))
    texts = [text for text, _ in replies]
    is_steady = texts == [server.ask(each, STEPS // len(PASSAGES))[0] for each in PASSAGES]
    return Answers(source="server", digest=digest(texts) if is_steady else None)


def _prompt_like(workload: Workload) -> str | Messages:
    """Our own text, about as long as the workload's prompt. For a chat it is a chat, so that the template is used."""
    texts = [each.get("content") for each in workload.messages or ()] or [workload.prompt]
    words = max(workload.prompt_tokens or [sum(len(each) for each in texts if each) // _CHARACTERS_A_WORD])
    text = " ".join(reversed(list(islice(cycle(reversed(OPENING)), max(words, _SHORTEST_PROMPT)))))
    if not workload.messages:
        return text
    system = [{"role": "system", "content": SYSTEM}] * (workload.messages[0].get("role") == "system")
    return [*system, {"role": "user", "content": text}]


def _sequel(engine: Engine) -> tuple[list[int], list[int]]:
    """The tokens of `SEQUEL` as they follow `OPENING`, and the number of tokens at which each word ends."""
    before, *growing = (list(engine.tokenize(" ".join([OPENING[-1], *SEQUEL[:count]]))) for count in range(STEPS + 1))
    ends, whole = [len(each) - len(before) for each in growing], growing[-1]
    # Some tokenizers close each text with a token.
    start = next((place for place, token in enumerate(before) if token != whole[place]), len(before))
    return whole[start : start + STEPS], [end for end in ends if end <= STEPS]


def _costs(logits: Any) -> Any:
    """Each token's negative log-probability, in nats. If a logit is NaN, every token gets the highest cost."""
    with np.errstate(all="ignore"):
        below = np.max(logits) - np.asarray(logits, np.float32)
        return np.fmin(below + np.log(np.exp(-below).sum()), _HIGHEST_COST)


def _likeliest(costs: Any) -> Step:
    tokens = np.argpartition(costs, min(LIKELIEST, len(costs) - 1))[:LIKELIEST].tolist()
    return _step((token, costs[token]) for token in sorted(tokens, key=costs.__getitem__))


def _of_words(likeliest: Sequence[tuple[str, float]]) -> Step:
    """A server names tokens by their text. Two bytes of its checksum tell them apart."""
    return _step((zlib.crc32(text.encode(errors="replace")) >> 16, -logprob) for text, logprob in likeliest)


def _step(costs: Iterable[tuple[int, float]]) -> Step:
    first = dict[int, int]()
    for token, cost in costs:
        first.setdefault(token, _rounded(cost))
    return tuple(number for pair in first.items() for number in pair)


def _rounded(cost: float) -> int:
    return round(COSTS_A_NAT * max(0.0, min(_HIGHEST_COST, float(cost))))
