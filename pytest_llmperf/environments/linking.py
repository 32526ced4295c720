"""A virtual environment made of links to distributions that are installed elsewhere. Nothing is copied or built."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.machine.distribution import Distribution

_NATIVE = re.compile(r"\.(so(\.\d+)*|dylib|dll|pyd)$")
_SCRIPTS = "Scripts" if os.name == "nt" else "bin"
_SCRIPT = re.compile(rf"(\.\./)*{_SCRIPTS}/[^/]+")


def _site_of(folder: Path, interpreter: Interpreter) -> Path:
    if os.name == "nt":
        return folder / "Lib/site-packages"
    return folder / "lib" / f"python{interpreter.markers['python_version']}" / "site-packages"


def make_environment(folder: Path, interpreter: Interpreter, chosen: Sequence[Distribution], bytecode: Path) -> Path:
    """Returns its Python. `bytecode` is the folder that it will get as PYTHONPYCACHEPREFIX."""
    base, site = Path(interpreter.base_executable).resolve(), _site_of(folder, interpreter)
    python = folder / _SCRIPTS / ("python.exe" if os.name == "nt" else "python")
    python.parent.mkdir(parents=True)
    for name in (python.name, "python3"):
        python.with_name(name).symlink_to(base)
    (folder / "pyvenv.cfg").write_text(f"home = {base.parent}\ninclude-system-site-packages = false\n", "utf-8")
    installed = [each for each in chosen if each.site not in interpreter.other_paths]
    _link_distributions(site, installed, interpreter.distributions.values(), bytecode)
    for distribution in installed:
        _link_scripts(distribution, python)
    for stray in _strays(interpreter):
        with suppress(FileExistsError):
            (site / stray.name).symlink_to(stray)
    (site / "~llmperf.pth").write_text("".join(f"{path}\n" for path in interpreter.other_paths), "utf-8")
    return python


def _link_distributions(
    site: Path, chosen: Sequence[Distribution], neighbours: Iterable[Distribution], bytecode: Path
) -> None:
    """Whole folders are linked where that is safe. `neighbours` lie beside the chosen, and must not show through."""
    owners = defaultdict(set)
    for distribution in (*neighbours, *chosen):
        for folder in _folders(distribution):
            owners[folder].add(distribution.name)
    shared = {folder for folder, names in owners.items() if len(names) > 1}
    mirror = bytecode_of(site, bytecode)
    site.mkdir(parents=True)
    mirror.mkdir(parents=True)
    for distribution in chosen:
        links = _links(distribution, shared | _native_folders(distribution))
        for link in links:
            (site / link).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (site / link).symlink_to(distribution.site / link)
        # Bytecode is filed by path. Without these links, each environment would compile torch again.
        for top in {link.partition("/")[0] for link in links} & _folders(distribution) - shared:
            compiled = bytecode_of(distribution.site / top, bytecode)
            compiled.mkdir(parents=True, exist_ok=True)
            (mirror / top).symlink_to(compiled)


def is_native(distribution: Distribution) -> bool:
    return any(map(_NATIVE.search, distribution.paths))


def bytecode_of(folder: Path, bytecode: Path) -> Path:
    return bytecode / folder.relative_to(folder.anchor)


def _links(distribution: Distribution, real_folders: set[str]) -> set[str]:
    """For each file, the shortest start of its path that need not be a real folder."""
    return {next((each for each in _parents(path) if each not in real_folders), path) for path in _files(distribution)}


@cache
def _files(distribution: Distribution) -> list[str]:
    return [
        path
        for path in distribution.paths
        if not (path.startswith(("../", "/")) or "__pycache__" in path or _SCRIPT.fullmatch(path))
    ]


@cache
def _folders(distribution: Distribution) -> set[str]:
    deepest = {path.rpartition("/")[0] for path in _files(distribution)} - {""}
    return {folder for each in deepest for folder in _parents(f"{each}/")}


@cache
def _native_folders(distribution: Distribution) -> set[str]:
    """A library finds another package's by `$ORIGIN/../..`, which would lead out of the environment through a link.

    conda's look for their libraries above site-packages, and need just that.
    """
    native = () if "conda" in distribution.read("INSTALLER") else filter(_NATIVE.search, _files(distribution))
    return {folder for path in native for folder in _parents(path)}


def _parents(path: str) -> Iterator[str]:
    """The outermost first."""
    end = path.find("/")
    while end > 0:
        yield path[:end]
        end = path.find("/", end + 1)


def _link_scripts(distribution: Distribution, python: Path) -> None:
    """A server that a test starts by name must run in this environment too."""
    for source in (distribution.site / path for path in distribution.paths if _SCRIPT.fullmatch(path)):
        with suppress(OSError), source.open("rb") as file:
            target, head = python.with_name(source.name), file.read(500)
            if head.startswith(b"#!") and b"python" in b"".join(head.splitlines()[:2]):
                with target.open("x", encoding="utf-8") as script:
                    script.write(f'#!/bin/sh\nexec {shlex.join([str(python), str(source)])} "$@"\n')
                target.chmod(0o755)
            else:
                target.symlink_to(source)


def _strays(interpreter: Interpreter) -> Iterator[Path]:
    """What was put into site-packages by hand. A stray .pth file could bring back a whole environment."""
    owned = {path.partition("/")[0] for each in interpreter.distributions.values() for path in each.paths}
    for site in interpreter.sites:
        for entry in site.iterdir():
            if entry.name not in owned and entry.suffix not in (".pth", ".dist-info", ".egg-info"):
                yield entry
