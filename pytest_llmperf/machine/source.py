"""Digests of files, and how two records of a measurement's inputs differ."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from pytest_llmperf.machine.inputs import places
from pytest_llmperf.records import privacy, scrubbing
from pytest_llmperf.records.measurement import Source

_WHOLE_BYTES, _BLOCKS, _BLOCK_BYTES = 16 * 2**20, 64, 16 * 2**10
_DOTENV = re.compile(r"\.env(rc|\..+)?|.+\.env")
_ASSIGNMENT = re.compile(rb"^[ \t]*(?:export +)?(\w+)[ \t]*=(.*)\n?", re.MULTILINE)


def way_to(root: Path, folder: Path) -> str:
    """A digest of the path from `folder` to `root`, which is the same in every checkout and reveals no local path."""
    with suppress(ValueError):  # On another drive.
        root = Path(places.relative(root.resolve(), folder.resolve()))
    return digest_of(os.fsencode(root.as_posix()))


def changes(old: Source, new: Source, test_id: str, root: Path | None = None) -> tuple[str, ...]:
    """The files whose content differs.

    Which files are loaded depends on the other tests of a process, so a file that only `new` has counts only if it is a
    conftest.py of this test.
    """
    now = {name: first_digest(root / name) for name in old.files.keys() - new.files.keys()} if root else {}
    then, now = old.files | old.outside, now | new.files | new.outside
    conftests = {(folder / "conftest.py").as_posix() for folder in PurePosixPath(test_id.partition("::")[0]).parents}
    return tuple(name for name in sorted(now) if then.get(name) != now[name] and (name in then or name in conftests))


def replaced(old: Source, new: Source) -> Iterator[str]:
    """The files outside the project that a different file of the same name has replaced, as when a link was changed."""
    added = [(Path(name).name, each) for name, each in new.outside.items() if name not in old.outside]
    for name in sorted(old.outside.keys() - new.outside.keys()):
        others = {each for other, each in added if other == Path(name).name}
        if others and old.outside[name] not in others:
            yield name


def changed_variables(old: Source | None, new: Source | None) -> list[str]:
    if not (old and new) or old.variables is None or new.variables is None:
        return []
    return sorted({name for name, _ in old.variables.items() ^ new.variables.items()})


def digest(path: Path) -> str | None:
    """The same for any line ends that git checks out. A large file counts by its size and evenly spread blocks.

    A .env file counts without its keys, and one that holds nothing else is as good as none.
    """
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                content = file.read().replace(b"\r\n", b"\n") if size <= _WHOLE_BYTES else b"%d" % size
                for block in range(_BLOCKS if size > _WHOLE_BYTES else 0):
                    file.seek((size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
                    content += file.read(_BLOCK_BYTES)
            if is_dotenv(path.name) and not (content := _without_keys(content)):
                return None
            return digest_of(content)
    return None


first_digest = cache(digest)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def python_files(root: Path) -> Iterator[str]:
    return (each for each in all_files(root) if each.endswith(".py"))


def all_files(root: Path) -> Iterator[str]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(e for e in children if not (e.startswith(".") or places.holds_no_input(f"{folder}/{e}")))
        yield from (str(Path(folder, name)) for name in names if not name.endswith(".pyc"))


def is_dotenv(name: str) -> bool:
    return bool(_DOTENV.fullmatch(Path(name).name))


@cache
def keep_keys_private(folder: Path) -> None:
    """Scrubs the keys in the project's .env files, from `folder` upwards. A test may read them and set no variable."""
    folders = (each for each in (folder, *folder.parents) if each.is_relative_to(places.work_tree(folder)))
    for file in (file for each in folders for file in each.glob("*.env*") if is_dotenv(file.name) and file.is_file()):
        with suppress(OSError):
            for name, value in (map(os.fsdecode, line) for line in _ASSIGNMENT.findall(file.read_bytes())):
                scrubbing.keep_private(scrubbing.secrets_in(name, value.partition(" #")[0].strip().strip("'\"")))


def _without_keys(content: bytes) -> bytes:
    kept = _ASSIGNMENT.sub(
        lambda line: b"" if privacy.may_be_secret(*map(os.fsdecode, line.groups())) else line[0], content
    )
    return re.sub(rb"(?m)^[ \t]*(#.*)?\n", b"", kept).strip()
