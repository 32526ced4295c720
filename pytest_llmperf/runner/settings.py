"""The settings of a run, as a pytest reads them from its flags and its ini file."""

import math
import re

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_PROCESSES, whole_number
from pytest_llmperf.records.measurement import MACHINE_NAME
from pytest_llmperf.records.samples import Record

DEFAULT_TIMEOUT_S = 600.0
_LONGEST_S = 7 * 24 * 3600
_MOST_SHARDS = 1000

Tolerance = str | dict[str, str]


class Hosts(Record, frozen=True):
    """The other machines that measure."""

    specs: tuple[str, ...] = ()
    proxies: tuple[str, ...] = ()
    ini_file: str | None = None
    """pytest's configuration file, which the hosts must have too."""
    flags: str = ""
    """The command line's `--tx` and `--px`, without secrets."""


class Settings(Record, frozen=True, kw_only=True):
    update: bool = False
    root: str
    baselines: str
    machine: str | None = None
    tolerances: tuple[Tolerance, ...] = ()
    """The flag's, then the ini file's."""
    processes: int | None = None
    budget_s: float | None = None
    timeout_s: float | None = DEFAULT_TIMEOUT_S
    strict: bool = False
    fail_inconclusive: bool = False
    in_process: bool = False
    against: tuple[str, ...] = ()
    """The words of a SPEC."""
    new_side: tuple[str, ...] = ()
    """The words of `llmperf ab --new`."""
    confirm: bool = True
    build: str | None = None
    """The command that builds the project in place."""
    hosts: Hosts | None = None

    @property
    def names_old_side(self) -> bool:
        """Whether the run is compared with a SPEC that the user gave, and not with the baselines."""
        return self.against not in ((), ("baseline",)) and not self.update


def parse_tolerance(text: str) -> Tolerance:
    """`5%`, or `ttft_s=10%,peak_memory_bytes=2%`."""
    from pytest_llmperf.records.metrics import resolve_tolerances  # The first worker need not wait for numpy.

    tolerance: Tolerance = text
    if "=" in text:
        pairs = (pair.partition("=") for pair in re.split(r"[,\n]", text) if pair.strip())
        tolerance = {name.strip(): value for name, _, value in pairs}
    resolve_tolerances(tolerance)
    return tolerance


def parse_confirm(text: str) -> bool:
    if text not in ("auto", "never"):
        raise InputError(f"Give auto or never, not {text!r:.60}.")
    return text == "auto"


def parse_machine(text: str) -> str:
    if not re.fullmatch(MACHINE_NAME, text):
        raise InputError(f"A machine's name takes only letters, digits, '.', '_' and '-', not {text!r:.60}.")
    return text


def parse_processes(text: str) -> int:
    return whole_number("The number of processes", int(text) if text.isdecimal() else text, most=MAX_PROCESSES)


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9}) */ *([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= _MOST_SHARDS:
        raise InputError(f"Give I/N, such as 2/4, with I from 1 to N and N at most {_MOST_SHARDS:,}, not {text!r:.60}.")
    return int(match[1]), int(match[2])


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _LONGEST_S:
        raise InputError(f"Give a number of seconds from 0 to {_LONGEST_S:,}, not {text!r:.60}.")
    return seconds
