"""An old side's limits, as its worker sees them. Any other worker has none."""

import os
from collections.abc import Iterable
from pathlib import Path

from pytest_llmperf.machine.inputs import owners, places
from pytest_llmperf.machine.startup import llmperf_audit as audit


class Limits:
    def __init__(self, root: Path) -> None:
        """`root` is pytest's rootdir."""
        top, listed = places.work_tree(root), audit.read_limits()
        self._top, self._is_confined, self._hidden = top, bool(listed), set(listed.get("hide", ()))
        self._borrowed = {top / name for name in listed.get("borrowed", ())}
        self._built = {top / name for name in listed.get("built", ())}
        self.todays_top = Path(*listed.get("root", [top]))
        """The top of the user's working tree, for which the old side's checkout stands in."""
        self.todays_root = self.todays_top / root.relative_to(top)

    def is_own_build(self, path: str) -> bool:
        """Whether `llmperf_build` made this file."""
        return Path(path) in self._built

    def is_todays(self, path: str) -> bool:
        """Whether a file comes from the working tree: borrowed, read there, or installed from there."""
        if not self._is_confined or self.is_own_build(path):
            return False
        installed = owners.not_from_an_index().get(path)
        place = (installed and installed.source_folder) or Path(path)
        is_borrowed = not self._borrowed.isdisjoint([place, *place.parents])
        real = place.resolve()  # The checkout lies in our cache, which may lie in the working tree.
        return is_borrowed or (real.is_relative_to(self.todays_top) and not real.is_relative_to(self._top))

    def broken_by(self, paths: Iterable[str]) -> list[str]:
        """The hidden modules that were loaded anyway. Cached bytecode can load one without its source being opened."""
        modules = (each for each in paths if self._hidden and each.endswith(".py") and not owners.is_in_a_site(each))
        return [audit.reading(each) for each in sorted(self._hidden.intersection(map(os.path.realpath, modules)))]
