"""The versions that baseline files have had in git."""

import io
import os
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from pathlib import Path

from pytest_llmperf.machine.text_files import as_text
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_FILE_BYTES
from pytest_llmperf.records.measurement import DIGEST, Packages
from pytest_llmperf.store import documents
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.environment_file import PackageList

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
            wanted.append((commit, committed, path, blob))
    # A list of packages is pruned once no baseline names it, so it has to come from git too.
    lists = {path.stem: blob for _, _, path, blob in changes if re.fullmatch(DIGEST, path.stem)}
    with _blobs(folder, {*lists.values(), *(blob for *_, blob in wanted)}) as text_of:

        @cache
        def packages(environment: str) -> Packages | None:
            with suppress(InputError):
                return documents.parse(folder, text_of(lists.get(environment, "")), PackageList, "").packages
            return None

        for commit, committed, path, blob in reversed(wanted):
            # A version that was committed with a conflict in it cannot be mended any more.
            with suppress(InputError):
                baseline = documents.parse(path, text_of(blob), Baseline, "")
                yield Version(commit, committed, baseline, packages(str(baseline.environment)))


def _changes(folder: Path) -> Iterator[tuple[str, str, Path, str]]:
    """Commit, time, file and blob, the newest first."""
    commit = committed = ""
    for line in _git(folder, *_LOG.split(), "--format=%H %ct", "--", ".").decode(errors="replace").splitlines():
        if found := _COMMIT.fullmatch(line):
            commit, committed = found[1][:8], datetime.fromtimestamp(int(found[2]), timezone.utc).isoformat()
        elif found := _WRITTEN_FILE.fullmatch(line):
            yield commit, committed, folder / found[2], found[1]


@contextmanager
def _blobs(folder: Path, blobs: Collection[str]) -> Iterator[Callable[[str], str]]:
    """Reads one at a time. A blob that is missing, past the limit or no text reads as empty."""
    heads = map(bytes.split, _git(folder, "cat-file", "--batch-check", stdin="\n".join(blobs)).splitlines())
    sizes = {head[0].decode(): int(head[2]) for head in heads if head[1] == b"blob"}
    if not sizes:
        yield lambda _: ""
        return
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["git", "cat-file", "--batch"], cwd=folder, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    ) as git:

        def text_of(blob: str) -> str:
            assert git.stdin
            assert git.stdout
            with suppress(UnicodeError):
                if blob in sizes and sizes[blob] <= MAX_FILE_BYTES:
                    os.write(git.stdin.fileno(), f"{blob}\n".encode())
                    git.stdout.readline()
                    return as_text(folder, io.BytesIO(git.stdout.read(sizes[blob] + 1)[:-1])).read()
            return ""

        yield text_of


def _git(folder: Path, *arguments: str, stdin: str = "") -> bytes:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, input=stdin.encode(), capture_output=True).stdout
    except OSError:
        return b""
