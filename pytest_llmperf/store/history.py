"""The versions that baseline files have had in git."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import TypeVar

from pytest_llmperf.machine.text_files import decode
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_FILE_BYTES
from pytest_llmperf.records.measurement import DIGEST, Packages
from pytest_llmperf.store import documents
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.environment_file import PackageList

_T = TypeVar("_T")
_MOST_VERSIONS = 30
# A merge counts as one change to the branch that it went into. The rest overrides what a user's git may be set to.
_LOG = "log --first-parent -m --raw --root --relative --no-renames --no-abbrev --no-show-signature --no-color"
_COMMIT = re.compile(r"([0-9a-f]+) (\d+)")
_WRITTEN_FILE = re.compile(r":\d+ 100\d+ \w+ (\w+) [AM]\t(.+)")


@dataclass(frozen=True)
class Version:
    commit: str
    committed: str
    """ISO 8601, in UTC."""
    baseline: Baseline
    packages: Packages | None


def versions(folder: Path, paths: Collection[Path]) -> Iterator[Version]:
    """The last versions of these files, the oldest first. Without git, or outside a repository, there are none."""
    changes = list(_changes(folder))
    wanted, counts = [], Counter[Path]()
    for commit, committed, path, blob in changes:
        if path in paths and counts[path] < _MOST_VERSIONS:
            counts[path] += 1
            wanted.append((commit, committed, blob))
    # A list of packages is pruned once no baseline names it, so it has to come from git too.
    lists = {path.stem: blob for _, _, path, blob in changes if re.fullmatch(DIGEST, path.stem)}
    if not wanted:
        return
    # One git for all: the page of 500 measurements reads up to 15,000 versions.
    with subprocess.Popen(["git", "cat-file", "--batch"], cwd=folder, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as git:

        @cache
        def packages(environment: str) -> Packages | None:
            found = _read(git, lists.get(environment, ""), PackageList)
            return found.packages if found else None

        for commit, committed, blob in reversed(wanted):
            if baseline := _read(git, blob, Baseline):
                yield Version(commit, committed, baseline, packages(str(baseline.environment)))


def _changes(folder: Path) -> Iterator[tuple[str, str, Path, str]]:
    """Commit, time, file and blob, the newest first."""
    commit = committed = ""
    try:
        log = subprocess.run(["git", *_LOG.split(), "--format=%H %ct", "--", "."], cwd=folder, capture_output=True)
    except OSError:
        return
    for line in log.stdout.decode(errors="replace").splitlines():
        if found := _COMMIT.fullmatch(line):
            commit, committed = found[1][:8], datetime.fromtimestamp(int(found[2]), timezone.utc).isoformat()
        elif found := _WRITTEN_FILE.fullmatch(line):
            yield commit, committed, folder / found[2], found[1]


def _read(git: "subprocess.Popen[bytes]", blob: str, kind: type[_T]) -> _T | None:
    """A version that is missing, past the limit or damaged cannot be mended any more, so it is passed over."""
    assert git.stdin
    assert git.stdout
    with suppress(InputError, OSError, IndexError):
        os.write(git.stdin.fileno(), f"{blob}\n".encode())
        too_much, size = divmod(int(git.stdout.readline().split()[2]), MAX_FILE_BYTES + 1)
        content = git.stdout.read(size + 1)[:-1]
        for _ in range(too_much):
            git.stdout.read(MAX_FILE_BYTES + 1)
        return None if too_much else documents.parse(Path(blob), decode(Path(blob), content), kind, "")
    return None
