"""What a worker and its parent say to each other: one JSON object a line. The worker asks, and waits for the order."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.footprint import Trace
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.work import Work
from pytest_llmperf.runner.settings import Settings

PLUGIN = "pytest_llmperf.plugin.worker"
COMMAND_FLAG = "--llmperf-behind-a-command"
NEXT_TEST = "\x1e"
"""Written to stderr as each test starts. Output and messages travel apart, so their order of arrival says nothing."""
OTHER_RELEASE = "One side has another release of pytest-llmperf. Install the same one on both."
Location = tuple[str, int | None, str]

# A worker in a container may be of another release. The number rises with each change to this file's types.
_PROTOCOL = 10
_LINE = re.compile(r"llmperf-(\d+):(.*)")
# The parent keeps millions of waits, most of them equal to others. Sharing those takes a fifth of the memory.
_shared_int = lru_cache(maxsize=2**15)(int)


class _Line(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Import(_Line, frozen=True):
    """For a worker that has no tests yet: what the parent, or the first worker of its side, is importing."""

    module: str
    variables: str | None = None
    """A digest of the importer's variables. Libraries read them on import, so a worker with others skips it."""


class Job(_Line, frozen=True):
    args: tuple[str, ...]
    tests: tuple[str, ...] = ()
    """To be run in this order. Only their files are collected."""
    survey: bool = False
    """Collect everything."""
    sys_path: tuple[str, ...] | None = None
    variables: dict[str, str] | None = None
    """A worker that started early exits unless it has these variables, since libraries read them on import."""
    seed: int | None = None
    """pytest-randomly would draw another in each process."""
    number: int = 1
    """Of this process, among those that measure these tests."""
    check_limits: bool = True
    is_paired: bool = False
    """It is one of two sides, whether or not they are alive together."""
    has_siblings: bool = False
    """Other workers may be alive beside it."""
    leads: bool = True
    """It is the first of its side."""
    traces: bool = False
    """After each test, the worker reports what the test depended on."""
    waits: bool = False
    """The worker is a spare. It only imports, and runs none of the user's code until it gets another job."""


class Notice(_Line, frozen=True):
    """A line for the user. It needs no reply."""

    text: str
    even_if_quiet: bool = False
    """Shown under `-q` too, where the job would otherwise seem to hang, or download unnoticed."""


class Private(_Line, frozen=True):
    """Texts that the parent must cut from a worker's output. It needs no reply."""

    texts: tuple[str, ...]


class Idle(_Line, frozen=True):
    """The reply of a waiting worker to `Proceed`: it has made all imports that it was given."""

    host_bytes: int


class Suite(_Line, frozen=True):
    """Collection is over. A file of which a part was skipped, or failed, is not `complete`."""

    settings: Settings
    packages: Packages
    tests: tuple[str, ...]
    """The selected tests that measure, with those of one model together."""
    collected: tuple[str, ...]
    """Every test of the files that were collected, deselected ones too."""
    parameters: dict[str, tuple[str, ...]]
    """For each function of which all cases were collected, the arguments that are parametrized."""
    complete: tuple[str, ...]
    errors: dict[str, str]
    """By file, why it cannot be collected."""
    skips: dict[str, str]
    seed: int | None
    by_model: tuple[tuple[str, ...], ...] = ()


class Started(_Line, frozen=True):
    id: str
    location: Location
    to_count: bool = False
    exclusive: bool | None = None
    """As its marker says."""


class Loaded(_Line, frozen=True):
    """One measurement, or the variants of a `compare()`, can be called."""

    threads: int | None = None
    """How many cores a call keeps busy, if that is known."""


class FirstCall(_Line, frozen=True):
    """Says which extra generations this worker makes after its trials. They hardly vary, so few workers make them."""

    count_memory: bool = True
    at_new_lengths: bool = True
    predict: bool = True


class Ready(_Line, frozen=True):
    """Each measurement has been called once."""

    measurements: tuple[Measurement, ...]
    """Without times. That of a model in a lone worker's own process has its `source` already."""
    tolerances: dict[str, float]
    trials: int | None
    """As many as the test asks for."""
    is_model: bool = False
    """None of the user's code runs in a trial."""
    host_bytes: int = 0
    """The peak memory of the worker and its children. This and the next fields are set only if it has siblings."""
    growth_bytes: int = 0
    """What its trials will add, as the cache of a sweep does."""
    holds: tuple[str, ...] = ()
    """The ports on which they listen, and the files that they have both read and written."""
    restless: bool = False
    """It goes on using the CPU while it waits."""


class WarmUp(_Line, frozen=True):
    until_steady: bool = True
    steady_s: float | None = None
    """What a warm trial took in a sibling of its side."""


class Warm(_Line, frozen=True):
    """It is answered with `Go` or `Stop`, as each `Timed` is."""

    steady_s: float | None = None


class Go(_Line, frozen=True):
    place: int = 0
    """In `Ready.measurements`."""
    turn: int | None = None
    with_health: bool = False
    then_rest: bool = False
    """Another worker goes next, so this one's threads must stop spinning first."""


class Stop(_Line, frozen=True):
    pass


class Timed(_Line, frozen=True):
    process: Process | None
    """With that one trial in it. `None` once a sweep is over."""


class Measured(_Line, frozen=True):
    """With this process's trials, or a problem, or with neither if its test runs again to be counted."""

    measurement: Measurement
    tolerances: dict[str, float]


class Counted(_Line, frozen=True):
    key: Key
    work: Work
    trace: str | None


class Pooled(_Line, frozen=True):
    """The reply to `Measured` and `Counted`: the measurement over all workers so far, which the test gets back."""

    measurement: Measurement
    machine_state: str | None = None
    count: bool = False
    with_trace: bool = False
    may_repeat: bool = False
    """The test can have another process."""
    answer_drift: float | None = None


class BodyEnded(_Line, frozen=True):
    raised: bool
    count_later: bool
    undecided: bool = False
    """An assertion wants another process."""
    skipped: bool = False


class Decision(_Line, frozen=True):
    """The worker raises the failure in the test's call phase, so that `xfail` and JUnit stay right."""

    again: bool = False
    failure: str | None = None
    inconclusive: str | None = None
    """Why, if that is the test's outcome."""
    section: str | None = None
    """For the report of a body that raised."""
    properties: tuple[tuple[str, Any], ...] = ()


class Finished(_Line, frozen=True):
    id: str
    passed: bool
    location: Location | None = None
    reports: tuple[dict[str, Any], ...] = ()
    warnings: tuple[dict[str, Any], ...] = ()
    why: str | None = None
    """Why it did not pass."""
    skipped: bool = False
    """It was skipped, or failed as expected."""
    lost: bool = False
    """It gave no report."""
    absent: bool = False
    """It was not collected."""
    leaves: bool = False
    """Its worker can run no further test, as after a CUDA fault."""
    count_later: bool = False
    """It runs once more after all tests are timed, since tracing GPU kernels leaves every later launch slower."""
    trace: Trace | None = None


class Proceed(_Line, frozen=True):
    pass


Question = Suite | Started | Loaded | Ready | Warm | Timed | Measured | Counted | BodyEnded | Finished
Statement = Notice | Private | Import | Idle
"""What a worker says without waiting."""
Order = Import | Job | FirstCall | WarmUp | Go | Stop | Pooled | Decision | Proceed


def encode(message: Order | Question | Statement) -> str:
    """Reports can hold a user's objects and text that is not valid Unicode, so this takes the lenient encoder."""
    return f"llmperf-{_PROTOCOL}:{json.dumps(msgspec.to_builtins(message, enc_hook=str, str_keys=True))}\n"


def decode(line: str) -> Any:
    """`None` for other output, and for a line that a crash cut off."""
    if not (found := _LINE.search(line)):
        return None
    if int(found[1]) != _PROTOCOL:
        raise InputError(OTHER_RELEASE)
    try:
        fields = json.loads(found[2], parse_int=_shared_int)
    except ValueError:
        return None
    return msgspec.convert(fields, Order | Question | Statement)
