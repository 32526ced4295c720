"""Writing the files of a commit into a folder, with its submodules and LFS files. Repositories are only read."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import git
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.units import some

MAX_COPIED_BYTES = 64 * 2**20
"""A larger file is linked. Through a link, the old side might write to the user's file."""
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size (\d+)\s*")
_MAX_POINTER_BYTES = 1024


@dataclass(frozen=True)
class _Pointer:
    """What a commit holds in the place of a file in LFS."""

    sha256: str
    size_bytes: int

    def within(self, store: Path) -> Path:
        return store / "objects" / self.sha256[:2] / self.sha256[2:4] / self.sha256


@dataclass(frozen=True)
class _Repository:
    git_dir: Path
    tree: Path

    @classmethod
    def at(cls, tree: Path) -> "_Repository":
        return cls(Path(git.run("rev-parse", "--absolute-git-dir", directory=tree).strip()), tree)

    def run(self, *arguments: str, index: Path | None = None) -> str:
        places = f"--git-dir={self.git_dir}", f"--work-tree={self.tree}"
        variables = {"GIT_INDEX_FILE": str(index or self.git_dir / "index")}
        return git.run(*places, *git.WITHOUT_LFS, *arguments, directory=self.tree, variables=variables)

    def has(self, commit: str) -> bool:
        with suppress(InputError):
            return bool(self.run("rev-parse", "--verify", f"{commit}^{{commit}}"))
        return False

    def shared(self, name: str) -> Path:
        """A file that all of its working trees have in common."""
        return self.tree / self.run("rev-parse", "--git-common-dir").strip() / name


def write(
    root: Path, commit: str, folder: Path, scratch: Path, progress: Callable[[str], None], used: Collection[Path] | None
) -> tuple[str, ...]:
    """Returns the files that stayed mere pointers to LFS, though the working tree has something else in their place.

    Of those that are nowhere on this machine, the `used` ones are fetched. They are named by their place under `root`.
    With `None`, any may be used but those that are mere pointers in the working tree too.
    """
    writer = _Writer(root, folder, scratch, progress, None if used is None else set(map(os.path.normpath, used)))
    return tuple(writer.write(_Repository.at(root), commit, ""))


@dataclass(frozen=True)
class _Writer:
    root: Path
    folder: Path
    scratch: Path
    progress: Callable[[str], None]
    used: Collection[str] | None

    def write(self, repository: _Repository, commit: str, prefix: str) -> Iterator[str]:
        """`prefix` leads from the top of the project to this repository's."""
        index = self._new_folder() / "index"
        # Through an index of our own: `git worktree` writes to the repository, and `git archive` can leave tests out.
        for arguments in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={self.folder / prefix}/")):
            repository.run("-c", "core.splitIndex=false", *arguments, index=index)
        listing = repository.run("ls-files", "-z", "--stage", index=index)
        files = (prefix + entry.partition("\t")[2] for entry in git.names(listing) if entry.startswith("100"))
        if pointers := {name: found for name in files if (found := _pointer(self.folder / name))}:
            yield from self._fill(repository, commit, prefix, pointers)
        for path, recorded in git.submodules(listing).items():
            if not (places := list(self._places_of(repository, commit, path))):
                continue
            if not (submodule := next((each for each in places if each.has(recorded)), None)):
                raise InputError(
                    f"The submodule {prefix}{path} lacks its earlier commit {recorded:.7}. "
                    f"Run `git --git-dir={os.path.relpath(places[0].git_dir)} fetch origin {recorded}`."
                )
            yield from self.write(submodule, recorded, f"{prefix}{path}/")

    def _places_of(self, parent: _Repository, commit: str, path: str) -> Iterator[_Repository]:
        """Git keeps the repository of a submodule that has since been moved or removed, under its name."""
        today = parent.tree / path
        if git.is_top(today):
            yield _Repository.at(today)
        elif today.is_dir() and not any(today.iterdir()):
            return  # The tests do without it.
        with suppress(InputError):
            for entry in git.names(parent.run("config", "-z", f"--blob={commit}:.gitmodules", "--list")):
                found = re.fullmatch(rf"submodule\.(.+)\.path\n{re.escape(path)}", entry)
                if found and (kept := parent.git_dir / "modules" / found[1]).is_dir():
                    yield _Repository(kept, self._new_folder())

    def _fill(self, repository: _Repository, commit: str, prefix: str, pointers: Mapping[str, _Pointer]) -> list[str]:
        """Returns those that could not be filled."""
        touched = {prefix + name for name in git.names(repository.run("diff-index", "-z", "--name-only", commit, "--"))}
        store = repository.shared(repository.run("config", "--type=path", "--default=lfs", "lfs.storage").strip())
        missing = {}
        for name, pointer in pointers.items():
            today = self.root / name
            if _pointer(today) == pointer:
                continue
            if _size(today) == pointer.size_bytes and (name not in touched or _sha256(today) == pointer.sha256):
                _put(today, self.folder / name)
            else:
                missing[name] = pointer
        missing = self._fill_from(store, missing)
        if wanted := [name for name in missing if self._may_be_used(name)]:
            missing = self._fill_from(self._fetch(repository, wanted), missing)
        return list(missing)

    def _fill_from(self, store: Path, pointers: Mapping[str, _Pointer]) -> dict[str, _Pointer]:
        """Returns the rest."""
        rest = {name: each for name, each in pointers.items() if _size(each.within(store)) != each.size_bytes}
        for name in pointers.keys() - rest.keys():
            _put(pointers[name].within(store), self.folder / name)
        return rest

    def _may_be_used(self, name: str) -> bool:
        return not _pointer(self.root / name) if self.used is None else str(self.root / name) in self.used

    def _fetch(self, repository: _Repository, names: list[str]) -> Path:
        """Returns their store. git-lfs writes to the repository that it runs in, so it gets one of its own."""
        self.progress(f"fetching the old {some(names)} from Git LFS")
        own = self._new_folder()
        (own / ".git").mkdir()
        for number, name in enumerate(names):
            shutil.copyfile(self.folder / name, own / str(number))
        with suppress(FileNotFoundError):
            shutil.copyfile(repository.tree / ".lfsconfig", own / ".lfsconfig")
        settings = "-c", f"core.hooksPath={own}/hooks", "-c", "user.name=llmperf", "-c", "user.email=llmperf"
        try:
            for arguments in (
                ("init", "--template="),
                ("add", "--force", "."),
                ("commit", "--no-gpg-sign", "--message=Pointers"),
                ("config", "include.path", str(repository.shared("config"))),
                ("config", "lfs.storage", str(own / "lfs")),
                ("lfs", "fetch", "--include=", "--exclude="),
            ):
                git.run(*settings, *arguments, directory=own)
        except InputError as error:
            self.progress(f"warning: the old side may lack {some(names)}. {scrub(str(error), paths=False)}")
        return own / "lfs"

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def _pointer(file: Path) -> _Pointer | None:
    found = (_size(file) or _MAX_POINTER_BYTES) < _MAX_POINTER_BYTES and _POINTER.fullmatch(file.read_bytes())
    return _Pointer(found[1].decode(), int(found[2])) if found else None


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as content:
        while block := content.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _put(content: Path, place: Path) -> None:
    if content.stat().st_size > MAX_COPIED_BYTES:
        place.unlink()
        place.symlink_to(content)
    else:
        shutil.copyfile(content, place)
