"""`.llmperf/`: the last runs, for `llmperf accept`. The folder keeps itself out of git."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from pytest_llmperf.baseline import run_file
from pytest_llmperf.baseline.run_file import Run
from pytest_llmperf.baseline.text_files import write_atomically

FOLDER = ".llmperf"
_KEPT = 10


@dataclass(frozen=True)
class LastRuns:
    root: Path

    def add(self, run: Run) -> None:
        ignore = self.root / FOLDER / ".gitignore"
        if not ignore.exists():
            write_atomically(ignore, "*\n")
        now = datetime.now(timezone.utc)
        run_file.write(self.root / FOLDER / "runs" / f"{now:%Y%m%d-%H%M%S-%f}-{os.getpid()}.json", run)
        for path in self._newest_first()[_KEPT:]:
            path.unlink(missing_ok=True)

    def __iter__(self) -> Iterator[Run]:
        """The newest first."""
        return map(run_file.read, self._newest_first())

    def _newest_first(self) -> list[Path]:
        return sorted((self.root / FOLDER / "runs").glob("*.json"), reverse=True)
