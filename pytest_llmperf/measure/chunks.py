"""From the times at which chunks came to a time for each token."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from pytest_llmperf.backends.chat_chunks import Piece, before_the_answer
from pytest_llmperf.backends.protocol import Reply
from pytest_llmperf.measure.subject import Seen
from pytest_llmperf.records.formulas import most_pauses

# A burst takes under this share of the wait for it, and under this long for each chunk.
_BURST_SHARE, _BURST_WAIT_S = 0.05, 5e-4
# With the pauses of a busy machine, it takes under this share.
_PAUSED_SHARE = 0.25
# A first chunk that gains or loses this share of all tokens moves the decode speed by half of its usual tolerance.
_NOTABLE_SHARE = 0.025
# A word alone in its chunk is a token, and so is the start of a word after a space. Any other byte may be one.
_TOKEN = re.compile(rb"\A ?[A-Za-z]{1,12} ?\Z| [A-Za-z]{1,5}|.", re.DOTALL)
_FAR_MORE = 1.25
# No part of an answer is generated more than this many times as fast as another.
_FASTER = 2


def is_burst(times: Sequence[float], pauses: int | None = None) -> bool:
    """Whether the chunks were held back and came at once. Sending and parsing them still takes some milliseconds."""
    waits = sorted(later - earlier for earlier, later in pairwise(times))
    unpaused_s = sum(waits[: len(waits) - (most_pauses(len(times)) if pauses is None else pauses)])
    is_short = sum(waits) < _PAUSED_SHARE * times[0]
    return is_short and unpaused_s < min(_BURST_SHARE * times[0], _BURST_WAIT_S * len(times))


def token_times(times: Sequence[float], reply: Reply) -> tuple[list[float], Seen]:
    """Where the tokens in the chunks are unknown, each chunk counts as one. Without pieces the chunks are alike."""
    held = [(time, piece) for time, piece in zip(times, reply.pieces or [Piece()] * len(times), strict=True) if piece]
    times, pieces = [time for time, _ in held], [piece for _, piece in held]
    sizes, thoughts = [len(piece.text) for piece in pieces], before_the_answer(pieces)
    tokens, counts = reply.new_tokens, [1] * len(held)
    if tokens and (tokens != len(held) or reply.reasoning_tokens):
        most = [max(len(_TOKEN.findall(piece.text.encode(errors="replace"))), 1) for piece in pieces]
        tokens = _streamed(times, most, thoughts, tokens, reply.reasoning_tokens) if reply.pieces else tokens
        # Text says little of tokens, but a chunk that cannot hold a second needs no guess.
        weights = [size * (each > 1) for size, each in zip(sizes, most, strict=True)]
        counts = _shares(weights if sum(most) >= (tokens or 0) else sizes, tokens or len(held))
    # The rest finds the earliest edition of `COUNTING` that agrees with this one, so that older baselines can be
    # compared. Edition 2 saw reasoning only in its own field, and otherwise went by the count and the text alone.
    unseen = 0 if any(piece.is_reasoning for piece in pieces) else reply.reasoning_tokens
    second = _shares(sizes, max(reply.new_tokens - unseen, 1)) if reply.new_tokens else counts
    is_recounted = sum(second) != sum(counts) or abs(second[0] - counts[0]) > _NOTABLE_SHARE * sum(counts)
    # Edition 1 spread the tokens evenly, ignored chunks without text, and allowed no pause in a burst.
    evenly = max(sum(counts) // len(counts), 1)
    is_as_before = abs(counts[0] - evenly) <= _NOTABLE_SHARE * sum(counts) and pieces[0] != Piece(is_reasoning=True)
    came_at_once = is_burst(times)
    is_as_before &= came_at_once == is_burst(times, pauses=0)
    seen = Seen(
        reasoning=sum(counts[:thoughts]) if reply.pieces else None,
        chunks=len(held),
        characters=None if tokens or not reply.pieces else sum(sizes),
        counted_so_since=max(reply.counted_so_since, 3 if is_recounted else 1 if is_as_before else 2),
        in_chunks=not tokens,
    )
    times = times[:1] * len(times) if came_at_once else times
    return [time for time, count in zip(times, counts, strict=True) for _ in range(count)], seen


def _streamed(times: Sequence[float], most: Sequence[int], thoughts: int, tokens: int, reasoned: int) -> int | None:
    """How many of the tokens came in the chunks, each of which holds `most`. The first `thoughts` are reasoning.

    `None` if the chunks have no room for them, and the wait for the first had: a server may hide its reasoning, or
    send a summary of it, and count all of it.
    """
    answer = max(tokens - reasoned, 1)
    if reasoned and not thoughts:
        # It can be in the text with no tag, if the prompt opened it and it never ended.
        return tokens if tokens >= len(times) > (tokens + answer) / 2 else answer
    room = float(sum(most))
    if reasoned and 1 < thoughts < len(times) and times[-1] > times[thoughts]:
        in_time = _FASTER * answer * (times[thoughts] - times[0]) / (times[-1] - times[thoughts])
        room = min(room, max(in_time, thoughts) + answer)
    had_time = _FASTER * times[0] * room >= (tokens - room) * (times[-1] - times[0])
    return None if tokens > _FAR_MORE * room and had_time and not is_burst(times) else tokens


def _shares(sizes: Sequence[int], tokens: int) -> list[int]:
    """Each chunk has a token, and the rest go by the length of its text. With too few, both ends keep theirs."""
    if tokens < len(sizes):
        kept = {token * (len(sizes) - 1) // max(tokens - 1, 1) for token in range(tokens)}
        return [int(place in kept) for place in range(len(sizes))]
    total, rest = sum(sizes), tokens - len(sizes)
    beyond_one = [max(0, tokens * size - total) for size in sizes]
    sums = list(accumulate(beyond_one if any(beyond_one) else [1] * len(sizes), initial=0))
    return [1 + rest * later // sums[-1] - rest * earlier // sums[-1] for earlier, later in pairwise(sums)]
