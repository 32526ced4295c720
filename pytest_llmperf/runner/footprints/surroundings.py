"""The project and the machine as they are now, and the digests that a footprint holds of them."""

import os
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pytest_llmperf.environments import git
from pytest_llmperf.machine import packages, source
from pytest_llmperf.machine.inputs import outline, places, reach, variables
from pytest_llmperf.machine.inputs.outline import Function, Outline
from pytest_llmperf.records.footprint import Code, Footprint

_OF_A_FUNCTION = 6


class Surroundings:
    def __init__(self, root: Path, baselines: Path, settings: object, inherited: Mapping[str, str]) -> None:
        """The `repr` of `settings` holds all else that bears on a test, such as the machine and pytest's options."""
        self.root, self._settings, self._inherited = root.resolve(), settings, inherited
        self._top, self._baselines = places.work_tree(self.root), baselines.resolve()

    def holds(self, footprint: Footprint) -> bool:
        """Whether nothing that the test depends on has changed. Files are parsed only where their digests differ."""
        if footprint.exact != self._exact(footprint.files, footprint.code, footprint.used):
            return False
        if footprint.listing == self._listing_digest and not any(altered(footprint, self.root)):
            return True
        names = {place: functions_of(code) for place, code in footprint.code.items()}
        return all(self.outline_at(place) for place in names) and footprint.reach == self._reach(names, footprint.names)

    def footprint(
        self, code: Mapping[str, Collection[str]], files: Iterable[str], used: Iterable[str], names: Iterable[str]
    ) -> Footprint:
        """`code` has, by place, the names of the functions that count."""
        files, used, names = (tuple(sorted(each)) for each in (files, used, names))
        return Footprint(
            code={place: code_of(path_of(place, self.root), code[place]) for place in sorted(code)},
            files=files,
            used=used,
            names=names,
            exact=self._exact(files, code, used),
            listing=self._listing_digest,
            reach=self._reach(code, names),
        )

    def place_of(self, path: str) -> str:
        name, folder = next(
            ((name, each) for name, each in _folders().items() if path.startswith(f"{each}/")), ("", "")
        )
        return f"{name}{path.removeprefix(folder)}" if name else places.in_project(path, self.root) or path

    def outline_at(self, place: str) -> Outline | None:
        return outline.of(path_of(place, self.root))

    def _exact(self, files: Collection[str], code: Iterable[str], used: Iterable[str]) -> str:
        paths = [str(path_of(each, self.root)) for each in (*files, *code)]
        installed = packages.distributions()
        # The project's own version may change with each commit, and its code is known by its files.
        loaded = [each for name in used if (each := installed.get(name)) and not self._is_the_project(each.origin.path)]
        searched = ["PYTHONPATH", *(["PATH"] if any(map(os.path.isabs, files)) else [])]
        return _digest(
            self._settings,
            [self._content(each) for each in files],
            [(each.version, each.origin.pinned("")) for each in loaded],
            (sorted(installed), packages.installed()["python"]),
            variables.of(self._inherited, paths, self._top),
            [self._inherited.get(name, "").replace(str(self._top), ".") for name in searched],
        )

    def _is_the_project(self, origin: Path | None) -> bool:
        return bool(origin and origin.is_dir() and origin.is_relative_to(self._top))

    def _content(self, place: str) -> object:
        path = path_of(place, self.root)
        with suppress(OSError):
            if place.endswith("/"):
                entries = (each for each in path.iterdir() if each != self._baselines and each.name != "__pycache__")
                return sorted(each.name for each in entries if places.in_project(str(each), self.root))
        return source.first_digest(path)

    def _reach(self, code: Mapping[str, Collection[str]], names: Iterable[str]) -> str:
        outlines = {place: found for place in sorted(code) if (found := self.outline_at(place))}
        counted = {place: _named(found, code[place]) for place, found in outlines.items()}
        mentions = reach.mentioned(outlines.values(), names, (each for its in counted.values() for each in its))
        above = {each for place in code for each in path_of(place, self.root).parents if each.is_relative_to(self._top)}
        tops = {places.relative(each, self._top) for each in above if not (each / "__init__.py").exists()}
        tops |= {""} if "." in tops else set()
        return _digest(
            [_of_file(each, counted[at], reach.rivals(each, counted[at], mentions)) for at, each in outlines.items()],
            [
                each
                for each in self._listing
                if reach.may_be_found(each, mentions, tops) and (self._top / each).exists()
            ],
        )

    @cached_property
    def _listing(self) -> list[str]:
        """All files, from the top of the project. One that is deleted but still in git's index is listed twice."""
        listed = git.ask(self._top, "ls-files", "-z", "--cached", "--others", "--deleted", "--exclude-standard")
        walked = (places.relative(Path(each), self._top) for each in source.all_files(self._top))
        ours = f"{places.relative(self._baselines, self._top)}/"
        return sorted(each for each in (listed.split("\0") if listed else walked) if each and not each.startswith(ours))

    @cached_property
    def _listing_digest(self) -> str:
        return _digest(self._listing)


def altered(footprint: Footprint, root: Path) -> Iterator[str]:
    """The files in which more has changed than comments, docstrings and the bodies of functions that do not count."""
    for place, code in footprint.code.items():
        path = path_of(place, root)
        if source.first_digest(path) != code.digest and code_of(path, functions_of(code)).outline != code.outline:
            yield place


def code_of(path: Path, names: Collection[str]) -> Code:
    if (found := outline.of(path)) is None:
        return Code("", "", "")
    counted, digests = _named(found, names), dict[str, list[str]]()
    for each in (each for each in found.functions if each in counted):
        digests.setdefault(each.name, []).append(each.digest)
    listed = " ".join(f"{name}={_digest(each)[:_OF_A_FUNCTION]}" for name, each in digests.items())
    return Code(str(source.first_digest(path)), _of_file(found, counted, found.functions), listed)


def functions_of(code: Code) -> dict[str, str]:
    return {name: digest for name, _, digest in (each.partition("=") for each in code.functions.split())}


def path_of(place: str, root: Path) -> Path:
    name, _, rest = place.partition("/")
    return Path(os.path.normpath(f"{_folders()[name]}/{rest}" if name in _folders() else root / place))


def _folders() -> dict[str, str]:
    """The folders whose path differs from machine to machine, by the placeholder that stands for them."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    hub = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME") or cache / "huggingface", "hub")
    return {"{hub}": str(Path(hub).expanduser()), "{site}": _SITE}


_SITE = sysconfig.get_path("purelib")


def _named(found: Outline, names: Collection[str]) -> set[Function]:
    return {each for each in found.functions if each.name in names}


def _of_file(found: Outline, counted: Collection[Function], present: Iterable[Function]) -> str:
    functions = [(each.position, each.digest if each in counted else each.head_digest) for each in present]
    return _digest(found.top_digest, functions)


def _digest(*parts: object) -> str:
    return source.digest_of(ascii(parts).encode())
