"""A server's processes: who listens on a port, what they use, and what they have loaded."""

import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from pytest_llmperf.machine import kernel_files
from pytest_llmperf.machine.source import digest_of

_T = TypeVar("_T")
_SAMPLE_S = 0.02
_PYTHON = re.compile(r"python[\d.]*")
# Programs that only start others. They differ from machine to machine, and do none of a server's work.
_STARTERS = re.compile(r"(ba|da|z)?sh|env|nice|taskset|numactl|timeout|tee|cat|sleep|uvx?")


class ServerFiles(NamedTuple):
    """What some processes, such as a server's, have loaded."""

    files: Sequence[str] = ()
    programs: Sequence[str] = ()
    python: str | None = None
    """Which packages its Python has, if it runs one."""


def of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def ports(tree: Sequence[psutil.Process]) -> set[int]:
    found = set()
    for process in tree:
        with suppress(psutil.Error, OSError):
            found |= {each.laddr.port for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return found


def on_port(port: int) -> list[psutil.Process]:
    """The process that listens on a port, and its children. Empty if it is another user's, or in a container."""
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return of(each.pid)
    return []


def cpu_s(tree: Sequence[psutil.Process]) -> float:
    """The CPU time of these processes, and of the children that they have waited for."""
    return _total(tree, lambda process: sum(process.cpu_times()[:4]))


def resident_bytes(tree: Sequence[psutil.Process]) -> int:
    return int(_total(tree, lambda process: process.memory_info().rss))


def private_bytes(tree: Sequence[psutil.Process]) -> int:
    """Resident memory without mapped files, which the kernel can drop and read again."""
    return int(_total(tree, lambda process: (held := process.memory_info()).rss - getattr(held, "shared", 0)))


def most_added(level: Callable[[], int], work: Callable[[], _T]) -> tuple[int, _T]:
    """How far `level()` rises at most while `work` runs, and the result of `work`."""
    levels, done = [level()], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            levels.append(level())

    threading.Thread(target=sample, daemon=True).start()
    try:
        result = work()
    finally:
        done.set()
    return max(*levels, level()) - levels[0], result


def loaded(tree: Sequence[psutil.Process], words: Sequence[str]) -> ServerFiles:
    """What these processes have loaded. `words` is the command line that started them."""
    files = [os.path.abspath(word) for word in words if os.path.isfile(word)]  # noqa: PTH100, PTH113 - they take any text
    programs, pythons = set(), set()
    for process in tree:
        with suppress(psutil.Error, OSError, IndexError):
            files += kernel_files.mapped_files(process.pid)
            program, (called, *arguments) = Path(process.exe()), process.cmdline()
            if _PYTHON.fullmatch(program.name):
                pythons |= {*_packages_of(called)}
            elif _STARTERS.fullmatch(program.name):
                programs |= {os.path.join(process.cwd(), each) for each in arguments[:1]}  # noqa: PTH118
            else:
                programs.add(str(program))
    return ServerFiles(files, sorted(filter(os.path.isfile, programs)), " ".join(sorted(pythons)) or None)


def does_work(program: str) -> bool:
    """Whether a program's own speed matters. A shell's does not, and Python is recorded by its version instead."""
    return not (_PYTHON.fullmatch(Path(program).name) or _STARTERS.fullmatch(Path(program).name))


def _packages_of(called: str) -> Iterator[str]:
    """A label for the packages of the Python that was `called`. Nothing for a process that has renamed itself."""
    if python := shutil.which(called):
        prefix = Path(python).absolute().parents[1]
        names = sorted(each.name for each in prefix.glob("lib*/python*/site-packages/*.dist-info"))
        is_ours = Path(python).absolute().parent == Path(sys.executable).parent
        yield "the test's own" if is_ours else digest_of(str(names).encode())


def _total(tree: Sequence[psutil.Process], of_one: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in tree:
        with suppress(psutil.Error):
            total += of_one(process)
    return total
