"""How far along the work is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

# Tests say something about the next one only if their times are within this factor of each other.
_ALIKE = 2


@dataclass(frozen=True)
class Progress:
    """The parent reports it only while nothing is being timed."""

    text: str | None
    """`None` for work that is not worth a line of its own."""
    done: int
    left: int
    each_s: float | None
    """The seconds for each of those that are left. `None` where that cannot be foreseen."""


Tell = Callable[[str | Progress], None]


class Forecast:
    """How long the remaining workers will take. No time is better than a wrong one."""

    def __init__(self) -> None:
        self._worker_s: dict[str, float] = {}

    def add(self, test_id: str, seconds: float, workers: int) -> None:
        if workers:
            self._worker_s[test_id] = seconds / workers

    def left_s(self, workers_left: Mapping[str, int | None]) -> float | None:
        """By test. `None` stands for a test that takes more workers until its verdict is clear."""
        # The first test also paid for starting the workers.
        others = list(self._worker_s.values())[1:]
        usual_s = fmean(others) if others[1:] and max(others) <= _ALIKE * min(others) else None
        total_s = 0.0
        for test_id, workers in workers_left.items():
            each_s = self._worker_s.get(test_id, usual_s)
            if workers is None or each_s is None:
                return None
            total_s += workers * each_s
        return total_s
