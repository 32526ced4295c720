"""How far along the work is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """It is told only while nothing is being timed."""

    text: str | None
    """`None` for work that is not worth a line of its own."""
    done: int
    left: int
    each_s: float | None
    """How long one of these takes, once that is known."""


Tell = Callable[[str | Progress], None]
