"""Text for a terminal: a line that stays one, and a heading with titled rows under it."""

from collections.abc import Iterable, Iterator

Rows = Iterator[tuple[str, str]]
"""Each is a title and a text."""


def printable(text: str) -> str:
    """A name from a test or a file cannot break the line or drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def block(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(map(printable, [heading, *(f"  {title:<10}{text}" for title, text in rows)]))
