"""`.llmperf/`: the last runs, for `llmperf accept`, and traces. The folder keeps itself out of git."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from pytest_llmperf.machine.text_files import write_atomically
from pytest_llmperf.records.measurement import Key
from pytest_llmperf.store import names, run_file
from pytest_llmperf.store.run_file import Run

FOLDER = ".llmperf"
_KEPT = 10


@dataclass(frozen=True)
class LastRuns:
    root: Path

    def save_trace(self, key: Key, text: str) -> str:
        """In place of the measurement's last one. Returns the path from the root."""
        self.ignore_itself()
        path = f"{FOLDER}/traces/{names.file_name(key)}"
        write_atomically(self.root / path, text)
        return path

    def add(self, run: Run) -> None:
        self.ignore_itself()
        now = datetime.now(timezone.utc)
        run_file.write(self.root / FOLDER / "runs" / f"{now:%Y%m%d-%H%M%S-%f}-{os.getpid()}.json", run)
        for path in self._newest_first()[_KEPT:]:
            path.unlink(missing_ok=True)

    def __iter__(self) -> Iterator[Run]:
        """The newest first."""
        return (run_file.read(path, "Delete it, and run `pytest --llmperf` again.") for path in self._newest_first())

    def ignore_itself(self) -> None:
        if not (ignore := self.root / FOLDER / ".gitignore").exists():
            write_atomically(ignore, "*\n")

    def _newest_first(self) -> list[Path]:
        return sorted((self.root / FOLDER / "runs").glob("*.json"), reverse=True)
