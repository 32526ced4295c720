"""What this process has loaded of the user's project, and where its packages came from."""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_llmperf.machine import kernel_files, packages
from pytest_llmperf.machine.distribution import SITE_NAMES, Origin
from pytest_llmperf.records.limits import MAX_SOURCE_FILES
from pytest_llmperf.records.measurement import Source

_WHOLE_BYTES, _BLOCKS, _BLOCK_BYTES = 16 * 2**20, 64, 16 * 2**10
_NO_SOURCE = re.compile(rf"\..*|.*\.(pyc|dist-info|egg-info)|__pycache__|{'|'.join(SITE_NAMES)}")
_NO_PROJECT = {Path(each).resolve() for each in (Path(__file__).parents[1], sys.base_prefix, "/proc", "/sys")}
# The user `git` of an SSH address is no secret, and the address fails without it.
_PRIVATE = re.compile(r"(?<=://)(?!git@[^@/]*/)[^/]*@|[?#].*")
_read: set[str] = set()
_written: set[str] = set()


@cache
def watch() -> None:
    """Notes each file that Python opens from now on."""
    sys.addaudithook(_note)


def of(root: Path, without: Collection[Path] = ()) -> Source:
    """`root` is pytest's rootdir. `without` names folders that are no input of a test, such as that of baselines."""
    root = root.resolve()
    skipped = tuple(f"{_relative(folder.resolve(), root)}/" for folder in without)
    code = _names(_modules(), root)
    data = _names([*_read, *re.findall(r" (/.*)", kernel_files.read(kernel_files.PROC / "self/maps"))], root)
    written = _names(list(_written), root)
    names = (name for name in sorted(code) + sorted(data - code) if not (name in written or name.startswith(skipped)))
    digests = ((name, found) for name in names if (found := _first_digest(root / name)))
    origins = {name: _address(each.origin, root) for name, each in packages.distributions().items() if each.origin.url}
    return Source(dict(sorted(islice(digests, MAX_SOURCE_FILES))), dict(sorted(origins.items())))


def digest(path: Path) -> str | None:
    """The same for any line ends that git checks out. A large file counts by its size and evenly spread blocks."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                content = file.read().replace(b"\r\n", b"\n") if size <= _WHOLE_BYTES else b"%d" % size
                for block in range(_BLOCKS if size > _WHOLE_BYTES else 0):
                    file.seek((size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
                    content += file.read(_BLOCK_BYTES)
            return hashlib.sha256(content).hexdigest()[:12]
    return None


_first_digest = cache(digest)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this for every audited event, `id()` among them, and an error here would be the caller's."""
    if event == "open" or event == "os.rename":
        with suppress(TypeError, ValueError, OSError, IndexError):
            path = os.path.abspath(os.fsdecode(arguments[0 if event == "open" else 1]))  # noqa: PTH100
            if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                _written.add(path)
            elif SITE_NAMES[0] not in path:  # A module that has bytecode is loaded without its source being opened.
                _read.add(source_from_cache(path) if path.endswith(".pyc") else path)


def _modules() -> Iterator[str]:
    for module in list(sys.modules.values()):
        with suppress(AttributeError):  # Plain access would make a lazy module load.
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield file


def _names(paths: Iterable[str], root: Path) -> set[str]:
    """The first test spares the work on an engine's thousands of modules."""
    files = (_project_file(path, root) for path in paths if SITE_NAMES[0] not in path)
    return set(filter(None, files))


@cache
def _project_file(path: str, root: Path) -> str | None:
    folder, name = os.path.split(path)
    place = _project_folder(folder, root)
    return _relative(place / name, root) if place and name.isprintable() and not _NO_SOURCE.fullmatch(name) else None


@cache
def _project_folder(text: str, root: Path) -> Path | None:
    """A link within the project keeps its name, wherever it leads."""
    top, folder = _work_tree(root), Path(os.path.normpath(text))
    if folder.is_absolute() and not folder.is_relative_to(top):
        folder = Path(os.path.realpath(folder))
    for each in (folder, *folder.parents) if folder.is_relative_to(top) else ():
        if root.is_relative_to(each):
            return folder
        is_environment = any(os.path.exists(each / mark) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110
        if is_environment or each in _NO_PROJECT or _NO_SOURCE.fullmatch(each.name):
            break
    return None


@cache
def _work_tree(root: Path) -> Path:
    return next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)


def _relative(path: Path, root: Path) -> str:
    return os.path.relpath(path, root).replace(os.sep, "/")


def _address(origin: Origin, root: Path) -> str:
    """A path within the project starts with a dot, and any other keeps only its last name."""
    path = origin.path
    if path and path.is_relative_to(_work_tree(root)):
        return origin.pinned(re.sub(r"^(?!\.\.?(/|$))", "./", _relative(path, root)))
    return origin.pinned(path.name if path else _PRIVATE.sub("", origin.url))
