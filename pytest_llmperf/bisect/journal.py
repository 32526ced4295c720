"""Every comparison of a search, kept until it ends. An interrupted search takes the same steps again, from here."""

import hashlib
import json
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_llmperf.machine.identity import identify
from pytest_llmperf.runner.comparison import Comparison

_KEPT_S = 7 * 24 * 3600
_SOURCES = (".py", ".toml", ".ini", ".cfg")


class Journal:
    def __init__(self, folder: Path, question: Sequence[object], sources: Sequence[Path]) -> None:
        """It belongs to one `question` on one machine, while the code under `sources` stays as it is."""
        identity = [question, sys.executable, str(Path.cwd()), identify(None), sorted(_stamps(sources))]
        self._path = folder / f"{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}.jsonl"
        self._earlier: defaultdict[str, deque[Comparison]] = defaultdict(deque)
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _KEPT_S:
                    path.unlink()
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, msgspec.ValidationError):  # Cut off by the interrupt.
                key, comparison = msgspec.convert(json.loads(line), tuple[str, Comparison])
                self._earlier[key].append(comparison)

    def __len__(self) -> int:
        """The comparisons that are still to be replayed."""
        return sum(map(len, self._earlier.values()))

    def comparison(self, key: str, run: Callable[[], Comparison]) -> Comparison:
        if self._earlier[key]:
            return self._earlier[key].popleft()
        self._write(key, comparison := run())
        return comparison

    def knows(self, key: str) -> bool:
        return bool(self._earlier[key])

    def add(self, key: str, comparison: Comparison) -> None:
        """Stores a comparison that was run before the search asks for it."""
        if self._write(key, comparison):
            self._earlier[key].append(comparison)

    def _write(self, key: str, comparison: Comparison) -> bool:
        """A failure is left out and so tried again, since the user may have mended it."""
        if has_times := any(outcome.measurement.processes for outcome in comparison.outcomes):
            with suppress(OSError), self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps(msgspec.to_builtins([key, comparison]))}")
        return has_times

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


def _stamps(sources: Sequence[Path]) -> Iterator[tuple[str, int, int]]:
    for source in set(sources):
        for folder, children, files in os.walk(source):
            is_environment = "pyvenv.cfg" in files or "conda-meta" in children
            children[:] = [name for name in children if not (is_environment or name.startswith("."))]
            for path in (Path(folder, name) for name in files if name.endswith(_SOURCES)):
                with suppress(OSError):
                    yield str(path), path.stat().st_mtime_ns, path.stat().st_size
