"""A SPEC: the words with which the user describes one side."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement

from pytest_llmperf.environments import requirement_files
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.requirement_files import Listed
from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub

BASELINE = "baseline"
"""The SPEC of what a measurement's baseline was recorded on."""
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?(\.exe)?")
_FILE_SUFFIXES = (".txt", ".in", ".lock", ".toml", ".json")
_KINDS = (
    "A SPEC is a requirement such as transformers==4.52.4, a requirements or lock file, a Python interpreter, "
    "git:REF or cmd:PREFIX."
)


@dataclass
class Spec:
    """With nothing set, the current environment."""

    words: Sequence[str] = ()
    requirements: list[Requirement] = field(default_factory=list)
    files: list[Listed] = field(default_factory=list)
    python: str | None = None
    ref: str | None = None
    prefix: list[str] | None = None

    @property
    def name(self) -> str:
        """For a report. A command's arguments may be secret."""
        return f"cmd:{Path(self.prefix[0]).name}" if self.prefix else scrub(" ".join(self.words), is_ours=True)


def parse(words: Sequence[str], indexes: Indexes) -> Spec:
    """The index options of a requirements file are added to `indexes`."""
    spec = Spec(words)
    for word in words:
        kind, colon, rest = word.partition(":")
        if word == BASELINE:
            raise InputError(f"The SPEC {BASELINE} stands alone: give it as the old side, with no other SPEC.")
        if colon and kind == "cmd":
            spec.prefix = _command(rest, is_alone=len(words) == 1)
        elif colon and kind == "git" and not rest.startswith("//"):
            spec.ref = _only(spec.ref, rest, "commit")
        elif python := _interpreter(word):
            spec.python = _only(spec.python, python, "interpreter")
        elif os.path.isfile(path := os.path.expanduser(word)) and not word.endswith(requirement_files.ARCHIVES):  # noqa: PTH111, PTH113
            spec.files.append(_file(Path(path), indexes))
        else:
            spec.requirements += _requirements(word)
    return spec


def _file(path: Path, indexes: Indexes) -> Listed:
    """An empty one, as a failed `pip freeze` leaves, would compare the current environment with itself."""
    before = deepcopy(indexes)
    listed = requirement_files.read(path, indexes)
    if listed == Listed() and indexes == before:
        raise BadFileError(path, None, "names no package. Check that it is the right file.")
    return listed


def _only(earlier: str | None, value: str, kind: str) -> str:
    if earlier or not value:
        raise InputError(f"A side takes one {kind}. {_KINDS}")
    return value


def _command(text: str, *, is_alone: bool) -> list[str]:
    if not is_alone:
        raise InputError("cmd:PREFIX brings its own environment, so it cannot be combined with another SPEC.")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"cmd:PREFIX cannot be split into words: {error}. Check its quotes.") from None
    if not words:
        raise InputError('cmd: needs a command, such as "cmd:docker run -i --rm -v $PWD:/app -w /app IMAGE".')
    return ["env", *words] if re.match(r"\w+=", words[0]) else [os.path.expanduser(words[0]), *words[1:]]  # noqa: PTH111


def _interpreter(word: str) -> str | None:
    """Its path, its name on PATH, or the folder of its virtual environment. A link is kept, since it selects that."""
    path = os.path.expanduser(word)  # noqa: PTH111
    candidates = [f"{path}/bin/python", f"{path}/Scripts/python.exe"]
    if _PYTHON.fullmatch(Path(word).name) or (
        os.sep in word and not word.endswith(_FILE_SUFFIXES + requirement_files.ARCHIVES)
    ):
        candidates.append(path)
    found = next(filter(None, map(shutil.which, candidates)), None)
    return found and str(Path(found).absolute())


def _requirements(word: str) -> list[Requirement]:
    """One, or several with spaces between them."""
    is_path = "://" not in word and (word.endswith(requirement_files.ARCHIVES) and "@" not in word)
    if (is_path and not os.path.exists(word)) or word.endswith(_FILE_SUFFIXES) or _PYTHON.fullmatch(Path(word).name):  # noqa: PTH110
        raise InputError(f"There is no {scrub(word, is_ours=True):.200}. Check the path.")
    for parts in ([word], word.split()):
        try:
            if parts:
                return [requirement_files.parse(part, Path.cwd()) for part in parts]
        except ValueError:
            continue
    raise InputError(f"{scrub(word, is_ours=True)!r:.200} is not a SPEC. {_KINDS}")
