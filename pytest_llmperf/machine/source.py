"""What this process has loaded of the user's project, and where its packages came from."""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath

from pytest_llmperf.machine import kernel_files, owners, packages, watching
from pytest_llmperf.machine.distribution import SITE_NAMES, Origin
from pytest_llmperf.machine.process_trees import Loaded
from pytest_llmperf.records.limits import MAX_SOURCE_FILES
from pytest_llmperf.records.measurement import Source

_WHOLE_BYTES, _BLOCKS, _BLOCK_BYTES = 16 * 2**20, 64, 16 * 2**10
_NO_SOURCE = re.compile(rf"\..*|.*\.(pyc|dist-info|egg-info)|__pycache__|{'|'.join(SITE_NAMES)}")
_NO_PROJECT = {Path(each).resolve() for each in (Path(__file__).parents[1], sys.base_prefix, "/proc", "/sys")}
# The user `git` of an SSH address is no secret, and the address fails without it.
_PRIVATE = re.compile(r"(?<=://)(?!git@[^@/]*/)[^/]*@|[?#].*")
_WEIGHTS = (".safetensors", ".gguf")


def of(root: Path, without: Collection[Path] = (), server: Loaded | None = None) -> Source:
    """`root` is pytest's rootdir. `without` names folders that are no input of a test, such as that of baselines."""
    root = root.resolve()
    skipped = tuple(f"{_relative(folder.resolve(), root)}/" for folder in without)
    modules = dict(_modules())
    others = [*watching.read, *kernel_files.mapped_files()]
    if server:  # What a server's Python imports cannot be seen from here.
        others += [*server.files, *server.programs, *(_importable(root) if server.python else ())]
    code, data, written = (_names(paths, root) for paths in (modules.values(), others, list(watching.written)))
    names = (name for name in sorted(code) + sorted(data - code) if not (name in written or name.startswith(skipped)))
    files = {name: found for name in islice(names, MAX_SOURCE_FILES) if (found := _first_digest(root / name))}
    outside = dict(_model_files(others, root))
    for path in (each for each in (server.programs if server else ()) if not _project_file(each, root)):
        outside[f"server/{Path(path).name}"] = str(_first_digest(Path(path)))
    if server and server.python:
        outside["server/Python's packages"] = server.python
    for module, path in modules.items():
        if name := _installed_copy_of(path, root):
            files[name] = str(_first_digest(Path(path)))
        elif _is_unlisted(path, root) and len(outside) < MAX_SOURCE_FILES and (found := _first_digest(Path(path))):
            outside[module] = found
    origins = {name: _address(each.origin, root) for name, each in packages.distributions().items() if each.origin.url}
    files, origins, outside = (dict(sorted(each.items())) for each in (files, origins, outside))
    return Source(files, origins, outside, owners.of({*modules.values(), *others}))


def way_to(root: Path, folder: Path) -> str:
    """The same in every checkout, and no path of anyone's machine."""
    with suppress(ValueError):  # On another drive.
        root = Path(_relative(root.resolve(), folder.resolve()))
    return hashlib.sha256(os.fsencode(root.as_posix())).hexdigest()[:12]


def changes(old: Source, new: Source, test_id: str, root: Path | None = None) -> tuple[str, ...]:
    """The files that differ. Which are loaded depends on the other tests of a process, so few count for that alone."""
    now = {name: _first_digest(root / name) for name in old.files.keys() - new.files.keys()} if root else {}
    then, now = old.files | old.outside, now | new.files | new.outside
    conftests = {(folder / "conftest.py").as_posix() for folder in PurePosixPath(test_id.partition("::")[0]).parents}
    return tuple(name for name in sorted(now) if then.get(name) != now[name] and (name in then or name in conftests))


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


def python_files(root: Path) -> Iterator[str]:
    for folder, children, names in os.walk(root):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in children
        children[:] = sorted(name for name in children if not (is_environment or _NO_SOURCE.fullmatch(name)))
        yield from (str(Path(folder, name)) for name in names if name.endswith(".py"))


def _importable(root: Path) -> Iterator[str]:
    return (path for path in python_files(root) if not Path(path).name.startswith("test_"))


def _modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):  # Plain access would make a lazy module load.
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield name, file


def _model_files(paths: Iterable[str], root: Path) -> Iterator[tuple[str, str]]:
    """Outside the project. Weights count by their size, which is what their speed depends on."""
    for path in (Path(each) for each in paths if each.endswith(("config.json", *_WEIGHTS))):
        if path.is_file() and not (_project_file(str(path), root) or SITE_NAMES[0] in path.parts):
            beside = [each for suffix in _WEIGHTS for each in path.parent.glob(f"*{suffix}") if each.exists()]
            # The hub's cache has a folder for each revision.
            folder = next((part for part in path.parts if part.startswith("models--")), path.parent.name)
            yield from ((f"{folder}/{each.name}", str(each.stat().st_size)) for each in beside)
            if beside and path.suffix == ".json":
                yield f"{folder}/{path.name}", str(_first_digest(path))


def _is_unlisted(path: str, root: Path) -> bool:
    """Whether a module is neither the project's, nor Python's or ours, nor from an index."""
    if any(name in path for name in SITE_NAMES):
        return path in owners.not_from_an_index()
    return _is_elsewhere(os.path.split(path)[0], root) and not _project_file(path, root)


@cache
def _is_elsewhere(text: str, root: Path) -> bool:
    folder = Path(text)
    is_known = any(map(folder.is_relative_to, (*owners.sites(), _work_tree(root))))
    return folder.is_absolute() and not (is_known or any(map(folder.resolve().is_relative_to, _NO_PROJECT)))


def _installed_copy_of(path: str, root: Path) -> str | None:
    """The file of the project that `pip install .` made this one from."""
    installed = owners.not_from_an_index().get(path)
    if installed and (folder := installed.source_folder):
        sources = (each / Path(path).relative_to(installed.site) for each in (folder / "src", folder))
        return next((_project_file(str(each), root) for each in sources if each.is_file()), None)
    return None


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
