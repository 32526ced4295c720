"""A lock for each device, so that the jobs of one host measure in turn. The system frees that of a killed job."""

import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from pytest_llmperf.machine import nvml
from pytest_llmperf.machine.cores import affinity
from pytest_llmperf.machine.source import digest_of
from pytest_llmperf.records.errors import InputError

FOLDER_VARIABLE = "LLMPERF_LOCK_DIR"
# Not TMPDIR, which runners and login managers set for each job or user.
_FOLDER = Path(os.environ.get("PROGRAMDATA", "/tmp"), "llmperf-locks")
_LOOK_AGAIN_S = 2.0
_LONGEST_NOTE = 500


@contextmanager
def held(say: Callable[[str], None]) -> Iterator[None]:
    """Waits until no other job measures on this job's devices, and keeps them. `say` is told whom it waits for."""
    folder = _folder()
    with ExitStack() as locks:
        try:
            # Every job goes in the same order, so no two can each hold what the other waits for.
            for name, device in [] if _held_by_an_ancestor(folder) else sorted(_devices().items()):
                _make_shared(folder)
                locks.enter_context(_hold(folder / f"{name}.lock", device, say))
        except OSError as error:
            raise InputError(
                f"The locks in {folder} cannot be used ({error.strerror}). Set {FOLDER_VARIABLE} to a folder that "
                "every job on this host can write."
            ) from None
        yield


def _folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or _FOLDER).expanduser().resolve()


def _devices() -> dict[str, str]:
    """The name that messages give each device, by the name of its lock."""
    if gpus := nvml.visible_gpus():
        return {gpu.uuid.replace("/", "-"): f"GPU {index} ({gpu.name})" for index, gpu in enumerate(gpus)}
    # A suite whose tests start pytest may run them side by side, and would gain nothing if they queued.
    if "PYTEST_CURRENT_TEST" in os.environ:
        return {}
    # Jobs that are pinned to different cores need not wait for each other.
    return {f"cpu-{digest_of(str(sorted(affinity())).encode())}": "the CPU"}


def _held_by_an_ancestor(folder: Path) -> bool:
    """A job that a measured test has started takes no lock, since it would deadlock with the job that runs the test."""
    with suppress(psutil.Error):
        own = psutil.Process()
        paths = (path for process in (own, *own.parents()) for path in _open_files(process))
        return any(path.parent == folder and path.suffix == ".lock" for path in paths)
    return False


def _open_files(process: psutil.Process) -> list[Path]:
    with suppress(psutil.Error, OSError):
        # psutil also parses /proc's fdinfo, which a sandbox may not fill in.
        if (descriptors := Path(f"/proc/{process.pid}/fd")).is_dir():
            return [each.resolve() for each in descriptors.iterdir()]
        return [Path(file.path) for file in process.open_files()]
    return []


def _make_shared(folder: Path) -> None:
    """Without the sticky bit, so that any user can replace the note of a job that was killed."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)


@contextmanager
def _hold(path: Path, device: str, say: Callable[[str], None]) -> Iterator[None]:
    lock, note = FileLock(path, mode=0o666), path.with_suffix(".holder")
    start, named = time.monotonic(), None
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_LOOK_AGAIN_S if named else 0.1)
        except Timeout:
            if (holder := _read(note)) != named:
                say(f"waiting for {device}, which {holder} is measuring on")
                named = holder
    try:
        if named:
            say(f"got {device} after {time.monotonic() - start:.0f} s")
        _sign(note)
        yield
    finally:
        with suppress(OSError):
            note.unlink()
        lock.release()


def _sign(note: Path) -> None:
    """Writes who holds the lock, without the command line, which may hold a secret. The lock works without a note."""
    with suppress(OSError, psutil.Error):
        note.unlink(missing_ok=True)
        with note.open("x", encoding="utf-8", errors="replace") as file:
            file.write(f"process {os.getpid()} of {psutil.Process().username()}@{platform.node()} in {Path.cwd()}")
        note.chmod(0o644)


def _read(note: Path) -> str:
    with suppress(OSError), note.open(encoding="utf-8", errors="replace") as file:
        if holder := file.read(_LONGEST_NOTE):
            return holder
    return "another job"
