"""Dealing tests out to GPUs or to the jobs of a matrix, so that few models load in more than one place."""

from collections.abc import Iterable, Sequence


def deal(groups: Iterable[Sequence[str]], hands: int) -> list[list[str]]:
    """A group holds the tests of one model, and is split only if it is more than an even share of all tests.

    The same groups give the same hands, in whatever order they and their tests come.
    """
    ordered = sorted(map(sorted, groups))
    share = max(1, -(-sum(map(len, ordered)) // hands))
    pieces = [group[start : start + share] for group in ordered for start in range(0, len(group), share)]
    dealt: list[list[str]] = [[] for _ in range(hands)]
    for piece in sorted(pieces, key=len, reverse=True):
        min(dealt, key=len).extend(piece)
    return dealt
