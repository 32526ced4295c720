"""What we ask of one side's pytest, and what it answers.

That pytest may run in a container, with another release of this plugin. So the request is one plain word of its command
line, the answers are lines of its stdout, and a field is never renamed.
"""

import base64
import json
import zlib
from collections.abc import Iterator

import msgspec

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement, Packages
from pytest_llmperf.records.samples import Record
from pytest_llmperf.store.documents import FORMAT

PLUGIN = "pytest_llmperf.plugin.side"
FLAG = "--llmperf-side"
_MARK = "llmperf-side:"


class Request(Record, frozen=True):
    tests: tuple[str, ...] | None = None
    """`None` is all that pytest selects."""
    count_work: bool = False


class Suite(Record, frozen=True, tag=True):
    format: int
    root: str
    baselines: str
    tests: tuple[str, ...]
    packages: Packages
    errors: dict[str, str]
    """By file, why it cannot be collected."""
    skips: dict[str, str]
    """By file, why it is skipped as a whole."""
    processes: int | None = None


class Ran(Record, frozen=True, tag=True):
    id: str
    measurements: tuple[tuple[Measurement, dict[str, float]], ...] = ()
    """Each with its tolerances."""
    failure: str | None = None
    skipped: bool = False
    """The failure is only a skip, or was expected."""


def request_flag(request: Request) -> str:
    return f"{FLAG}={base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(request))).decode()}"


def read_request(word: str) -> Request:
    return msgspec.json.decode(zlib.decompress(base64.urlsafe_b64decode(word)), type=Request)


def line(answer: Suite | Ran) -> bytes:
    return f"\n{_MARK}{json.dumps(msgspec.to_builtins(answer))}\n".encode()


def answers(stdout: str) -> Iterator[Suite | Ran]:
    other_release = InputError("One side has a release of pytest-llmperf that this one cannot read. Use one on both.")
    for text in stdout.split("\n"):
        try:
            answer: Suite | Ran = msgspec.convert(json.loads(text.partition(_MARK)[2]), Suite | Ran)
        except msgspec.ValidationError:
            raise other_release from None
        except ValueError:  # Other output, or a line that a crash cut off.
            continue
        if isinstance(answer, Suite) and answer.format > FORMAT:
            raise other_release
        yield answer


def other_output(stdout: str) -> str:
    return "\n".join(text for text in stdout.split("\n") if _MARK not in text)
