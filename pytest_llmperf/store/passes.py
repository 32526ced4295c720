"""`.llmperf/passes/`: how each test last ended here, for `--llmperf-changed`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pytest_llmperf.machine.text_files import write_atomically
from pytest_llmperf.records.footprint import Footprint
from pytest_llmperf.records.samples import Record
from pytest_llmperf.store import last_runs, names


class LastEnd(Record, frozen=True):
    against: str
    """A digest of its baselines."""
    footprint: Footprint | None = None
    """Only of a pass."""
    tolerances: str = ""
    has_failed: bool = False


@dataclass(frozen=True)
class Passes:
    root: Path

    def find(self, test_id: str) -> LastEnd | None:
        """A file that cannot be read only costs a measurement."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._path(test_id).read_bytes(), type=LastEnd)
        return None

    def save(self, test_id: str, end: LastEnd) -> None:
        last_runs.LastRuns(self.root).ignore_itself()
        write_atomically(self._path(test_id), msgspec.json.encode(end).decode())

    def _path(self, test_id: str) -> Path:
        """Without the suffix of a baseline, so that no search for one finds it."""
        return self.root / last_runs.FOLDER / "passes" / names.stem_of_test(test_id)
