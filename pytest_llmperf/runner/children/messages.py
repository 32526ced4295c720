"""What a parent and its child say to each other: one JSON object a line. Both run the same release."""

import json
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from pytest_llmperf.records.measurement import Measurement, Packages
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.settings import Settings

Location = tuple[str, int | None, str]
NEXT_TEST = "\x1e"
"""Written to stderr as each test starts. Output and messages travel apart, so their order of arrival says nothing."""
# The parent keeps millions of waits, most of them equal to others. Sharing those takes a fifth of the memory.
_shared_int = lru_cache(maxsize=2**15)(int)


class Invocation(msgspec.Struct, frozen=True):
    """How to start the user's pytest again."""

    args: tuple[str, ...]
    directory: str
    sys_path: tuple[str, ...]


class Job(msgspec.Struct, frozen=True, tag=True):
    invocation: Invocation
    settings: Settings | None = None
    """`None` asks only for what the suite collects."""
    tests: dict[str, str] = {}
    """The file of each test to run, by node id, in order."""
    earlier: dict[str, bytes] = {}
    """What each test has measured so far, from `pack()`."""
    last_round: bool = True


class Import(msgspec.Struct, frozen=True, tag=True):
    """For a child that started ahead of its job."""

    module: str


class Expect(msgspec.Struct, frozen=True, tag=True):
    """Such a child leaves unless these are its variables. Libraries read them as they are imported."""

    environment: dict[str, str]


Order = Import | Expect | Job


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Progress(_Message, frozen=True):
    text: str


class Output(_Message, frozen=True):
    """What the child wrote to its standard streams."""

    text: str


class Started(_Message, frozen=True):
    id: str
    location: Location


class Measured(msgspec.Struct, frozen=True):
    """What one test measured, over all rounds so far."""

    outcomes: tuple[Outcome, ...] = ()
    packages: Packages = {}
    again: bool = False
    count_later: bool = False


class Finished(_Message, frozen=True):
    id: str
    location: Location
    reports: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    passed: bool
    measured: Measured
    failure: str
    """The text of the reports that did not pass, for a parent that is not pytest."""


class Lost(_Message, frozen=True):
    """A test that gave no report."""

    id: str
    cause: str
    location: Location | None = None


class Collected(_Message, frozen=True):
    root: str
    machine: str | None
    baselines: str
    ids: list[str]
    """Every test, deselected ones too."""
    emptied: list[str]
    """The functions whose list of parameters is empty on this machine. They are collected once, as a skip."""
    complete: list[str]
    """The node ids of the files of which no part was skipped or left out in collection."""
    errors: list[str]


Message = Progress | Output | Started | Finished | Lost | Collected


def encode(message: Order | Message | list[Measurement]) -> bytes:
    """Reports can hold a user's objects and text that is not valid Unicode, so this takes the lenient encoder."""
    return json.dumps(msgspec.to_builtins(message, enc_hook=str, str_keys=True)).encode() + b"\n"


def decode(line: bytes) -> Message:
    message: Message = msgspec.convert(json.loads(line, parse_int=_shared_int), Message)
    return message


def decode_order(line: bytes) -> Order:
    order: Order = msgspec.convert(json.loads(line), Order)
    return order


def pack(measurements: Iterable[Measurement]) -> bytes:
    """Between rounds the parent only keeps them for the next child, and so they take little room."""
    return zlib.compress(encode(list(measurements)), level=1)


def unpack(packed: bytes) -> list[Measurement]:
    return msgspec.convert(json.loads(zlib.decompress(packed)), list[Measurement])
