"""A measurement: what was asked for, where it ran, and what each process saw."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import force_setattr

from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.footprint import Footprint
from pytest_llmperf.records.limits import MAX_PROCESSES, MAX_PROMPTS
from pytest_llmperf.records.samples import Amount, Count, Process, Record, Trial, Unit
from pytest_llmperf.records.work import Work
from pytest_llmperf.records.workload import NATURAL

Key = tuple[str, str | None]
"""A test's node id, and the `name=` of the measurement within it."""

Packages = dict[str, str]
"""Version by normalized name."""

Kind = Literal["stream", "call", "sweep", "load"]
"""A generation or a call, repeated; one trial at each depth of context; or one run of requests that overlap."""

Processes = Annotated[tuple[Process, ...], Meta(max_length=MAX_PROCESSES)]

LOG_LINE = "\n    | "
"""In the message of a problem, it starts each line of a server's log."""

OF_THE_MACHINE = "system/"
"""Starts the name of a program that came with the machine, in `Source.outside`."""

DIGEST = "[0-9a-f]{12}"
"""Of a package list."""
MACHINE_NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
"""It becomes a folder's name, so one from a file must not lead elsewhere."""


class Machine(Record, frozen=True):
    """The hardware that keys a baseline. Never host name, clock or driver."""

    cpu: str
    cores: int
    gpu: str | None = None
    gpu_memory_gib: int | None = None
    gpu_count: int = 0
    name: Annotated[str, Meta(pattern=rf"^{MACHINE_NAME}\Z")] | None = None
    """From `--llmperf-machine`. It replaces the hardware in the key."""


class Finding(Record, frozen=True):
    """Something about a setup that is known to waste time."""

    code: str
    evidence: str
    fix: str


class Setup(Record, frozen=True):
    """What an engine really uses. Evidence for a report, and never part of a key."""

    backend: str
    settings: dict[str, str] = {}
    """Such as dtype, bits, kernel, attention, kv_cache, threads and build."""
    weight_bytes: dict[str, Count] = {}
    """By place: "cuda:0", "mps", "cpu" or "disk"."""
    warnings: tuple[str, ...] = ()
    """What the engine logged while it loaded."""
    step_bytes: Count | None = None
    """The weights that a decoding step must read."""
    kv_bytes: Count | None = None
    """What it must read of the KV cache for each earlier position."""
    findings: tuple[Finding, ...] = ()
    server: Literal["started", "local", "remote"] | None = None
    """Where the work is done, if not in this process. One that we started is local, and this process's alone."""
    in_threads: bool = False
    """A callable runs its models in other threads than its own."""

    @property
    def threads(self) -> int | None:
        threads = self.settings.get("threads", "")
        return int(threads) if threads.isdecimal() else None

    @property
    def gpu_share(self) -> float | None:
        """The share of the weights that lies on an accelerator."""
        total = sum(self.weight_bytes.values())
        elsewhere = self.weight_bytes.get("cpu", 0) + self.weight_bytes.get("disk", 0)
        return (total - elsewhere) / total if total else None


class Problem(Record, frozen=True):
    """Why the numbers would be wrong."""

    reason: str
    message: str


class Variant(Record, frozen=True):
    """A measurement's place in a `compare()`."""

    label: str
    comparison: str | None = field(default=None, name="race")
    """The `name=` of the comparison."""
    in_turns: bool = True
    """Whether trials alternated. They cannot when the models do not fit in memory together."""


class Level(Record, frozen=True):
    """A level of load. If both are set, `users` is the most requests that were open at once."""

    users: Count | None = None
    rate: Amount | None = None
    curve: str | None = None
    """If it is one of a list of levels, the `name=` that they share, which may be empty."""

    def __str__(self) -> str:
        users = [f"{self.users:,} user{'s' * (self.users != 1)}"] if self.users else []
        return ", ".join([*users, *([f"{self.rate:g} a second"] if self.rate else [])]) or "all at once"


class Source(Record, frozen=True):
    """A measurement's inputs, beside the list of packages: what its worker and all that it started had used."""

    files: dict[str, str] = {}
    """A digest of each file of the project that was read or run, by its path from pytest's rootdir."""
    origins: dict[str, str] = {}
    """Where each package came from, if not from an index. An address has no credentials."""
    outside: dict[str, str] = {}
    """Digests of what no commit and no index holds: modules by name, and other files by folder and name."""
    used: tuple[str, ...] = ()
    """The installed packages that were loaded, without pytest's plugins."""
    connects: bool = False
    """While it was measured, it talked to a service outside the worker's own processes."""
    sends: bool = False
    """It talked to such a service at any time in its test."""
    elsewhere: Packages = {}
    """The packages that a child loaded from another environment."""
    programs: tuple[str, ...] = ()
    """The names of those files that a build may have made from the project, such as programs and libraries."""
    built_from: str | None = None
    """If there are any, one digest of all the project's files that a compiler or a build may read."""
    variables: dict[str, str] | None = None
    """A digest of each variable that it may have read, without secrets. `None` in a baseline that predates this."""
    whole_tree: bool = False
    """`files` holds what native code and children read too."""
    unseen_imports: bool = False
    """It started a Python that could not be followed."""
    todays: tuple[str, ...] = ()
    """The names of the files that an old side had from the working tree."""
    refused: tuple[str, ...] = ()
    """What an old side tried to do beyond its limits."""
    footprint: Footprint | None = None
    """Of the whole test."""
    root: str | None = None
    """A digest of the way from the folder of baselines to the rootdir. It tells apart projects that share a folder."""
    commit: Annotated[str, Meta(pattern=r"^[0-9a-f]{40,64}\Z")] | None = None
    """The one that was checked out. The files may have been changed since."""


class Measurement(Record, frozen=True, kw_only=True):
    """Timings from another harness have only an id and processes."""

    id: str
    name: str | None = None
    kind: Kind | None = None
    """Never `None` once it is made: where a file names no kind, its trials tell."""
    declared: dict[str, Any] = {}
    """The model and the workload as the user wrote them, with digests in place of text."""
    prompts: Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=MAX_PROMPTS)] = ()
    """For each prompt or exchange that is timed: its number in the list or file, from 1, and its characters."""
    conversations: Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=MAX_PROMPTS)] = ()
    """For each that is timed: its number, and how many exchanges it has."""
    variant: Variant | None = field(default=None, name="entrant")
    level: Level | None = None
    machine: Machine | None = None
    environment: Annotated[str, Meta(pattern=rf"^{DIGEST}\Z")] | None = None
    """The digest of the package list, which is stored apart."""
    source: Source | None = None
    driver: str | None = None
    setup: Setup | None = None
    answers: Answers | None = None
    """`None` where they are not checked."""
    work: Work | None = None
    trace: str | None = None
    """The file that shows the counted pass, relative to pytest's rootdir."""
    exclusive: bool = False
    """Its workers disturbed each other, so only one was alive at a time."""
    problem: Problem | None = None
    notes: tuple[str, ...] = ()
    processes: Processes = ()

    def __post_init__(self) -> None:
        if self.kind is None:
            has_depths = bool(self.processes) and self.processes[0].trials[0].depth is not None
            force_setattr(self, "kind", "sweep" if has_depths else "stream")
        if self.prompts and any(trial.prompt is None or trial.prompt >= len(self.prompts) for trial in self.trials):
            raise ValueError("a trial names none of the measurement's prompts")
        exchanges = sum(length for _, length in self.conversations)
        if exchanges > MAX_PROMPTS or (self.conversations and self.prompts and exchanges != len(self.prompts)):
            raise ValueError("the conversations do not add up to its exchanges")
        if self.kind == "load" and not all(process.under_load for process in self.processes):
            raise ValueError("a process under load lacks its summary")

    @property
    def unit(self) -> Unit:
        return self.processes[0].unit if self.processes else "tokens"

    @property
    def trials(self) -> list[Trial]:
        return [trial for process in self.processes for trial in process.trials]

    @property
    def commit(self) -> str | None:
        return self.source.commit if self.source else None

    @property
    def key(self) -> Key:
        return self.id, self.name

    @property
    def is_countable(self) -> bool:
        """Whether its work is still to be counted. A server's cannot be, since only our client would be seen."""
        is_ours = self.kind != "load" and not (self.setup and self.setup.server)
        return bool(self.processes) and not self.work and is_ours

    @property
    def ends_by_itself(self) -> bool:
        """Its worker says when there is no further trial."""
        return self.kind in ("sweep", "load")

    @property
    def is_natural(self) -> bool:
        return self.declared.get("new_tokens") == NATURAL

    @property
    def is_sweep(self) -> bool:
        return self.kind == "sweep"


def label(key: Key) -> str:
    """A measurement's name for people."""
    test_id, name = key
    return test_id if name is None else f"{test_id} ({name})"
