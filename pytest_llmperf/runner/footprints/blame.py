"""Narrows the files that differ from a baseline's to those in which code that the test ran has changed."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from pytest_llmperf.environments import git
from pytest_llmperf.machine.inputs import outline
from pytest_llmperf.records.footprint import Footprint
from pytest_llmperf.records.verdicts import ChangedFunction, Outcome
from pytest_llmperf.runner.footprints.surroundings import altered, code_of, functions_of, path_of


class _Changed(NamedTuple):
    file: str
    name: str
    lines: range
    ran_before: bool


def narrowed(outcome: Outcome, footprint: Footprint | None, root: Path) -> Outcome:
    """Files come in order of suspicion: those that a cause names, then any with a changed function."""
    code = outcome.code
    if not (footprint and code and code.files):
        return outcome
    places = set(altered(footprint, root))
    files = [each for each in code.files if each in places or each not in footprint.code]
    changed = [each for file in files if file in places for each in _changed_functions(file, footprint, root)]
    ranks = {each: _rank(each, outcome.causes) for each in changed}
    named = sorted((each for each in changed if ranks[each] < len(outcome.causes)), key=ranks.__getitem__)
    ordered = dict.fromkeys([*(each.file for each in (*named, *changed) if each.ran_before or each in named), *files])
    function = _located(named[0], root, code.old_commit) if named else None
    return replace(outcome, code=replace(code, files=tuple(ordered), function=function))


def _changed_functions(file: str, footprint: Footprint, root: Path) -> list[_Changed]:
    """Includes new functions, and those that did not run before."""
    path, before = path_of(file, root), functions_of(footprint.code[file])
    functions = found.functions if (found := outline.of(path)) else []
    now = functions_of(code_of(path, [each.name for each in functions]))
    return [
        _Changed(file, each.name, each.lines, each.name in before)
        for each in functions
        if before.get(each.name) != now[each.name]
    ]


@cache
def _located(function: _Changed, root: Path, old_commit: str | None) -> ChangedFunction:
    diff = old_commit and git.ask(
        root, "diff", "--unified=0", "--no-color", "--no-ext-diff", old_commit, "--", function.file
    )
    hunks = re.findall(r"(?m)^@@ -\S+ \+(\d+)(?:,(\d+))?", diff or "")
    lines = (line for start, count in hunks for line in range(int(start), int(start) + max(int(count or 1), 1)))
    return ChangedFunction(
        function.file, function.name, next((each for each in lines if each in function.lines), function.lines[0])
    )


def _rank(function: _Changed, causes: Sequence[str]) -> int:
    """A cause starts with a function's module and name. Before Python 3.11 that lacks its class."""
    path = PurePosixPath(function.file)
    module = path.parent.name if path.stem == "__init__" else path.stem
    starts = tuple(f"{module}.{name}{end}" for name in (function.name, function.name.split(".")[-1]) for end in ":.")
    return next((place for place, cause in enumerate(causes) if cause.startswith(starts)), len(causes))
