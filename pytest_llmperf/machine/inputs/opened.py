"""The files under some folders that any program opens, by Linux's inotify. So native code and its children show too."""

import ctypes
import os
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

_OPEN, _IS_FOLDER = 0x20, 0x40000000
_EVENT = struct.Struct("iIII")
# So that a data set cannot hold the worker up. The folders nearest the top come first.
_MOST_ENTRIES, _MOST_OF_A_FOLDER = 20_000, 2_000


class OpenedFiles:
    def __init__(self, tops: Iterable[str], is_left_out: Callable[[str], bool]) -> None:
        library = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._events = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if library else -1
        self._folders: dict[int, str] = {}
        for folder in _folders(tops, is_left_out) if library and self.works else ():
            assert library
            self._folders[library.inotify_add_watch(self._events, os.fsencode(folder), _OPEN)] = folder

    @property
    def works(self) -> bool:
        return self._events >= 0

    def take(self) -> set[str]:
        """The files that were opened since the last call."""
        found = set()
        with suppress(OSError):
            while events := os.read(self._events, 2**16):
                start = 0
                while start < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, start)
                    start += _EVENT.size + length
                    if length and not mask & _IS_FOLDER:
                        name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                        found.add(f"{self._folders[watch]}{os.sep}{name}")
        return found


def _folders(tops: Iterable[str], is_left_out: Callable[[str], bool]) -> Iterator[str]:
    waiting, seen = deque(tops), 0
    while waiting:
        yield (folder := waiting.popleft())
        if seen < _MOST_ENTRIES:
            with suppress(OSError), os.scandir(folder) as listing:
                entries = list(islice(listing, _MOST_OF_A_FOLDER))
                seen += len(entries)
                waiting += [e.path for e in entries if e.is_dir(follow_symlinks=False) and not is_left_out(e.path)]
