"""Splitting tests among GPUs or the jobs of a matrix, so that few models load in more than one place."""

from collections.abc import Iterable, Sequence


def split_tests(groups: Iterable[Sequence[str]], parts: int) -> list[list[str]]:
    """A group holds the tests of one model, and is split only if it is more than an even share of all tests.

    The same groups give the same parts, in whatever order they and their tests come.
    """
    ordered = sorted(map(sorted, groups))
    share = max(1, -(-sum(map(len, ordered)) // parts))
    pieces = [group[start : start + share] for group in ordered for start in range(0, len(group), share)]
    split: list[list[str]] = [[] for _ in range(parts)]
    for piece in sorted(pieces, key=len, reverse=True):
        min(split, key=len).extend(piece)
    return split
