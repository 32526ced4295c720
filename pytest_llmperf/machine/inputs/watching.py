"""Following a worker and all that it starts. Python code reports itself, and inotify shows the rest of the project."""

import atexit
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from pytest_llmperf.machine import caches
from pytest_llmperf.machine.distribution import Distribution
from pytest_llmperf.machine.inputs import owners, places
from pytest_llmperf.machine.inputs.functions import Functions
from pytest_llmperf.machine.inputs.limits import Limits
from pytest_llmperf.machine.inputs.opened import OpenedFiles
from pytest_llmperf.machine.startup import llmperf_audit as audit

# A file's times come from a clock that may lag by one tick.
_TICK_S = 0.01


class Watch:
    """One for a process, since an audit hook cannot be removed."""

    def __init__(self, root: Path, inherited: Mapping[str, str], *, whole_tree: bool) -> None:
        """`root` is pytest's rootdir. Without `whole_tree`, children and native code are not watched.

        That is for the user's own pytest, which runs other tests too.
        """
        self.root, self._started_s = root.resolve(), time.time() - _TICK_S
        self._folder, self._logged, self._pid = Path(tempfile.mkdtemp(prefix="llmperf-")), 0, os.getpid()
        atexit.register(self.close)
        self.limits = Limits(self.root)
        self.inherited = dict(inherited)
        """The variables, before libraries and fixtures set theirs."""
        self.were_listening = audit.listening()
        (self._folder / "listening").write_bytes(b"".join(audit.as_entry("at", each) for each in self.were_listening))
        (self._folder / "log").touch()
        self._opened = OpenedFiles(self._watched_folders(), places.holds_no_input) if whole_tree else None
        self._by_anyone: set[str] = set()
        self._which = cache(shutil.which)
        # An installed copy of the project's code has the same name.
        self._top_names = {each.stem for folder in (self.root, self.root / "src") for each in folder.glob("*")}
        places.in_project(str(self.root / "any"), self.root)  # Its first call imports.
        self.functions = Functions(self._is_of_the_project)
        self.read_by_children: set[str] = set()
        self.inputs: set[str] = set()
        """The paths of all files that a record of this process has held."""
        self.has_unrecorded_inputs = False
        """Whether an input was left out of the record, such as a file whose name or content may be private."""
        audit.start(str(self._folder), self.functions.follow)
        self._follow_children(whole_tree)

    @property
    def sees_native_code(self) -> bool:
        return bool(self._opened and self._opened.works)

    def close(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self._folder, ignore_errors=True)

    def mark(self) -> int:
        """Takes in the children's notes, and returns a position to pass as `since=`."""
        with suppress(OSError), (self._folder / "log").open("rb") as log:
            log.seek(self._logged)
            *entries, _unfinished = log.read().split(b"\0")
            self._logged += sum(map(len, entries)) + len(entries)
            notes = [(kind, text) for kind, _, text in (os.fsdecode(each).partition(":") for each in entries)]
            audit.notes += notes
            self.read_by_children.update(text for kind, text in notes if kind == "read")
        return len(audit.notes)

    def noted(self, *kinds: str, since: int = 0) -> list[str]:
        return list(dict.fromkeys(text for kind, text in audit.notes[since : self.mark()] if kind in kinds))

    def commands(self, *kinds: str, since: int = 0) -> Iterator[list[str]]:
        """For each command that ran, the files that its words name. Any may be a program, as after `env`."""
        for folder, *words in (each.split(audit.BETWEEN_WORDS) for each in self.noted(*kinds, since=since)):
            if len(words) == 1 or (words[1:2] == ["-c"] and words[0].endswith("sh")):
                with suppress(ValueError, IndexError):
                    words = [words[0], *shlex.split(words[0] if len(words) == 1 else words[2])]
            paths = [*filter(None, map(self._which, words)), *(word.rpartition("=")[2] for word in words)]
            yield [path for each in paths if os.path.isfile(path := os.path.normpath(os.path.join(folder, each)))]

    def read(self) -> set[str]:
        """Every file that was read or run. Some were written too."""
        self._by_anyone |= self._opened.take() if self._opened else set()
        prefixes = [each for each in (sys.pycache_prefix, os.environ.get("PYTHONPYCACHEPREFIX")) if each]
        paths = {
            *self.noted("read"),
            *self._by_anyone,
            *(path for each in self.commands("ran", "ran blind") for path in each),
        }
        return {places.source_of(path, next(filter(path.startswith, prefixes), None)) for path in paths}

    def is_written(self, path: str) -> bool:
        """Whether a file was written since the watch began. Such a file is the test's output, and not an input."""
        with suppress(OSError):
            status, now_s = Path(path).stat(), time.time()
            if self._started_s <= status.st_mtime <= now_s:
                return True
            # A copy may keep its original's date. The other date alone would not do, since chmod changes it too.
            return self._started_s <= status.st_ctime <= now_s and path in self.noted("wrote", "changed")
        return False

    def shared_files(self) -> tuple[str, ...]:
        """The files that were both read and written. Two workers that share one may read each other's data."""
        harmless = tuple(f"{each}{os.sep}" for each in (*caches.by_content(), "/dev", "/proc", "/sys"))
        only_written = set(self.noted("wrote")) - set(self.noted("read"))  # Such as a log.
        read = (each for each in self.read() - only_written if not owners.is_in_a_site(each) and self.is_written(each))
        real = (os.path.realpath(each) for each in read if os.path.isfile(each))
        return tuple(sorted(each for each in real if not each.startswith(harmless)))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """While the worker waits, it is its parent or a sibling that opens files."""
        self._by_anyone |= self._opened.take() if self._opened else set()
        try:
            yield
        finally:
            self.ignore_opened()

    def ignore_opened(self) -> None:
        """Drops what inotify has seen since it was last asked."""
        if self._opened:
            self._opened.take()

    @contextmanager
    def timing(self) -> Iterator[None]:
        """A Python that starts on the clock goes unfollowed: the first call has shown what it uses.

        But an old side that has met its limits must meet them again.
        """
        is_paused = self._opened is not None and not self.noted("refused")
        if is_paused:
            self._follow_children(False)
        try:
            yield
        finally:
            if is_paused:
                self._follow_children(True)

    def _is_of_the_project(self, path: str) -> bool:
        if owners.is_in_a_site(path):
            return path.partition("-packages/")[2].partition("/")[0].removesuffix(".py") in self._top_names
        return os.path.isabs(path) and bool(places.in_project(path, self.root))

    def _follow_children(self, on: bool) -> None:
        """The file `paused` also reaches children that a test starts with an earlier copy of the variables."""
        paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != audit.FOLDER]
        path = os.pathsep.join([audit.FOLDER] * on + (paths if any(paths) else []))
        for name, value in {"PYTHONPATH": path, audit.WATCH: str(self._folder) * on}.items():
            if value:
                os.environ[name] = value
            else:
                os.environ.pop(name, None)
        with suppress(OSError):
            (self._folder / "paused").unlink() if on else (self._folder / "paused").touch()

    def _watched_folders(self) -> list[str]:
        """The project, and each editable install outside it."""
        addresses = (file for folder in sys.path for file in Path(folder).glob("*.dist-info/direct_url.json"))
        own = (each.source_folder for each in (Distribution(file.parent) for file in addresses) if each.is_project)
        others = (each for each in own if each and not each.is_relative_to(self.limits.todays_top))
        return [str(places.work_tree(self.root)), *(str(each) for each in others if each != places.OURS.parent)]
