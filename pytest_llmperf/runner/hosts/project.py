"""The project as the controller has it, which every other host must have too."""

import os
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import checkouts
from pytest_llmperf.machine import source
from pytest_llmperf.records.errors import InputError


class OtherFilesError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Copy the project there again, or check out the same commit.")
        self.cause = cause


@dataclass(frozen=True)
class RemoteProject:
    top: Path
    start: Path
    """Where pytest was run."""
    digests: dict[str, str | None]
    """By path from `top`: the files that git tracks, other Python files, and pytest's own. Hosts read no baseline."""

    @classmethod
    def at(cls, start: Path, root: Path, ini_file: Path | None, baselines: Path) -> "RemoteProject":
        try:
            tree = checkouts.working_tree(root)
            top, files = tree.root, checkouts.sources(tree)
        except InputError:
            top, files = root.resolve(), list(map(Path, source.python_files(root.resolve())))
        files += [ini_file.resolve()] if ini_file else []
        baselines = baselines.resolve()
        kept = (each for each in files if not (each.suffix == ".json" and each.is_relative_to(baselines)))
        digests = {os.path.relpath(each, top): source.digest(each) for each in kept if each.is_relative_to(top)}
        return cls(top, start.resolve(), digests)
