"""Running git."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pytest_llmperf.environments import programs
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub

WITHOUT_LFS = tuple(
    word for each in ("process=", "smudge=", "clean=", "required=false") for word in ("-c", f"filter.lfs.{each}")
)
"""Its filters download, and write to the repository."""
_PLACES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def run(
    *arguments: str, advice: str = "", directory: Path | None = None, variables: Mapping[str, str] | None = None
) -> str:
    # In a hook, these variables name the project's repository, and would be taken for a submodule's too.
    dropped = _PLACES if directory and is_top(directory) else ()
    environment = {name: value for name, value in os.environ.items() if name not in dropped} | dict(variables or {})
    ended = programs.run(["git", *arguments], environment=environment, directory=directory)
    if ended.exit_code:
        # It indents a command that it advises.
        said = " ".join(re.sub(r"(?m)^\t(git .*)", r"`\1`", scrub(ended.stderr)).split())
        raise InputError(f"git says: {said.removeprefix('fatal: ').rstrip('.')}. {advice}".strip())
    return ended.stdout


def ask(directory: Path, *arguments: str) -> str | None:
    with suppress(InputError):
        return run("--no-optional-locks", "--literal-pathspecs", *arguments, directory=directory).strip() or None
    return None


def stand_in(folder: Path, tree: Path, commit: str | None) -> None:
    """Gives `folder` a repository of its own that reads the history of `tree`'s, for code that asks git its version.

    Even with no commit, it marks the top of the project.
    """
    (own := folder / ".git").joinpath("objects/info").mkdir(parents=True, exist_ok=True)
    if commit and (shared := ask(tree, "rev-parse", "--git-common-dir")):
        (own / "refs").mkdir()
        (own / "HEAD").write_text(f"{commit}\n")
        (own / "objects/info/alternates").write_bytes(os.fsencode(tree / shared / "objects"))
        (own / "packed-refs").write_text(
            "".join(f"{each}\n" for each in (ask(tree, "show-ref", "--tags") or "").splitlines()), "utf-8"
        )
        with suppress(OSError):
            shutil.copy(tree / shared / "shallow", own)
        ask(folder, "read-tree", commit)


def is_top(folder: Path) -> bool:
    """Of a working tree. A submodule's folder is one only while it is checked out."""
    return (folder / ".git").exists()


def is_within_a_tree(folder: Path) -> bool:
    """Whether or not git accepts it."""
    return any(map(is_top, (folder, *folder.parents)))


def names(listing: str) -> list[str]:
    """From the output of a command with `-z`."""
    return listing.split("\0")[:-1]


def submodules(listing: str) -> dict[str, str]:
    """Each one's path and commit, from `ls-tree -rz` or `ls-files -z --stage`."""
    entries = (entry.partition("\t") for entry in names(listing) if entry.startswith("160000 "))
    return {path: max(fields.split(), key=len) for fields, _, path in entries}
