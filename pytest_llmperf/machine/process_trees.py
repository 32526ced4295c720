"""A server's processes: who listens on a port, what they use, and what they have loaded."""

import hashlib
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

_T = TypeVar("_T")
_SAMPLE_S = 0.02
_PYTHON = re.compile(r"python[\d.]*")
# They differ from machine to machine, and do none of a server's work.
_STARTERS = re.compile(r"(ba|da|z)?sh|env|nice|taskset|numactl|timeout|tee|cat|sleep|uvx?")


class ServerFiles(NamedTuple):
    """By some processes, such as a server's."""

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
    """Empty if it is another user's, or in a container."""
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return of(each.pid)
    return []


def cpu_s(tree: Sequence[psutil.Process]) -> float:
    """With that of the children that they have waited for."""
    return _total(tree, lambda process: sum(process.cpu_times()[:4]))


def resident_bytes(tree: Sequence[psutil.Process]) -> int:
    return int(_total(tree, lambda process: process.memory_info().rss))


def private_bytes(tree: Sequence[psutil.Process]) -> int:
    """Without mapped files, which the kernel can drop and read again."""
    return int(_total(tree, lambda process: (held := process.memory_info()).rss - getattr(held, "shared", 0)))


def most_added(level: Callable[[], int], work: Callable[[], _T]) -> tuple[int, _T]:
    """The highest that a level rises while `work` runs, and what that returns."""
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
    """`words` are those of its command."""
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
    """Whether its own speed matters, and it is no Python, which is known by its release."""
    return not (_PYTHON.fullmatch(Path(program).name) or _STARTERS.fullmatch(Path(program).name))


def _packages_of(called: str) -> Iterator[str]:
    """Nothing for a process that has given itself another name."""
    if python := shutil.which(called):
        prefix = Path(python).absolute().parents[1]
        names = sorted(each.name for each in prefix.glob("lib*/python*/site-packages/*.dist-info"))
        is_ours = Path(python).absolute().parent == Path(sys.executable).parent
        yield "the test's own" if is_ours else hashlib.sha256(str(names).encode()).hexdigest()[:12]


def _total(tree: Sequence[psutil.Process], of_one: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in tree:
        with suppress(psutil.Error):
            total += of_one(process)
    return total
