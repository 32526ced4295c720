"""An audit hook that notes the files, programs and services that a process uses, and holds an old side to its limits.

Python calls it for every audited event, `id()` among them, so it must be quick. It imports nothing that Python has not.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

WATCH = "_LLMPERF_WATCH"
"""Names the folder in which a worker's children leave their notes."""
LIMITS = "_LLMPERF_LIMITS"
"""Names the file of an old side's limits."""
FOLDER = os.path.dirname(os.path.abspath(__file__))
BETWEEN_WORDS = "\x1f"

notes: list[tuple[str, str]] = []
"""A kind and its text, in order. Only the worker keeps them in memory."""
harmless_ports: set[str] = set()
"""The ports that our own client uses, which do not count as a service of the user's."""

_HUBS = ("huggingface_hub", "modelscope", "tiktoken", f"torch{os.sep}hub.py")
# In the paths of sockets that hold no data of the user's: the driver, the lookup of names, logging and the desktop.
_OF_THE_SYSTEM = ("nvidia", "nscd", "/sss/", "winbind", "systemd", "/dev/log", "dbus", "/bus", "X11")
_STREAM = 1
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# Flags of Python, and of `env`.
_IGNORING_THE_PATH = ("-I", "-E", "-S", "-i")
# For each event, the index of each path among its arguments, with the index of that path's `dir_fd`.
_ON_NAMES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
    "shutil.rmtree": [(0, 1)],
}
_ON_TARGETS = {"os.truncate": [(0, 2)], "os.chmod": [(0, 2)], "os.chown": [(0, 3)], "os.utime": [(0, 3)]}
_STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_LISTINGS, _ON_CODE = ("os.listdir", "os.scandir"), ("exec", "code.__new__", "os.fork")
_ON_FILES = ("open", "import", "sqlite3.connect", *_LISTINGS, *_ON_NAMES, *_ON_TARGETS)
_EVENTS = frozenset(("socket.connect", *_ON_FILES, *_STARTS, *_ON_CODE))
_LOADERS = ("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "_pytest", "pytest_llmperf")


class RefusedError(PermissionError):
    pass


def _read_list(path: str) -> dict[str, list[str]]:
    """Reads a file of `KIND:TEXT` entries that each end in a null byte. Returns the texts by kind."""
    found: dict[str, list[str]] = {}
    with open(path, "rb") as file:
        for entry in os.fsdecode(file.read()).split("\0")[:-1]:
            kind, _, text = entry.partition(":")
            found.setdefault(kind, []).append(text)
    return found


def read_limits() -> dict[str, list[str]]:
    return _read_list(os.environ[LIMITS]) if LIMITS in os.environ else {}


def as_entry(kind: str, text: str) -> bytes:
    return os.fsencode(f"{kind}:{text}\0")


def listening() -> list[str]:
    """The ports and the paths on which any program here takes connections. Where that is unknown, `*`."""
    if not os.path.exists("/proc/net/tcp"):
        return ["*"]
    found = []
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6", "/proc/net/unix")):
        with open(table, errors="replace") as file:
            rows = [line.rstrip("\n").split(None, 7) for line in file][1:]
        found += [str(int(row[1].rpartition(":")[2], 16)) for row in rows if row[3] == "0A"]
        found += [row[7] for row in rows if row[3] == "00010000" and row[7:]]
    return found


def service_at(address: Any, were_listening: list[str]) -> str | None:
    """The port or path of an outside service, or `None`. A server that the worker started was not yet listening."""
    if isinstance(address, tuple):
        host, place = str(address[0]).replace("::ffff:", ""), str(address[1])
        is_here = host.startswith("127.") or host in ("localhost", "::1", "::", "0.0.0.0", "")
    else:
        place, is_here = os.fsdecode(address).replace("\0", "@"), True
        if any(word in place for word in _OF_THE_SYSTEM):
            return None
    is_foreign = not is_here or place in were_listening or were_listening == ["*"]
    return place if place and is_foreign and place not in harmless_ports else None


def reading(path: str) -> str:
    return (
        f"read {os.path.realpath(path)}, which has changed. Find that file by a relative path, or through a variable."
    )


def _writing(path: str) -> str:
    return f"write to {os.path.realpath(path)}. Write within the project, or to pytest's tmp_path."


def start(watch: str, on_code: Callable[[CodeType], None] | None = None) -> None:
    """Only the worker has `on_code`, which gets each module before it runs."""
    listener = _Listener(watch, on_code)

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            try:
                listener.hear(event, arguments)
            except RefusedError:
                raise
            except (TypeError, ValueError, OSError, IndexError):  # The call itself will say what is wrong.
                pass

    sys.addaudithook(hear)


class _Listener:
    def __init__(self, watch: str, on_code: Callable[[CodeType], None] | None) -> None:
        self._log, self._worker, self._on_code = os.path.join(watch, "log"), on_code and os.getpid(), on_code
        self._listening = _read_list(os.path.join(watch, "listening")).get("at", [])
        limits = read_limits()
        self._writable = tuple(os.path.join(each, "") for each in (*limits.get("write", ()), *limits.get("device", ())))
        self._hidden, self._is_offline = set(limits.get("hide", ())), "offline" in limits
        self._has_landlock = "landlock" in limits
        self._seen = {("wrote", self._log)}
        self._opened: set[tuple[str, object, str]] = set()

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._open(arguments[0], "wrote" if arguments[2] & _WRITING else "read")
        elif event in _LISTINGS:
            self._note_unless_loading("listed", arguments[0] or ".", depth=3)
        elif event in _ON_CODE:
            self._use_code(event, arguments)
        elif event == "import":  # Only an extension module comes with its file.
            self._use("read", _absolute(arguments[1]))
        elif event == "socket.connect":
            self._connect(*arguments)
        elif event == "sqlite3.connect":
            self._open_database(os.fsdecode(arguments[0]))
        elif event in _STARTS:
            self._start(event, arguments)
        else:
            for place, start in _ON_NAMES.get(event) or _ON_TARGETS[event]:
                path = _absolute(arguments[place], *arguments[start : start + 1])
                if event != "os.mkdir" or not os.path.lexists(path):
                    self._use("changed" if event in _ON_NAMES else "touched", path)

    def _open(self, path: Any, kind: str) -> None:
        opened = kind, path, "" if os.path.isabs(path) else os.getcwd()
        if opened not in self._opened:  # Each trial opens the same files again.
            self._use(kind, _absolute(path))
            self._opened.add(opened)
        if str(path).endswith(".py"):
            self._note_unless_loading("source", path, depth=4)

    def _note_unless_loading(self, kind: str, path: Any, depth: int) -> None:
        """Skips what the import system or pytest lists and reads. The caller of the event is `depth` frames up."""
        if (kind, path := _absolute(path)) in self._seen:
            return
        frame: FrameType | None = sys._getframe(depth)
        while frame and not (module := str(frame.f_globals.get("__name__"))).startswith(_LOADERS):
            if module == "linecache" or module.partition(".")[0] not in sys.stdlib_module_names:
                self._note_once(kind, path)
                break
            frame = frame.f_back

    def _use_code(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Notes forks and copies of a function's code, since the functions that run in them cannot be seen."""
        if event == "os.fork":
            self._note_once("forked", "")
        elif event == "code.__new__":
            self._note_once("source", arguments[1])
        elif self._on_code and hasattr(arguments[0], "co_consts"):
            self._on_code(arguments[0])

    def _use(self, kind: str, path: str) -> None:
        if (kind, path) in self._seen:
            return
        if kind == "read":
            if self._hidden and "-packages" not in path and os.path.realpath(path) in self._hidden:
                self._refuse(reading(path))
        elif not self._may_write(path, follows=kind != "changed"):
            self._refuse(_writing(path), matters="__pycache__" not in path)
        self._note_once(kind, path)

    def _may_write(self, path: str, *, follows: bool = True) -> bool:
        if not self._writable or path.startswith(("/dev/std", "/dev/fd/")):
            return True
        folder, name = (path, "") if follows else os.path.split(path)
        return os.path.join(os.path.realpath(folder), name, "").startswith(self._writable)

    def _open_database(self, name: str) -> None:
        """SQLite opens a file for reading alone if Landlock refuses more, and then fails without naming it."""
        path, _, options = name[5:].partition("?") if name.startswith("file:") else (name, "", "")
        if path not in ("", ":memory:") and "mode=memory" not in options:
            path = _absolute(path)
            self._use("read", path)
            if not ("mode=ro" in options or "immutable=1" in options or self._may_write(path)):
                if not self._has_landlock:
                    self._refuse(_writing(path))
                self._note("read only", _writing(path))

    def _connect(self, socket: Any, address: Any) -> None:
        if socket.type != _STREAM or not (place := service_at(address, self._listening)):
            return
        frame: FrameType | None = sys._getframe()
        while frame and not any(hub in frame.f_code.co_filename for hub in _HUBS):
            frame = frame.f_back
        if self._is_offline and not frame:
            self._refuse(
                f"connect to {'port ' * place.isdecimal()}{place} unasked. Allow that with --llmperf-against=baseline."
            )
        self._note("hub" if frame else "connected", place)

    def _start(self, event: str, arguments: tuple[Any, ...]) -> None:
        given = arguments[0] if event == "os.system" else arguments[1]
        words = [os.fsdecode(each) for each in (given if isinstance(given, (list, tuple)) else [given])]
        folder = arguments[2] if event == "subprocess.Popen" else None
        variables = (None if event == "os.system" else arguments[-1]) or os.environ
        is_followed = WATCH in variables and FOLDER in variables.get("PYTHONPATH", "") and arguments[-1] != {}
        parts = " ".join(words).split()
        is_reset = any(each in _IGNORING_THE_PATH or each.startswith("PYTHONPATH=") for each in parts)
        is_blind = WATCH in os.environ and (is_reset or not is_followed)
        self._note("ran blind" if is_blind else "ran", BETWEEN_WORDS.join([_absolute(folder or "."), *words]))

    def _refuse(self, what: str, *, matters: bool = True) -> None:
        if matters:
            self._note("refused", what)
        raise RefusedError(13, f"The old side may not {what}")

    def _note_once(self, kind: str, text: str) -> None:
        if (kind, text) not in self._seen:
            self._seen.add((kind, text))
            self._note(kind, text)

    def _note(self, kind: str, text: str) -> None:
        if os.getpid() == self._worker:
            notes.append((kind, text))
            return
        try:  # Opened each time, since a daemon closes the descriptors that it does not know.
            log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
        except OSError:
            return
        os.write(log, as_entry(kind, text))
        os.close(log)


def _absolute(path: Any, start: int | None = None) -> str:
    folder = os.readlink(f"/proc/self/fd/{start}") if start is not None and start >= 0 else ""
    return os.path.abspath(os.path.join(folder, os.fsdecode(path)))
