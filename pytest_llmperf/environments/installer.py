"""All that we ask of uv: to list releases, to unpack one, and to solve requirements."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_llmperf.environments import indexes, programs
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.scrubbing import scrub

HERE = "+here"
"""Marks the version of a build that we have, so that uv reads its requirements and not those of the index's build."""

_PIN = re.compile(r"^([A-Za-z0-9._-]+)==(\S+)", re.MULTILINE)
_UNREACHABLE = re.compile(r"error sending request|dns error|tcp connect error")
_DECORATION = re.compile(rf"[×╰├│─▶]|^error:|hint:.*|{re.escape(HERE)}")  # noqa: RUF001
_WRONG_UV = re.compile(r"Required uv version `.*?` does not match the running version `.*?`")
_LONGEST_ERROR = 600


class InstallError(InputError):
    """A release, or a set of them, that cannot be had."""


class UnsolvableError(InstallError):
    """The index answered, and has nothing that fits."""


class Installer:
    def __init__(self, python: str, asked: Indexes, scratch: Path) -> None:
        self.unreachable = False
        """An index gave no answer, so only what is on this machine is being used."""
        self.releases = cache(self._releases)
        self._python = python
        self._scratch = scratch
        self._asked = asked  # A commit's lock file may still add to it.
        self._own_indexes = indexes.by_package()

    def unpack(self, requirement: str, folder: Path) -> None:
        """`name==version` or an address, without its dependencies."""
        # Without --reinstall, uv takes a local wheel from its cache although the file was built again.
        flags = ("--no-deps", "--reinstall", "--no-require-hashes", f"--target={folder}")
        self._uv("install", *flags, "-r", self._file([requirement]), first=self._indexes_of(requirement))

    def solve(self, requirements: Iterable[str], limits: Iterable[str], preferred: Packages, wheels: Path) -> Packages:
        """`limits` bind only packages that are required. `wheels` is looked in besides the user's own places."""
        return dict(
            self._compile(requirements, preferred, f"--constraint={self._file(limits)}", first=[wheels.as_uri()])
        )

    def offers(self, name: str, version: str) -> bool:
        """Whether that release is there, and not yanked."""
        newest = self._newest(f"{name}<={Version(version).public}")
        return newest is not None and newest.public == Version(version).public

    def _releases(self, name: str, low: str, high: str) -> list[str]:
        """The final releases between two versions, ascending. A build such as `+cpu` is kept to where it exists."""
        floor, top, build = Version(Version(low).public), Version(Version(high).public), Version(high).local
        version = self._newest(f"{name}<={top}")
        if version is None:
            raise InstallError("no index or folder of wheels has them.")
        found = []
        while version and (public := Version(version.public)) > floor:
            if public < top:
                found.append(str((build and self._newest(f"{name}=={public}+{build}")) or version))
            version = self._newest(f"{name}<{public}")
        return found[::-1]

    def _newest(self, requirement: str) -> Version | None:
        """uv passes over yanked releases. Without dependencies, it downloads and builds nothing.

        Those for another platform or a later Python count too: the search must name them as skipped.
        """
        flags = ("--no-deps", "--universal", "--prerelease=disallow")
        try:
            pins = self._compile([requirement], {}, *flags, first=self._indexes_of(requirement))
        except UnsolvableError:
            return None
        return max((Version(version) for _, version in pins), default=None)

    def _compile(
        self, requirements: Iterable[str], preferred: Packages, *flags: str, first: Sequence[str]
    ) -> list[tuple[str, str]]:
        # uv keeps to the versions in an existing output file wherever it can.
        output = self._file(f"{name}=={version}" for name, version in preferred.items())
        flags += ("--resolution=highest", "--no-header", f"--output-file={output}")
        self._uv("compile", self._file(requirements), *flags, first=first)
        return [(canonicalize_name(name), version) for name, version in _PIN.findall(output.read_text("utf-8"))]

    def _indexes_of(self, requirement: str) -> list[str]:
        if locked := self._asked.locked.get(requirement):
            return [locked]
        name = re.split(r"[<=]", requirement)[0]
        return self._own_indexes.get(name) or ([self._asked.chosen[name]] if name in self._asked.chosen else [])

    def _file(self, lines: Iterable[str]) -> Path:
        with tempfile.NamedTemporaryFile("wb", suffix=".txt", dir=self._scratch, delete=False) as file:
            file.write("\n".join(lines).encode())
        return Path(file.name)

    def _uv(self, *arguments: str | Path, first: Sequence[str]) -> None:
        """`first` are the indexes, or folders of wheels, to look in before the user's."""
        flags, environment = indexes.for_uv(self._asked, first)
        command = [self._program, "pip", *arguments, f"--python={self._python}", "--quiet", "--color=never", *flags]
        offline = self.unreachable or self._asked.offline
        ended = online = self._run([*command, *["--offline"] * offline], environment)
        if ended.exit_code and _UNREACHABLE.search(ended.stderr) and not offline:
            # As pip does, go on with what is on this machine.
            ended = self._run([*command, "--offline"], environment)
            self.unreachable = not ended.exit_code
        if ended.exit_code:
            raise _error(online.stderr)

    @cached_property
    def _program(self) -> str:
        """The uv that came with us, unless the project's `required-version` wants another."""
        refusals = []
        for program in _programs():
            ended = programs.run([program, "cache", "dir", "--color=never"])
            if not (refusal := _WRONG_UV.search(" ".join(ended.stderr.split()))):
                return program
            refusals.append(refusal[0])
        if refusals:
            raise InstallError(f"{refusals[0]}. Put a uv that fits on PATH.")
        raise InputError("uv builds the environments, and it is not installed. Run: pip install uv")

    def _run(self, command: list[str | Path], environment: dict[str, str]) -> programs.Ended:
        left_s = self._asked.deadline_s and max(self._asked.deadline_s - time.monotonic(), 0.01)
        try:
            return programs.run(command, environment=environment, timeout_s=left_s)
        except subprocess.TimeoutExpired:
            raise InstallError("uv timed out.") from None


def _error(stderr: str) -> InstallError:
    text = " ".join(_DECORATION.sub("", scrub(stderr, paths=False)).split())
    kind = UnsolvableError if "No solution found" in stderr else InstallError
    text = re.sub(r"No solution found when resolving dependencies.*?:? (cause: )?(?=Because)", "", text)
    return kind(text if len(text) <= _LONGEST_ERROR else f"{text[:300]} ... {text[-300:]}")


def _programs() -> Iterator[str]:
    with suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        yield find_uv_bin()
    yield from filter(None, (shutil.which("uv", path=folder) for folder in os.get_exec_path()))
