"""`llmperf_build`: an old commit's own extensions and programs. They are built once, and kept in the user's cache."""

import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from pytest_llmperf.environments import borrowing, checkouts, confinement, programs
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine import source
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub

_SOURCES = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|cu|cuh|hip|m|mm|metal|rs|go|zig|pyx|pxd|f90|sh|cmake|mk)"
    r"|Makefile|CMakeLists\.txt|meson\.build|setup\.py|Cargo\.(toml|lock)|go\.mod"
)
_LAST_LINES = 5


@dataclass(frozen=True)
class Build:
    """How the project is built."""

    command: str | None
    folder: Path
    """pytest's rootdir, where the command runs."""


def sources_digest_of(checkout: Checkout) -> str:
    """Of the files that a build may read. No test reads them, so only this shows that a commit has those recorded."""
    top, files = checkout.folder, checkouts.own_files(checkout)
    names = sorted(each.relative_to(top).as_posix() for each in files if _SOURCES.fullmatch(each.name))
    return source.digest_of(
        json.dumps([(name, found) for name in names if (found := source.digest(top / name))]).encode()
    )


def built(
    environment: Environment, build: Build, key: object, workspace: Workspace, progress: Callable[[str], None]
) -> Checkout:
    """The environment's checkout, with what the command makes. `key` tells of its Python and its packages."""
    checkout = environment.checkout
    assert checkout is not None
    own = sources_digest_of(checkout)
    parts = (
        checkout.commit,
        own,
        build.command,
        os.path.relpath(build.folder.resolve(), checkout.root),
        key,
        identify(None),
    )
    # A build writes its own path into what it makes, so it runs in a folder that lasts.
    home = workspace.builds / source.digest_of(repr(parts).encode())
    tree, listing = replace(checkout, folder=home / "tree" / checkout.root.name), home / "made.json"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not listing.exists():
            progress(f"building {checkout.commit[:8]} with llmperf_build")
            _copy_commit(checkout, tree.folder)
            before = _dates(tree.folder)
            _run(build, environment, tree, workspace)
            made = [name for name, date in _dates(tree.folder).items() if before.get(name) != date]
            listing.write_text(json.dumps(made))
        os.utime(home)
        made, borrower = json.loads(listing.read_text()), borrowing.Borrower(tree.folder, checkout.folder)
        for name in made:
            borrower.put(name)
    return replace(checkout, built=tuple(made))


def _copy_commit(checkout: Checkout, folder: Path) -> None:
    """Without what was borrowed, so that nothing of today's build can pass for up to date."""
    shutil.rmtree(folder, ignore_errors=True)
    left_out = {checkout.folder / name for name in checkout.borrowed if not borrowing.is_shared(checkout.root / name)}
    shutil.copytree(
        checkout.folder, folder, True, lambda parent, names: [name for name in names if Path(parent, name) in left_out]
    )


def _run(build: Build, environment: Environment, tree: Checkout, workspace: Workspace) -> None:
    assert environment.checkout is not None
    there = {
        name: value.replace(str(environment.checkout.folder), str(tree.folder))
        for name, value in environment.variables.items()
    }
    shell = confinement.confined(
        Environment(["/bin/sh", "-c", tree.moved(str(build.command))], there), tree, workspace, "any"
    )
    variables = {name: value for name, value in {**os.environ, **shell.variables}.items() if value}
    ended = programs.run(
        [*shell.launcher, *shell.command], environment=variables, directory=tree.place_of(build.folder)
    )
    if ended.exit_code:
        last = " | ".join(
            line.strip() for line in scrub(ended.stderr.strip() or ended.stdout).splitlines()[-_LAST_LINES:]
        )
        raise InputError(
            f"llmperf_build exited with code {ended.exit_code} at {tree.commit[:8]} ({last:.600}). "
            "The command must build in place, since it may write only within the project."
        )


def _dates(folder: Path) -> dict[str, int]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix(): path.lstat().st_mtime_ns for path in paths if path.suffix != ".pyc"}
