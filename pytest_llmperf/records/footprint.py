"""What a whole test depends on, in a form that can be checked without running it."""

from typing import NamedTuple

from pytest_llmperf.records.samples import Record


class Code(NamedTuple):
    """A Python file that counts function by function."""

    digest: str
    outline: str
    """A digest of its top level, the functions that count, and the heads of the others."""
    functions: str
    """Those that count, as `name=digest` with spaces between."""


class Footprint(Record, frozen=True, kw_only=True):
    """A "place" is a path from the rootdir, or from a folder named in braces. Only a local pass holds other paths."""

    code: dict[str, Code] = {}
    files: tuple[str, ...] = ()
    """The places whose whole content counts. A folder that was listed ends in a slash."""
    used: tuple[str, ...] = ()
    """The packages that were loaded."""
    names: tuple[str, ...] = ()
    """The test's own, and its fixtures'."""
    measurements: int = 1
    exact: str
    """A digest of those files and packages, and of variables, settings and the machine."""
    listing: str
    """A digest of the names of all files in the project."""
    reach: str
    """A digest of the code that counts, and of the other functions and files that it could find by their names."""


class Trace(Record, frozen=True, kw_only=True):
    """What one worker knows when a test has ended. It holds paths of this machine, and is never stored."""

    test_id: str
    names: tuple[str, ...]
    files: dict[str, str | None]
    """By path, the digest of each input that it has not told of before. `None` is one that was not there."""
    started: dict[str, list[int]]
    """By path, the first lines of the functions that have run since the last trace."""
    whole: tuple[str, ...]
    """The Python files among those that were also used in other ways."""
    listed: tuple[str, ...]
    used: tuple[str, ...]
    is_complete: bool
