"""From the times at which chunks came to a time for each token."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from pytest_llmperf.backends.chat_chunks import Piece, before_the_answer
from pytest_llmperf.measure.subject import Seen
from pytest_llmperf.records.formulas import most_pauses

# A burst takes under this share of the wait for it, and under this long for each chunk.
_BURST_SHARE, _BURST_WAIT_S = 0.05, 5e-4
# With the pauses of a busy machine, it takes under this share.
_PAUSED_SHARE = 0.25
# Of all tokens, so many more or fewer in the first chunk move the decode speed by half of its usual tolerance.
_NOTABLE_SHARE = 0.025


def is_burst(times: Sequence[float], pauses: int | None = None) -> bool:
    """Output that a server or a proxy held back still takes some milliseconds to cross the wire, and to be parsed."""
    waits = sorted(later - earlier for earlier, later in pairwise(times))
    unpaused_s = sum(waits[: len(waits) - (most_pauses(len(times)) if pauses is None else pauses)])
    is_short = sum(waits) < _PAUSED_SHARE * times[0]
    return is_short and unpaused_s < min(_BURST_SHARE * times[0], _BURST_WAIT_S * len(times))


def token_times(times: Sequence[float], pieces: Sequence[Piece | None], tokens: int | None) -> tuple[list[float], Seen]:
    """`tokens` is how many the chunks held together, if that is known. Without `pieces` they are alike."""
    held = [(time, piece) for time, piece in zip(times, pieces or [Piece()] * len(times), strict=True) if piece]
    times, sizes = [time for time, _ in held], [len(piece.text) for _, piece in held]
    counts = _shares(sizes, tokens or len(held))
    # The first edition spread the tokens evenly, took no chunk without text, and allowed a burst no pause.
    evenly = max(sum(counts) // len(counts), 1)
    is_as_before = abs(counts[0] - evenly) <= _NOTABLE_SHARE * sum(counts) and held[0][1] != Piece(is_reasoning=True)
    came_at_once = is_burst(times)
    is_as_before &= came_at_once == is_burst(times, pauses=0)
    seen = Seen(
        reasoning=sum(counts[: before_the_answer([piece for _, piece in held])]) if pieces else None,
        chunks=len(held),
        characters=None if tokens or not pieces else sum(sizes),
        counted_so_since=1 if is_as_before else 2,
    )
    times = times[:1] * len(times) if came_at_once else times
    return [time for time, count in zip(times, counts, strict=True) for _ in range(count)], seen


def _shares(sizes: Sequence[int], tokens: int) -> list[int]:
    """Each chunk has a token, and the rest go by the length of its text. With too few, both ends keep theirs."""
    if tokens < len(sizes):
        kept = {token * (len(sizes) - 1) // max(tokens - 1, 1) for token in range(tokens)}
        return [int(place in kept) for place in range(len(sizes))]
    total, rest = sum(sizes), tokens - len(sizes)
    beyond_one = [max(0, tokens * size - total) for size in sizes]
    sums = list(accumulate(beyond_one if any(beyond_one) else [1] * len(sizes), initial=0))
    return [1 + rest * later // sums[-1] - rest * earlier // sums[-1] for earlier, later in pairwise(sums)]
